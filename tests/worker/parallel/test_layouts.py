"""Every way of laying a model out over ranks gives the logits of one rank, bit for bit."""

import pytest

from paceline.kernels.interface.formats import INT4, INT8
from paceline.worker.config import slices
from paceline.worker.config.slices import head_shares
from tests.checkpoints import FAMILIES, WIDE, write_checkpoint
from tests.support.packers import PACKINGS
from tests.support.thread_ranks import assert_layout_equals_plain


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_in_slices(name, tmp_path):
    """Three members split heads unevenly or repeat key heads, in most of the tiny models."""
    folder = write_checkpoint(name, tmp_path)
    assert_layout_equals_plain(folder, 3, home_ranks=3, slices_experts=True)
    assert_layout_equals_plain(folder, 4, home_ranks=2)


@pytest.mark.parametrize("rounding", [INT8, INT4], ids=["int8", "int4"])
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "deepseek_v3"])
def test_weights_that_are_rounded_at_load(name, rounding, tmp_path):
    folder = write_checkpoint(name, tmp_path)
    assert_layout_equals_plain(folder, 2, home_ranks=2, slices_experts=True, rounding=rounding)


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_published_format_in_slices(packing, tmp_path):
    """Three members cut across the formats' blocks, and across the words of packed outputs."""
    sizes = {**WIDE, "num_hidden_layers": 1, "num_key_value_heads": 4, "num_experts": 3}
    folder = write_checkpoint("qwen3_moe", tmp_path, stacked=packing == "mxfp4 blocks", **sizes)
    PACKINGS[packing].apply(folder)
    assert_layout_equals_plain(folder, 3, home_ranks=3, slices_experts=True)


def test_the_comparison_notices_a_wrong_key_head(granite, monkeypatch):
    def swapped(*arguments):
        shares = head_shares(*arguments)
        others = [each.key_heads for each in reversed(shares)]
        return [
            slices.HeadShare(each.heads, keys) for each, keys in zip(shares, others, strict=True)
        ]

    monkeypatch.setattr("paceline.worker.layers.load_context.head_shares", swapped)
    with pytest.raises(AssertionError):
        assert_layout_equals_plain(granite, 2, home_ranks=2, slices_experts=True)


@pytest.mark.parametrize(("heads", "key_heads"), [(15, 5), (16, 8), (64, 4), (6, 1), (9, 3)])
def test_each_head_has_one_member_which_has_its_key_head(heads, key_heads):
    group = heads // key_heads
    for members in range(1, heads + 1):
        shares = head_shares(heads, key_heads, members)
        assert [head for share in shares for head in share.heads] == list(range(heads))
        assert len(shares) == members
        for own, keys in shares:
            assert [head // group for head in own] == sorted([*keys] * (len(own) // len(keys)))
            assert own
