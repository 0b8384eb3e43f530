"""A model drafter's description, checked against its target. Nothing here imports torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from paceline.proto.control_pb2 import DRAFTER_KIND_DFLASH, DRAFTER_KIND_MTP, DrafterSource
from paceline.proto.model.files import read_json
from paceline.proto.protocol.encoding import MAX_WIDTH
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.families.qwen import Qwen3
from paceline.worker.spec.families.registry import naming_the_setting, read_config
from paceline.worker.spec.model import ModelConfig


class DflashSettings(Qwen3):
    """config.json, with the keys of its dflash_config brought to the top."""

    block_size: int = Field(ge=2, le=MAX_WIDTH)
    mask_token_id: NonNegativeInt
    num_target_layers: PositiveInt | None = None
    target_layer_ids: tuple[NonNegativeInt, ...] = ()
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    window: int | None = Field(default=None, ge=MAX_WIDTH)
    is_causal: bool | None = None
    input_embedding_scale: float = 1.0
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: PositiveFloat | None = None
    # DFlash2's.
    conv_kernel_size: NonNegativeInt = 0
    conv_group_size: PositiveInt = 16
    selector_rank: NonNegativeInt = 0
    selector_top_k: PositiveInt = 16


@dataclass(frozen=True)
class DrafterConfig:
    model: ModelConfig
    kv_bytes_per_token: int
    weight_bytes: int  # on each rank
    dflash: DflashSettings | None = None


def is_dflash(folder: Path) -> bool:
    return "dflash_config" in read_json(folder / "config.json")


def read_drafter_config(drafter: DrafterSource, target: ModelConfig) -> DrafterConfig:
    if drafter.kind == DRAFTER_KIND_MTP:
        model = replace(target, layers=1, recurrent=None)
        hidden_states = 2 * target.hidden_size
        return DrafterConfig(model, model.kv_bytes_per_token + hidden_states, _layers(model))
    if drafter.kind == DRAFTER_KIND_DFLASH:
        settings = _read_dflash(read_json(Path(drafter.folder) / "config.json"), target)
        model = replace(settings.describe(), int8=target.int8)
        return DrafterConfig(model, model.kv_bytes_per_token, _layers(model), settings)
    model = read_config(Path(drafter.folder), target.int8)
    _require_same("vocabulary", model.vocab_size, target.vocab_size)
    return DrafterConfig(model, model.kv_bytes_per_token, model.weight_bytes(1))


def _layers(model: ModelConfig) -> int:
    """With a whole head, but no embedding of its own."""
    return replace(model, tied_head=True).weight_bytes(1)


def _read_dflash(raw: dict[str, Any], target: ModelConfig) -> DflashSettings:
    nested = raw.get("dflash_config")
    windows = {"window": raw.get("sliding_window"), "use_sliding_window": False}
    with naming_the_setting():
        settings = DflashSettings.model_validate(
            {**raw, **(nested if isinstance(nested, dict) else {}), **windows}
        )
        layers, kinds = settings.num_hidden_layers, settings.layer_types
        if kinds and (
            len(kinds) != layers or ("sliding_attention" in kinds and not settings.window)
        ):
            raise ValueError("layer_types must name every layer, and sliding ones need a window")
        if settings.conv_kernel_size and settings.hidden_size % settings.conv_group_size:
            raise ValueError("hidden_size is not a multiple of conv_group_size")
    _require_same("vocabulary", settings.vocab_size, target.vocab_size)
    _require_same("hidden size", settings.hidden_size, target.hidden_size)
    _require_same("num_target_layers", settings.num_target_layers or target.layers, target.layers)
    spread = [round(1 + i * (target.layers - 4) / max(layers - 1, 1)) for i in range(layers)]
    taps = settings.target_layer_ids or ((target.layers // 2,) if layers == 1 else tuple(spread))
    if not 0 <= min(taps) <= max(taps) < target.layers:
        raise StartupError(
            f"the drafter's target_layer_ids are {list(taps)}, but the target has "
            f"{target.layers} layers"
        )
    if max(settings.mask_token_id + 1, settings.selector_top_k) > target.vocab_size:
        raise StartupError("the drafter's mask_token_id or selector_top_k exceeds the vocabulary")
    return settings.model_copy(update={"target_layer_ids": taps})


def _require_same(what: str, ours: int, theirs: int) -> None:
    if ours != theirs:
        raise StartupError(f"the drafter's {what} is {ours}, but the target's is {theirs}")
