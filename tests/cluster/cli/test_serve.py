"""What `paceline serve` refuses before it starts anything."""

import pytest

from tests.support.commands import assert_refused, run
from tests.support.servers import FREE_PORTS


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 9", "9 ranks are more than the model's 8 experts"),
        ("--ranks 0", "--ranks 0: input should be greater"),
        ("--max-drafts 32", "--max-drafts 32"),
        ("--max-model-len 513", "more than the model's context, 512"),
        ("--max-num-seqs 9 --max-num-batched-tokens 8", "--max-num-seqs 9"),
        ("--kv-cache-tokens 2000000000", "does not fit"),
        ("--device cuda --ranks 99", "GPU"),
        ("--nodes 2 --leader 127.0.0.1", "--cluster-secret of at least 16"),
    ],
)
def test_settings_that_cannot_work(granite, flags, message):
    assert_refused(run("serve", granite, *FREE_PORTS, *flags.split()), message)
