"""Higgs Audio v3: a Qwen3 backbone that reads text and writes rows of codes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, model_validator

from paceline.proto.encoding import MAX_WIDTH
from paceline.worker.config.families.qwen import Qwen3
from paceline.worker.config.model import ModelSpec

CODEC_PREFIX = "tied.embedding.modality_embeddings.0.model."


class _Codebooks(BaseModel):
    """Reads the audio_encoder_config."""

    encoder_type: Literal["discrete"] = "discrete"
    num_codebooks: int = Field(ge=1, le=MAX_WIDTH)
    vocab_size: int = Field(ge=3)
    tie_word_embeddings: bool = True


class Higgs(Qwen3):
    rope_defaults: ClassVar[Mapping[str, float]] = {"rope_theta": 1e6}
    audio_encoder_config: _Codebooks

    @model_validator(mode="before")
    @classmethod
    def _prefer_the_backbones(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return {**raw, **text} if isinstance(text := raw.get("text_config"), dict) else raw

    def describe(self) -> ModelSpec:
        audio = self.audio_encoder_config
        return replace(
            super().describe(),
            vocab_size=audio.num_codebooks * audio.vocab_size,
            tied_head=audio.tie_word_embeddings,
            codebooks=audio.num_codebooks,
            text_vocab_size=self.vocab_size,
            unused=(CODEC_PREFIX, "tied.head.text_head.", "tied.head.modality_heads."),
        )
