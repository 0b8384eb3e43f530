from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from paceline.kernels.interface.masks import AttentionMask
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.proto.model.files import read_json
from paceline.proto.protocol.encoding import MAX_WIDTH
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.drafters.drafter import DrafterSpec, require_same
from paceline.worker.spec.families.qwen import Qwen3
from paceline.worker.spec.families.settings import naming_the_setting
from paceline.worker.spec.layers import DenseSpec, LayerSpec
from paceline.worker.spec.model import ModelSpec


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

    @property
    def spare_blocks(self) -> int:
        """Its block of rows may reach past a sequence's own blocks."""
        return -(-self.block_size // BLOCK_ROWS)

    def layer(self, index: int) -> LayerSpec:
        slides = bool(self.layer_types and self.layer_types[index] == "sliding_attention")
        causal = slides if self.is_causal is None else self.is_causal
        attention = self.attention(
            qk_norm="each head",
            mask=AttentionMask(window=(self.window or 0) * slides, whole_span=not causal),
            takes_context=True,
            spare_blocks=self.spare_blocks,
        )
        return LayerSpec(attention, DenseSpec(self.intermediate_size))


@dataclass(frozen=True)
class DflashSpec(DrafterSpec):
    """DFlash or DFlash2, in z-lab's layout."""

    kind = "dflash"
    one_pass = True

    settings: DflashSettings
    tapped_layers: tuple[int, ...]

    @classmethod
    def is_in_folder(cls, config: dict[str, Any]) -> bool:
        return "dflash_config" in config

    @classmethod
    def read(cls, folder: Path, target: ModelSpec) -> Self:
        settings, layers = _read_settings(read_json(folder / "config.json")), len(target.layers)
        require_same("vocabulary", settings.vocab_size, target.vocab_size)
        require_same("hidden size", settings.hidden_size, target.hidden_size)
        require_same("num_target_layers", settings.num_target_layers or layers, layers)
        tapped = _tapped_layers(settings, layers)
        if max(settings.mask_token_id + 1, settings.selector_top_k) > target.vocab_size:
            raise StartupError(
                "the drafter's mask_token_id or selector_top_k exceeds the vocabulary"
            )
        return cls(settings.describe().rounded(target.weights.rounding), settings, tapped)

    def most_drafts(self, wanted: int) -> int:
        return self.settings.block_size - 1


def _read_settings(raw: dict[str, Any]) -> DflashSettings:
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
    return settings


def _tapped_layers(settings: DflashSettings, target_layers: int) -> tuple[int, ...]:
    own = settings.num_hidden_layers
    spread = tuple(round(1 + i * (target_layers - 4) / max(own - 1, 1)) for i in range(own))
    tapped = settings.target_layer_ids or ((target_layers // 2,) if own == 1 else spread)
    if not 0 <= min(tapped) <= max(tapped) < target_layers:
        raise StartupError(
            f"the drafter's target_layer_ids are {list(tapped)}, but the target has "
            f"{target_layers} layers"
        )
    return tapped
