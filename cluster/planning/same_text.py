"""Whether two folders' tokenizers, templates and sampling defaults mean the same.

Transformers' save_pretrained writes them all anew, so their bytes seldom agree.
"""

import filecmp
import json
from pathlib import Path
from typing import Any

import tokenizers

from paceline.cluster.planning.model_source import describe_model
from paceline.proto.control_pb2 import Model
from paceline.proto.model.files import TOKENIZER, special_token_texts
from paceline.proto.model.vocabulary import tokenizer_description
from paceline.router.formats.template import ChatTemplate
from paceline.router.input.generation_config import read_defaults

_AFFIXES = "continuing_subword_prefix", "end_of_word_suffix"
_THE_TEXT_ALONE = [{"Sequence": {"id": "A", "type_id": 0}}]


def same_bytes(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and filecmp.cmp(one, other, shallow=False)


def mean_the_same(model: Model, ours: Path, theirs: Path) -> bool:
    """Files that cannot be read do not."""
    try:
        return _settings(model, ours) == _settings(model, theirs) and (
            same_bytes(ours / TOKENIZER, theirs / TOKENIZER)
            or _tokenizer(ours) == _tokenizer(theirs)
        )
    except Exception:  # the tokenizers library raises nothing narrower
        return False


def _settings(model: Model, folder: Path) -> dict[str, object]:
    return {
        "template": ChatTemplate(folder).source,
        "special tokens": special_token_texts(folder),
        "ends": list(describe_model(model.name, folder, model.vocab_size).eos_ids),
        "sampling": read_defaults(model, folder),
    }


def _tokenizer(folder: Path) -> dict[str, Any]:
    """As the library would write it, less the parts that do nothing here."""
    loaded = tokenizers.Tokenizer.from_str(tokenizer_description(folder))
    parts: dict[str, Any] = json.loads(loaded.to_str()) | {"truncation": None, "padding": None}
    parts["model"] |= {name: parts["model"].get(name) or "" for name in _AFFIXES}
    last = parts["post_processor"] or {}
    if last.get("type") == "ByteLevel" or last.get("single") == _THE_TEXT_ALONE:
        parts["post_processor"] = None  # it adds no token
    return parts
