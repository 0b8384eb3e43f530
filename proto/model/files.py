"""Reading the JSON files of a model folder, which the router and the ranks both do."""

import json
from pathlib import Path
from typing import Any

from paceline.proto.system.errors import StartupError

DESCRIPTION_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        if optional:
            return {}
        raise StartupError(f"{path.name} is missing from {path.parent}") from None
    except (OSError, ValueError) as error:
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
