"""Reads --enable-eplb and --eplb-config, which have vLLM's keys and defaults."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from paceline.proto.control_pb2 import ExpertBalancing
from paceline.worker.config.model import ModelSpec

_MOST_STEPS = 1_000_000_000


class _Config(BaseModel):
    model_config = ConfigDict(extra="forbid")

    num_redundant_experts: int = Field(0, ge=0)
    window_size: int = Field(1000, ge=1, le=_MOST_STEPS)
    step_interval: int = Field(3000, ge=1, le=_MOST_STEPS)
    log_balancedness: bool = False
    log_balancedness_interval: int = Field(1, ge=1, le=_MOST_STEPS)
    policy: Literal["default"] = "default"
    # Neither changes anything: experts always move between steps, by the ranks' own transport.
    use_async: bool = True
    communicator: str | None = None


def balancing_for(settings: Settings, spec: ModelSpec, ranks: int) -> ExpertBalancing | None:
    """Returns nothing if no expert will move."""
    config = _read(settings)
    if not settings.enable_eplb or why_no_expert_moves(settings, spec, ranks):
        return None
    if config.num_redundant_experts > (most := spec.experts * (ranks - 1)):
        raise StartupError(
            f"--eplb-config: num_redundant_experts may be at most {most}, "
            f"with which each of {ranks} ranks holds all {spec.experts} experts"
        )
    return ExpertBalancing(
        places=-(-(spec.experts + config.num_redundant_experts) // ranks),
        window_steps=config.window_size,
        interval_steps=config.step_interval,
        log_steps=config.log_balancedness_interval if config.log_balancedness else 0,
        ranks_per_node=ranks // settings.nodes,
    )


def why_no_expert_moves(settings: Settings, spec: ModelSpec, ranks: int) -> str:
    """Returns a warning if either flag was given in vain."""
    if not settings.enable_eplb:
        return "--eplb-config has no effect without --enable-eplb" if settings.eplb_config else ""
    if not spec.experts:
        return "--enable-eplb has no effect: the model has no experts"
    if ranks == 1:
        return "--enable-eplb has no effect: the only rank holds every expert"
    return ""


def _read(settings: Settings) -> _Config:
    try:
        return _Config(**settings.eplb_config)
    except ValidationError as error:
        first = error.errors()[0]
        cause = first["msg"].lower()
        if first["type"] == "extra_forbidden":
            cause = f"there is no such key; the keys are {', '.join(_Config.model_fields)}"
        raise StartupError(f"--eplb-config: {first['loc'][0]}: {cause}") from None
