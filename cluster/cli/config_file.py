"""Reads the YAML file of --config, which maps flags to their values.

Invariant: no error repeats a word that may be a secret.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from paceline.cluster.cli.text_input import BadInput, read_text
from paceline.cluster.planning.settings import SECRETS
from paceline.cluster.planning.vllm.table import SHORT, is_switch
from paceline.cluster.planning.vllm.values import parsed

_QUOTED_WORD = re.compile(r"""(?<= )(?:'[^' ]{4,}'|"[^" ]{4,}")""")


def read_config_file(path: str) -> dict[str, Any]:
    """Keeps each value as the word that was written, so that 0123 and off mean what flags do."""
    text = read_text(Path(path).expanduser())
    hint = "; it has no-break spaces, which must be plain ones" if "\xa0" in text else ""
    try:
        tree, typed = yaml.compose(text, yaml.BaseLoader), yaml.safe_load(text) or {}
        words = yaml.load(text, yaml.BaseLoader) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"--config {path} is not YAML: {_cause_of(error)}{hint}") from None
    if not isinstance(words, dict):
        raise BadInput(f"--config {path} must map flags to their values{hint}")
    names = [_name_of(key.value) for key, _ in tree.value] if tree and words else []
    if twice := next((name for name in SECRETS if names.count(name) > 1), None):
        key = twice.replace("_", "-")
        raise BadInput(f"--config {path} has {key} twice; for several keys, give one list")
    flags = {}
    for key, word in words.items():
        name, value = _name_of(key), typed.get(key, word)
        if name in SECRETS:
            flags[name] = _without_nulls(word, value)
        elif name.startswith("no_"):
            flags[name.removeprefix("no_")] = not parsed(value)
        elif isinstance(value, dict) or (is_switch(name) and isinstance(value, bool)):
            flags[name] = json.loads(json.dumps(value, default=str))  # for YAML's dates
        elif value is not None:
            flags[name] = word
    return flags


def _name_of(key: str) -> str:
    return SHORT.get(name := key.lstrip("-").replace("-", "_"), name)


def _without_nulls(word: Any, value: Any) -> Any:
    """A secret that is null counts as empty, and not as the text "null"."""
    if isinstance(value, list):
        return list(map(_without_nulls, word, value))
    return "" if value is None else word


def _cause_of(error: Exception) -> str:
    """Describes the error without the file's text, which may hold a key."""
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return " ".join(str(error).split())
    cause = _QUOTED_WORD.sub("...", error.problem or "")
    return f"line {error.problem_mark.line + 1}: {cause}"
