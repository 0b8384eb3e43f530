"""The supported architectures, by the model_type in their config.json."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from paceline.proto.model.files import read_json
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.families.granitemoe import GraniteMoe
from paceline.worker.spec.families.higgs import Higgs
from paceline.worker.spec.families.llama import Llama
from paceline.worker.spec.families.mixtral import Mixtral
from paceline.worker.spec.families.olmoe import Olmoe
from paceline.worker.spec.families.qwen import Qwen2, Qwen3, Qwen3Moe
from paceline.worker.spec.families.qwen3_5 import Qwen35, Qwen35Moe
from paceline.worker.spec.families.settings import DecoderSettings
from paceline.worker.spec.model import ModelConfig

FAMILIES: dict[str, type[DecoderSettings]] = {
    "granitemoe": GraniteMoe,
    "higgs_multimodal_qwen3": Higgs,
    "llama": Llama,
    "mixtral": Mixtral,
    "olmoe": Olmoe,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
}


def read_config(folder: Path, int8: bool = False) -> ModelConfig:
    raw = read_json(folder / "config.json")
    family = FAMILIES.get(str(raw.get("model_type")).removesuffix("_text"))
    if family is None:
        raise StartupError(
            f"unknown architecture {raw.get('model_type')!r} in config.json; "
            f"supported: {', '.join(FAMILIES)}"
        )
    # A model that also sees nests its text's settings, but the outer ones tie its head.
    text = raw.get("text_config")
    with naming_the_setting():
        settings = family.model_validate({**text, **raw} if isinstance(text, dict) else raw)
        return replace(settings.describe(), int8=int8)


@contextmanager
def naming_the_setting() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        setting = ".".join(map(str, first["loc"]))
        if setting and first["type"] != "missing":
            setting += f" = {first['input']!r:.80}"
        raise StartupError(f"unsupported config.json: {setting} ({first['msg']})") from None
    except ValueError as error:
        raise StartupError(f"unsupported config.json: {error}") from None
