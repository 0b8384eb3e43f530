"""Published shapes on cards that are only described."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.forecast import H100, Forecast
from paceline.cluster.planning.gpus import CARDS
from paceline.cluster.planning.hardware import Hardware
from paceline.cluster.planning.settings import Settings
from paceline.cluster.supervisor.membership import difference, identity_of
from paceline.common.errors import StartupError
from paceline.proto.limits import home_slots, most_long_sequences
from tests.checkpoints import edit_json
from tests.support.nvidia import pretend_gpus

SHAPES = Path(__file__).parents[3] / "benchmarks/shapes"
HYBRID, MOE = str(SHAPES / "qwen3.5-35b-a3b"), str(SHAPES / "qwen3-30b-a3b")
ONE_CARD, SMALL_CARD = Hardware(1, gpu=H100), replace(H100, name="L4", memory_bytes=24 * 10**9)


def test_the_hybrid_with_its_mtp_head_fits_one_card_with_a_whole_context():
    forecast = Forecast(HYBRID, Settings())
    one, two = forecast.fit(ONE_CARD), forecast.fit(Hardware(2, gpu=H100))
    assert (forecast.drafter.kind, one.context) == ("mtp", 32768)
    assert one.limits.snapshots == one.limits.max_num_seqs >= 4
    assert one.budget.state <= one.budget.spare
    assert two.limits.max_num_seqs > 64


def test_state_gives_way_to_the_kv_that_was_asked_for():
    usual = Forecast(HYBRID, Settings()).fit(ONE_CARD)
    asked = Forecast(HYBRID, Settings(kv_cache_tokens=usual.kv_tokens + 16000)).fit(ONE_CARD)
    assert asked.limits.max_num_seqs < usual.limits.max_num_seqs
    with pytest.raises(StartupError, match="does not fit: each of 1 rank"):
        Forecast(HYBRID, Settings(max_num_seqs=64)).fit(ONE_CARD)


@pytest.mark.parametrize("cards", [1, 8])
def test_serve_comes_to_the_same_limits(cards, monkeypatch):
    pretend_gpus(monkeypatch, cards)
    settings = Settings(load_format="dummy", speculate="mtp")
    expected = Forecast(HYBRID, settings).fit(Hardware(cards, gpu=H100)).limits
    assert [each.limits for each in plan_launches(HYBRID, settings)] == [expected] * (1 + cards)


def test_the_fewest_cards(tmp_path):
    folder = shutil.copytree(MOE, tmp_path / "deeper")
    edit_json(folder / "config.json", num_hidden_layers=144)

    def fewest(**flags):
        fit = Forecast(str(folder), Settings(**flags)).on_fewest(H100)
        return fit and fit.limits.ranks

    assert [fewest(), fewest(quantization="int8"), fewest(kv_cache_tokens=2**30)] == [3, 2, None]
    assert fewest(kv_cache_tokens=2**17) == 4


def test_weights_that_cannot_fit_are_refused_before_they_are_looked_for(monkeypatch):
    pretend_gpus(monkeypatch, 1, SMALL_CARD)
    with pytest.raises(StartupError, match=r"needs 61\.0 GB for weights .* leaves it 21\.6 GB"):
        plan_launches(MOE, Settings())


def test_a_node_with_other_cards_is_told_so(granite, monkeypatch):
    identities = []
    for gpu in H100, SMALL_CARD:
        pretend_gpus(monkeypatch, 1, gpu)
        identities.append(identity_of(plan_launches(str(granite), Settings())[1], Settings()))
    assert difference(*identities) == f"its GPU is L4, but the leader's is {H100.name}"


def test_default_limits_grow_with_the_ranks(granite):
    def limits(model, *hardware, **gpu):
        found = Forecast(str(model), Settings()).fit(Hardware(*hardware, **gpu)).limits
        return found.max_num_seqs, found.max_num_batched_tokens

    assert [limits(granite, ranks) for ranks in (1, 2, 4)] == [(64, 512), (128, 512), (128, 512)]
    assert limits(granite, 2, 2) == (256, 512)
    on_cards = [limits(MOE, cards, gpu=H100) for cards in (1, 8, 16, 32)]
    assert on_cards == [(256, 4096), (2048, 4096), (4096, 2048), (8192, 1024)]


def test_the_default_queue_can_refill_every_slot_twice():
    forecast = Forecast(MOE, Settings())
    queues = [forecast.fit(Hardware(cards, gpu=H100)).limits.max_waiting for cards in (1, 32)]
    assert queues == [1024, 16384]


def test_default_steps_give_way_to_kv_but_steps_that_were_asked_for_do_not():
    def fit(cards=8, **flags):
        forecast = Forecast(
            str(SHAPES / "deepseek-v3"), Settings(data_parallel_size=cards, **flags)
        )
        return forecast.fit(Hardware(cards, gpu=CARDS["H200"].gpu))

    usual, asked = fit(), fit(max_num_batched_tokens=8 * 4096)
    assert (usual.limits.max_num_seqs, usual.limits.max_num_batched_tokens) == (2048, 2048)
    assert asked.limits.max_num_batched_tokens == 4096
    assert usual.kv_tokens > asked.kv_tokens
    roomy = fit(16)
    squeezed = fit(16, kv_cache_tokens=roomy.kv_tokens + 16)
    assert 2 * squeezed.limits.max_num_batched_tokens == roomy.limits.max_num_batched_tokens
    assert fit(max_num_seqs=8 * 4096).limits.max_num_batched_tokens == 4096


def test_the_flags_count_all_the_ranks():
    def limits(cards, **flags):
        return Forecast(MOE, Settings(**flags)).fit(Hardware(cards, gpu=H100)).limits

    uneven = limits(3, max_num_seqs=100, max_num_batched_tokens=100)
    assert (home_slots(uneven), uneven.max_num_batched_tokens) == (34, 34)
    assert limits(3, max_num_batched_tokens=100).max_num_seqs == 100
    for flags, message in (
        ({"max_num_seqs": 101, "max_num_batched_tokens": 100}, "101 is more than --max-num-b"),
        ({"max_num_seqs": 12289}, r"more than 3 home\(s\) can run, at 4096 on each"),
        ({"max_num_batched_tokens": 200_000}, "at 65536 on each"),
    ):
        with pytest.raises(StartupError, match=message):
            limits(3, **flags)


def test_a_codecs_memory_is_not_given_to_kv(higgs, monkeypatch):
    forecast, module = Forecast(str(higgs), Settings()), "paceline.cluster.planning.hardware"
    monkeypatch.setattr(f"{module}.usable_memory", lambda: 5 * 10**9)
    for hardware, least in (Hardware(2), 3 * 10**9), (ONE_CARD, 10**9):
        budget = forecast.fit(hardware).budget
        taken = budget.weights + budget.running + budget.kv_room * budget.token_bytes
        assert (budget.usable - taken) * hardware.ranks > least
    monkeypatch.setattr(f"{module}.usable_memory", lambda: 3 * 10**9)
    with pytest.raises(StartupError, match=r"3\.2 GB for the codec"):
        forecast.fit(Hardware(1))


def test_gpt_oss_holds_nearly_twice_the_long_contexts_for_its_windows(tmp_path):
    whole = shutil.copytree(SHAPES / "gpt-oss-20b", tmp_path / "whole")
    edit_json(whole / "config.json", layer_types=["full_attention"] * 24)
    ours, without = (
        Forecast(str(folder), Settings()).fit(ONE_CARD)
        for folder in (SHAPES / "gpt-oss-20b", whole)
    )
    assert 1.85 < ours.kv_tokens / without.kv_tokens < 2


def test_sequences_that_were_asked_for_get_their_windows_or_a_refusal():
    def fit(**flags):
        return Forecast(str(SHAPES / "gemma-4-26b-a4b"), Settings(**flags)).fit(ONE_CARD)

    assert most_long_sequences(fit().limits) == 42
    assert most_long_sequences(fit(max_num_seqs=64).limits) == 64
    with pytest.raises(StartupError, match="does not fit"):
        fit(max_num_seqs=128)
