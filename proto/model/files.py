"""Reading the small files of a model folder, which the router and the ranks both do."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.proto.system.errors import StartupError
from paceline.proto.system.text import NotText, decode_text

MODELOPT_CONFIG = "hf_quant_config.json"
TOKENIZER, TIKTOKEN = "tokenizer.json", "tiktoken.model"
DESCRIPTION_FILES = (
    MODELOPT_CONFIG,
    "config.json",
    "generation_config.json",
    TOKENIZER,
    TIKTOKEN,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def refuse_lfs_pointer(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:  # whoever reads it next says why it cannot
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise StartupError(
                f"{path} is a Git LFS pointer, not the file itself; "
                f"install git-lfs and run `git lfs pull` in {path.parent}"
            )


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return decode_text(path.read_bytes())
    except FileNotFoundError:
        raise StartupError(f"{path.name} is missing from {path.parent}") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except NotText as error:
        raise StartupError(f"{path} {error}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except ValueError as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return content


def special_token_texts(folder: Path) -> dict[str, str]:
    """Maps bos_token, eos_token and their like to their text."""
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    texts = {}
    for source in (settings, read_json(folder / "tokenizer_config.json", optional=True)):
        for name, value in source.items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                texts[name] = text
    return texts
