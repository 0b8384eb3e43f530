"""Reads text and a model's small files, as an editor or a shell may have written them.

An encoding is never guessed, and no character is ever replaced.
"""

import codecs
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.common.errors import StartupError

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
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


class NotText(ValueError):
    """The bytes are not text. The message reads on from the name of the input."""


def encoding_of(data: bytes) -> str:
    """Returns UTF-8, or what a byte-order mark says. The first four bytes are enough."""
    encoding = next((name for marks, name in _MARKS.items() if data.startswith(marks)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:
        raise NotText(
            "has zero bytes, so it is binary, or UTF-16 with no byte-order mark; save it as UTF-8"
        )
    return encoding


def decode_text(data: bytes) -> str:
    """Any kind of line end becomes a newline."""
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        guess = ", so it may be Latin-1 or Windows-1252" if encoding == "utf-8" else ""
        raise NotText(
            f"is not valid {encoding.upper()} (byte 0x{data[error.start]:02x} at offset "
            f"{error.start}){guess}; save it as UTF-8"
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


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
