"""Checks that a folder holds other weights for the model being served, and pins them."""

import filecmp
import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import tokenizers

from paceline.cluster.planning.edits import copy_small_files, edited_files
from paceline.cluster.planning.fingerprint import hashed_shards, model_digest
from paceline.cluster.planning.model_source import SMALL_FILES, describe_model, refuse_an_adapter
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from paceline.common.files import MODELOPT_CONFIG, TOKENIZER, special_token_texts
from paceline.common.vocabulary import tokenizer_description
from paceline.proto.control_pb2 import DrafterSource, Model
from paceline.router.frontend.formats.template import ChatTemplate
from paceline.router.frontend.input.sampling import read_defaults
from paceline.worker.config.families.registry import read_config
from paceline.worker.config.shards import (
    INDEX,
    again_if_touched,
    find_shards,
    has_half_weights,
    layout_of,
    locate_tensors,
    pin_shards,
)
from paceline.worker.config.stored.format import ROUNDINGS

_AFFIXES = "continuing_subword_prefix", "end_of_word_suffix"
_THE_TEXT_ALONE = [{"Sequence": {"id": "A", "type_id": 0}}]
_OF_THE_WEIGHTS = "config.json", MODELOPT_CONFIG, INDEX
_KEPT = [name for name in SMALL_FILES if name not in _OF_THE_WEIGHTS]
_DRY_RUN = sys.executable, "-P", "-m", "paceline.worker.step.dry_run"
_DRY_RUN_SECONDS = 600


@dataclass(frozen=True)
class NewWeights:
    model: Model
    ignored_files: list[str]  # the folder's small files that differ from those in use, which stay


def pin_new_weights(
    served: Model, drafter: DrafterSource, folder: Path, private: Path, settings: Settings
) -> NewWeights:
    """Fills the empty folder `private`. The slow hashing comes after every check."""
    if served.dummy:
        raise StartupError("a server with --load-format dummy cannot reload weights")
    if not folder.is_dir():
        raise StartupError(f"{folder} is not a folder")
    refuse_an_adapter(folder)
    edited = edited_files(folder, settings)
    copy_small_files(Path(served.folder), private, {}, _KEPT)
    copy_small_files(folder, private, edited, _OF_THE_WEIGHTS)
    rounding = ROUNDINGS[settings.quantization]
    if read_config(private, rounding) != read_config(Path(served.folder), rounding):
        raise StartupError(f"the config.json of {folder} means another model than the one served")
    again_if_touched(partial(_check_and_pin, served, drafter, folder, private))
    model = Model()
    model.CopyFrom(served)
    model.folder, model.revision = str(private), ""
    with TemporaryDirectory(dir=private) as saved:
        copy_small_files(folder, Path(saved), edited)
        return _identify(model, Path(saved), [name for name in _KEPT if name not in edited])


def _identify(model: Model, saved: Path, kept: list[str]) -> NewWeights:
    """If the `saved` files mean the same, the model gets the digest of a server started on them."""
    private = Path(model.folder)
    present = [name for name in kept if (private / name).exists() or (saved / name).exists()]
    differing = [name for name in present if not _same_bytes(private / name, saved / name)]
    as_saved = bool(differing) and _mean_the_same(model, private, saved)
    model.digest = model_digest(model, saved if as_saved else private)
    ignored = [] if as_saved else [name for name in differing if (saved / name).exists()]
    return NewWeights(model, ignored)


def _check_and_pin(served: Model, drafter: DrafterSource, folder: Path, private: Path) -> None:
    pin_shards(find_shards(folder), private)
    _require_loadable(served, drafter, private)
    pin_shards(hashed_shards(private), private)


def _require_loadable(served: Model, drafter: DrafterSource, private: Path) -> None:
    tensors = locate_tensors(private)
    if has_half_weights(tensors) != served.half_weights:
        raise StartupError(
            f"either the weights of {private} or those served are fp16, but not both"
        )
    if drafter.folder:
        locate_tensors(Path(drafter.folder))  # the next ranks must load it again
    with suppress(StartupError):  # the served files may have been overwritten
        if layout_of(tensors) == layout_of(locate_tensors(Path(served.folder))):
            return
    _dry_run(private, drafter)


def _dry_run(private: Path, drafter: DrafterSource) -> None:
    """Asks the loader, which alone knows a model's layouts, in a process that may import torch."""
    ended = subprocess.run(
        [*_DRY_RUN, private, drafter.kind],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_DRY_RUN_SECONDS,
        start_new_session=True,
    )
    if ended.returncode:
        died = f"the check of its tensors ended with status {ended.returncode}"
        raise StartupError(ended.stdout.strip() or died)


def _same_bytes(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and filecmp.cmp(one, other, shallow=False)


def _mean_the_same(model: Model, ours: Path, theirs: Path) -> bool:
    """Compares two folders' tokenizers, templates and sampling defaults by their meaning.

    Transformers' save_pretrained writes them all anew, so their bytes seldom agree. Files that
    cannot be read count as different.
    """
    try:
        return _settings(model, ours) == _settings(model, theirs) and (
            _same_bytes(ours / TOKENIZER, theirs / TOKENIZER)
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
    """Returns the tokenizer as the library would write it, less the parts that do nothing here."""
    loaded = tokenizers.Tokenizer.from_str(tokenizer_description(folder))
    parts: dict[str, Any] = json.loads(loaded.to_str()) | {"truncation": None, "padding": None}
    parts["model"] |= {name: parts["model"].get(name) or "" for name in _AFFIXES}
    last = parts["post_processor"] or {}
    if last.get("type") == "ByteLevel" or last.get("single") == _THE_TEXT_ALONE:
        parts["post_processor"] = None  # it adds no token
    return parts
