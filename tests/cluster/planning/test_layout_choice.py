"""Which layout the flags and the hardware come to, and that ranks hold what was planned."""

import json
import logging
import operator
import shutil
from functools import partial
from pathlib import Path

import pytest

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.forecast import H100, Forecast
from paceline.cluster.planning.hardware import Hardware
from paceline.cluster.planning.layouts import Layouts
from paceline.cluster.planning.limits import fit_limits
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.membership import difference, identity_of
from paceline.common.errors import StartupError
from paceline.kernels.interface.constants import BLOCK_ROWS
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.layout import Layout
from paceline.worker.parallel.dispatch import EveryRowToEveryRank
from paceline.worker.step.loading import load_model
from tests.checkpoints import edit_json, write_checkpoint
from tests.support.held_caches import cache_bytes
from tests.support.in_process import FullSize
from tests.support.thread_ranks import on_threads

SHAPES = Path(__file__).parents[3] / "benchmarks/shapes"
GRANITE = SHAPES / "granite-3.1-1b-a400m"
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"


def dense_shape(folder, *sizes, **others):
    config = {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192}
    (folder / "config.json").write_text(
        json.dumps(config | dict(zip(_SIZES, sizes, strict=True)) | others)
    )
    return folder


def llama_70b(folder, context=131072):
    return dense_shape(
        folder, 8192, 28672, 80, 64, num_key_value_heads=8, max_position_embeddings=context
    )


def flags_for(shape, hardware, **flags):
    return Forecast(str(shape), Settings(**flags)).fit(hardware).layout.flags


def planned(model, **flags):
    return plan_launches(str(model), Settings(device="cpu", load_format="dummy", **flags))


@pytest.fixture(autouse=True)
def ample_memory(monkeypatch):
    monkeypatch.setattr("paceline.cluster.planning.hardware.usable_memory", lambda: 10**11)


@pytest.mark.parametrize(
    ("hardware", "flags", "expected"),
    [
        (Hardware(2), {}, "-tp 2"),
        (Hardware(3), {}, "-tp 3"),
        (Hardware(2), {"enable_expert_parallel": True}, "-tp 2 -ep"),
        (Hardware(32), {}, "-tp 16 -dp 2"),  # It has 16 heads.
        (Hardware(2), {"max_num_seqs": 8192}, "-dp 2"),  # One home cannot run so many.
        (Hardware(2, nodes=2), {}, "-dp 4"),
        (Hardware(8, gpu=H100), {}, "-dp 8"),
        (Hardware(4), {"tensor_parallel_size": 2}, "-tp 2 -dp 2"),
        (Hardware(4), {"data_parallel_size": 4}, "-dp 4"),
        (Hardware(4, gpu=H100), {"data_parallel_size": 1}, "-tp 4"),
    ],
)
def test_the_layout_follows_the_flags_or_else_the_hardware(hardware, flags, expected):
    assert flags_for(GRANITE, hardware, **flags) == expected


def test_a_dense_model_larger_than_a_card_gets_the_smallest_homes_that_hold_it(tmp_path):
    folder, cards = llama_70b(tmp_path), Hardware(8, gpu=H100)
    assert flags_for(folder, cards) == "-tp 4 -dp 2"
    assert flags_for(folder, cards, quantization="int4", max_model_len=8192) == "-dp 8"
    with pytest.raises(StartupError, match=r"does not fit.*; -tp 4 -dp 2 works on the same ranks"):
        flags_for(folder, cards, data_parallel_size=8)


def chosen_to_serve(folder, hardware, **flags):
    settings, spec = Settings(**flags), read_config(folder)
    fit = partial(fit_limits, settings, hardware, spec, None)
    return Layouts(settings, hardware, spec).choose(fit)


def test_homes_stay_on_a_node_if_no_layout_holds_the_whole_context(tmp_path):
    """Homes of 3 would hold 32,768 tokens too, but some of them would span two nodes."""
    folder = llama_70b(tmp_path, context=10_000_000)
    assert flags_for(folder, Hardware(8, nodes=3, gpu=H100)) == "-tp 4 -dp 6"


def test_a_context_that_cannot_fit_the_cards_is_refused_before_loading(tmp_path):
    folder, cards = llama_70b(tmp_path), Hardware(8, gpu=H100)
    with pytest.raises(StartupError, match=r"does not fit.*; -tp 4 -dp 2 works on the same ranks"):
        chosen_to_serve(folder, cards, tensor_parallel_size=2, max_model_len=131072)


def test_a_context_that_misses_by_an_estimate_is_tried_in_the_roomiest_homes(tmp_path):
    folder, cards = llama_70b(tmp_path, context=10_000_000), Hardware(8, gpu=H100)

    def just_too_long(members):
        budget = chosen_to_serve(folder, cards, tensor_parallel_size=members).fit.budget
        return (budget.usable - budget.weights) // budget.token_bytes

    asked = chosen_to_serve(folder, cards, tensor_parallel_size=4, max_model_len=just_too_long(4))
    assert (asked.fit.layout.flags, asked.warns) == ("-tp 4 -dp 2", True)
    assert asked.reason.endswith("may not fit; -tp 8 works on the same ranks")
    chosen = chosen_to_serve(folder, cards, max_model_len=just_too_long(8))
    assert chosen.fit.layout.flags == "-tp 8"


def test_more_ranks_than_experts_slice_them_or_are_refused(tmp_path):
    folder = write_checkpoint(
        "qwen3_moe", tmp_path, num_experts=3, num_attention_heads=4, num_key_value_heads=2
    )
    assert flags_for(folder, Hardware(4, gpu=H100)) == "-tp 4"
    for flags in (
        {"data_parallel_size": 4},
        {"ranks": 4, "enable_expert_parallel": True},
        {"ranks": 5},
    ):
        with pytest.raises(StartupError, match=r"more than the model's 3 experts.* -tp 4 alone"):
            planned(folder, **flags)


def test_sizes_that_do_not_make_up_the_ranks_are_refused():
    with pytest.raises(StartupError, match=r"-tp 2 cannot make up the 3 rank.*--ranks to run 2"):
        planned(GRANITE, ranks=3, tensor_parallel_size=2)
    with pytest.raises(StartupError, match="-tp times -dp is 512, and the most is 256"):
        planned(GRANITE, tensor_parallel_size=16, data_parallel_size=32)


def test_homes_larger_than_the_heads_are_cut_with_a_warning(caplog):
    with caplog.at_level(logging.WARNING):
        limits = planned(GRANITE, tensor_parallel_size=32, max_num_seqs=40)[0].limits
    assert (Layout.of(limits), limits.max_num_seqs) == (Layout(32, 16), 40)
    (record,) = caplog.records
    assert (record.layout, record.reason) == ("-tp 16 -dp 2", "-tp 32 is more than the 16 heads")


def test_nodes_must_agree_on_a_layout_and_none_enters_the_digest():
    layouts = (
        {},
        {"tensor_parallel_size": 2},
        {"data_parallel_size": 1},
        {"data_parallel_size": 2},
        {"enable_expert_parallel": True},
    )
    launches = [planned(GRANITE, ranks=2, **flags)[1] for flags in layouts]
    chosen, slices, one_home, homes, whole = (
        identity_of(launch, Settings(**flags))
        for launch, flags in zip(launches, layouts, strict=True)
    )
    assert slices == one_home
    assert difference(slices, homes) == "its -tp is 1, but the leader's is 2"
    assert difference(chosen, whole) == "its -ep is True, but the leader's is False"
    assert len({launch.model.digest for launch in launches}) == 1


def held_by_each_rank(launch, measure):
    spec, layout = read_config(Path(launch.model.folder)), Layout.of(launch.limits)

    def work(placement, transport):
        dispatcher = EveryRowToEveryRank(placement, transport)
        return measure(load_model(launch, spec, FullSize(1), dispatcher))

    return on_threads(work, layout.ranks, layout.home_ranks, layout.slices_experts)


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ("qwen3.5-35b-a3b", {"num_hidden_layers": 4, "num_experts": 9, "mtp_num_hidden_layers": 1}),
        (
            "glm-4.7-flash",
            {"num_hidden_layers": 2, "n_routed_experts": 9, "intermediate_size": 768},
        ),
        (
            "gpt-oss-20b",
            {
                "num_hidden_layers": 2,
                "num_local_experts": 9,
                "intermediate_size": 768,
                "layer_types": ["sliding_attention", "full_attention"],
            },
        ),
    ],
)
@pytest.mark.parametrize(("tensor", "data"), [(3, 1), (4, 1), (2, 2)])
def test_the_fullest_rank_holds_what_was_planned(shape, sizes, tensor, data, tmp_path):
    """They have recurrent state, latents, windows and MTP, and key heads that split unevenly."""
    folder = shutil.copytree(SHAPES / shape, tmp_path / "narrow")
    edit_json(folder / "config.json", hidden_size=128 * tensor, vocab_size=768, **sizes)
    flags = {
        "max_num_seqs": 2,
        "kv_cache_tokens": 64,
        "speculate": "off" if "oss" in shape else "mtp",
    }

    def measure(loaded):
        loaded.model.caches.allocate(64 // BLOCK_ROWS)
        return loaded.weight_bytes, cache_bytes(loaded.model.caches)

    def held_and_planned(**layout):
        launch = planned(folder, **flags, **layout)[1]
        weights, caches = map(max, zip(*held_by_each_rank(launch, measure), strict=True))
        forecast = Forecast(str(folder), Settings(load_format="dummy", **flags, **layout))
        budget = forecast.fit(Hardware(launch.limits.ranks)).budget
        assert caches == budget.state + 64 * budget.token_bytes
        return weights, budget.weights

    # The plan leaves out routers, norms and biases, which count for something in so narrow a model.
    left_out = operator.sub(*held_and_planned())
    held, foreseen = held_and_planned(tensor_parallel_size=tensor, data_parallel_size=data)
    assert 0.98 * foreseen < held < 1.02 * foreseen + left_out


def test_two_members_each_hold_at_most_55_percent_of_smollm2s_layers(tmp_path):
    """Its 5 key heads cannot be halved. The head is split too, and is left out here."""
    folder = dense_shape(tmp_path, 960, 2560, 1, 15, num_key_value_heads=5, vocab_size=64)
    (whole,), halves = (
        held_by_each_rank(planned(folder, ranks=ranks)[1], lambda each: each.weight_bytes)
        for ranks in (1, 2)
    )
    assert 0.5 * whole < max(halves) < 0.55 * whole
