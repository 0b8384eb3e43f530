"""`paceline bench --exactness` finds nothing here, and finds it where a kernel feels the batch."""

import json

from tests.support.clusters import running_cluster
from tests.support.commands import run


def changes(cluster, *flags):
    sizes = "--requests", 8, "--prompt-tokens", 4, "--max-tokens", 40
    result = run("bench", "--exactness", "--url", cluster.url, "--json", *sizes, *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_no_reply_changes(cluster):
    assert changes(cluster, "--chat") == {
        "requests": 8,
        "changed_when_repeated_alone": 0,
        "changed_under_load": 0,
        "tokens_changed_under_load": 0,
    }


def test_it_counts_those_that_do(granite):
    with running_cluster(granite, plain=True, faults="scaled-by-batch") as faulty:
        found = changes(faulty)
    assert found["changed_when_repeated_alone"] == 0
    assert found["changed_under_load"] > found["tokens_changed_under_load"]
