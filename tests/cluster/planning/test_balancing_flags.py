"""What --enable-eplb and --eplb-config come to, before any rank starts."""

import pytest

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.vllm.translation import settings_from
from paceline.common.errors import StartupError
from paceline.worker.config.families.registry import read_config
from tests.checkpoints import write_checkpoint


def limits_of(folder, **flags):
    settings = settings_from(str(folder), {"device": "cpu", "enable_eplb": True, **flags})
    return plan_launches(str(folder), settings)[-1].limits


def test_the_keys_have_vllms_meanings_and_the_experts_stay_whole(granite):
    config = '{"num_redundant_experts": 1, "window_size": 7, "use_async": false}'
    limits = limits_of(granite, tensor_parallel_size=2, eplb_config=config)
    balancing = limits.balancing
    assert not limits.sliced_experts
    assert balancing.places == read_config(granite).experts // 2 + 1
    assert (balancing.window_steps, balancing.interval_steps, balancing.log_steps) == (7, 3000, 0)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"window": 5}, "window: there is no such key; the keys are num_redundant_experts"),
        ({"step_interval": 0}, "step_interval: input should be greater than or equal to 1"),
        ({"policy": "other"}, "policy: input should be 'default'"),
        ({"num_redundant_experts": 99}, "num_redundant_experts may be at most"),
    ],
)
def test_a_bad_key_is_refused_by_name(granite, config, cause):
    with pytest.raises(StartupError, match=f"--eplb-config: {cause}"):
        limits_of(granite, ranks=2, eplb_config=config)


def test_flags_that_can_move_nothing_say_why(granite, tmp_path, caplog):
    for folder, flags, cause in (
        (granite, {}, "the only rank holds every expert"),
        (write_checkpoint("llama", tmp_path), {"ranks": 2}, "the model has no experts"),
        (granite, {"enable_eplb": False, "eplb_config": {"window_size": 5}}, "without --enable"),
    ):
        assert not limits_of(folder, **flags).HasField("balancing")
        assert cause in caplog.text
