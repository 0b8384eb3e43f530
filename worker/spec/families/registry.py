"""The supported architectures, by the model_type in their config.json."""

from pathlib import Path
from pkgutil import resolve_name

from paceline.kernels.interface.formats import WeightFormat
from paceline.proto.model.files import read_json
from paceline.proto.system.errors import StartupError
from paceline.worker.spec.families.settings import DecoderSettings, naming_the_setting
from paceline.worker.spec.model import ModelSpec
from paceline.worker.spec.stored.registry import with_quantization_config

# A file of this folder, and its class.
FAMILIES = {
    "granitemoe": "granitemoe:GraniteMoe",
    "higgs_multimodal_qwen3": "higgs:Higgs",
    "llama": "llama:Llama",
    "mixtral": "mixtral:Mixtral",
    "olmoe": "olmoe:Olmoe",
    "qwen2": "qwen:Qwen2",
    "qwen2_moe": "qwen2_moe:Qwen2Moe",
    "qwen3": "qwen:Qwen3",
    "qwen3_moe": "qwen:Qwen3Moe",
    "qwen3_5": "qwen3_5:Qwen35",
    "qwen3_5_moe": "qwen3_5:Qwen35Moe",
}


def read_config(folder: Path, rounding: WeightFormat | None = None) -> ModelSpec:
    raw = read_json(folder / "config.json")
    entry = FAMILIES.get(str(raw.get("model_type")).removesuffix("_text"))
    if entry is None:
        raise StartupError(
            f"unknown architecture {raw.get('model_type')!r} in config.json; "
            f"supported: {', '.join(FAMILIES)}"
        )
    family: type[DecoderSettings] = resolve_name(f"{__package__}.{entry}")
    # A model that also sees nests its text's settings, but the outer ones tie its head.
    text = raw.get("text_config")
    raw = with_quantization_config({**text, **raw} if isinstance(text, dict) else raw, folder)
    with naming_the_setting():
        spec = family.model_validate(raw).describe()
    return spec.rounded(rounding)
