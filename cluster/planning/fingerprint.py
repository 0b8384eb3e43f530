"""All that decides a model's replies, but for the kind of device, which the ranks report."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

from paceline.cluster.planning.digests import weight_digests
from paceline.cluster.planning.model_source import needs_weight_files
from paceline.kernels.interface.arithmetic import ARITHMETIC_VERSION, KV_TYPE
from paceline.proto.control_pb2 import Model
from paceline.proto.model.files import MODELOPT_CONFIG, read_json
from paceline.proto.model.vocabulary import vocabulary_file
from paceline.router.formats.template import ChatTemplate
from paceline.router.input.generation_config import read_defaults
from paceline.worker.spec.families.registry import read_config

_SETTINGS = "config.json", MODELOPT_CONFIG, "tokenizer_config.json", "special_tokens_map.json"
_PROVENANCE = "transformers_version", "_name_or_path", "name_or_path"


def model_digest(model: Model, description: Path) -> str:
    """`description` has the small files as the flags have edited them."""
    vocabulary = vocabulary_file(description)
    facts = {
        "weights": weight_digests(Path(model.folder)) if needs_weight_files(model) else [],
        "dummy": model.dummy,
        "format": model.quantization,
        "settings": [_settings_in(description / name) for name in _SETTINGS],
        "kv": KV_TYPE,
        "tokenizer": vocabulary.exists() and _digest(vocabulary.read_bytes()),
        "template": [ChatTemplate(description).source, json.loads(model.template_kwargs or "{}")],
        "ends": list(model.eos_ids),
        "sampling": read_defaults(model, description),
        "logprobs": model.logprobs_mode,
        "grammars": version("llguidance"),
        "arithmetic": ARITHMETIC_VERSION,
    }
    if corrected := read_config(description).corrected_keys:
        facts["corrected"] = corrected
    return _digest(json.dumps(facts, sort_keys=True).encode())


def _settings_in(path: Path) -> dict[str, object]:
    settings = read_json(path, optional=True)
    return {key: value for key, value in settings.items() if key not in _PROVENANCE}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
