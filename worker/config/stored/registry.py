"""The quantised checkpoints that load. Each has a reader in worker/weights/readers."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from paceline.common.files import MODELOPT_CONFIG, read_json
from paceline.worker.config.stored.compressed_tensors import CompressedTensors
from paceline.worker.config.stored.floats import BlockFp8, Fp8, ModelOpt, Mxfp4
from paceline.worker.config.stored.format import StoredFormat
from paceline.worker.config.stored.integers import AutoRound, Awq, Gptq

_METHODS: dict[str, type[StoredFormat]] = {
    "auto-round": AutoRound,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def _read(raw: Any) -> StoredFormat | None:
    if raw is None:
        return None
    method = raw.get("quant_method") if isinstance(raw, dict) else None
    if not isinstance(method, str) or method not in _METHODS:
        raise ValueError(f"quant_method {method!r:.40} does not load; {', '.join(_METHODS)} do")
    if method == "fp8" and raw.get("weight_block_size") is None:
        return Fp8.model_validate(raw)
    return _METHODS[method].model_validate(raw)


QuantizationConfig = Annotated[StoredFormat | None, PlainValidator(_read)]
"""None is plain floats."""


def with_quantization_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Moves the settings to quantization_config. Some writers use another key, or a file."""
    stated = config.get("quantization_config") or config.get("compression_config") or {}
    if isinstance(stated, dict) and stated.get("quant_method", "modelopt") == "modelopt":
        apart = read_json(folder / MODELOPT_CONFIG, optional=True)
        for own in stated, stated.get("quantization"), apart.get("quantization"):
            if isinstance(own, dict) and "quant_algo" in own:
                return {**config, "quantization_config": {**own, "quant_method": "modelopt"}}
    return {**config, "quantization_config": stated or None}
