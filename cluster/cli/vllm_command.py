"""A command that also takes the flags of `vllm serve`, by rewriting them into its own."""

import json
import os
import re
from collections import deque
from pathlib import Path
from typing import Any

import yaml
from typer.core import TyperCommand

from paceline.cluster.cli.text_input import BadInput, read_text
from paceline.cluster.planning.settings import Settings
from paceline.cluster.planning.vllm.table import SHORT, is_switch
from paceline.cluster.planning.vllm.translation import flag_of, translate
from paceline.cluster.planning.vllm.values import parsed

_FLAG = re.compile(r"--?([A-Za-z][\w-]*)((?:\.[\w+-]+)*)(?:=(.*))?", re.DOTALL)
_TAKES_SEVERAL = "served_model_name", "api_key", "cudagraph_capture_sizes", "lora_modules"


class VllmCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            spelling: option
            for option in self.get_params(ctx)
            for spelling in (*option.opts, *option.secondary_opts)
            if spelling.startswith("-")
        }
        if not args or "--help" in args:
            return super().parse_args(ctx, ["--help"] if args else [])
        line = _Line(args, options)
        from_file = _read_config(line.flags({}).get("config"))
        model, *others = line.model_and_arguments(from_file.pop("model", ""))
        flags = line.flags(from_file) | {"config": None, "model": None}
        flags.setdefault("revision", os.environ.get("PACELINE_REVISION") or None)
        fields = translate(model, flags, [each.name or "" for each in options.values()])
        own = [_as_argument(name, value) for name, value in fields.items()]
        named = [f"--model={model}"] if "--model" in options else ["--", model]
        return super().parse_args(ctx, [*line.others, *own, *(named if model else ()), *others])


class _Line:
    """Sorts words into settings of either program, the command's `others`, and arguments."""

    def __init__(self, words: list[str], options: dict[str, Any]) -> None:
        self.others: list[str] = []
        self._arguments: list[str] = []
        self._given: list[tuple[str, list[str], list[str]]] = []  # name, keys within it, values
        self._options, self._left = options, deque(words)
        while self._left:
            word = re.sub(r"^-O(?=\d$)", "-O=", self._left.popleft())
            if word == "--":
                self._arguments += [self._left.popleft() for _ in range(len(self._left))]
            elif found := _FLAG.fullmatch(word):
                self._read_flag(word, found[1], found[2].split(".")[1:], found[3])
            else:
                self._arguments.append(word)

    def model_and_arguments(self, in_file: str) -> list[str]:
        """The model is empty if there is none."""
        named = self.flags({}).get("model")
        if self._arguments and named not in (None, self._arguments[0]):
            raise BadInput(f"the model is given twice: {self._arguments[0]}, and --model {named}")
        return self._arguments or [str(named or self._take_back_the_model(in_file) or in_file)]

    def flags(self, from_file: dict[str, Any]) -> dict[str, Any]:
        flags = from_file.copy()
        for name, keys, values in self._given:
            value: Any = values if values[1:] else values[0] if values else True
            if name.startswith("no_"):
                name, value = name.removeprefix("no_"), False
            earlier = flags.pop(name, None)  # so that the last of two names for one thing wins
            flags[name] = _with_key(parsed(earlier), keys, parsed(value)) if keys else value
        return flags

    def _read_flag(self, word: str, spelled: str, keys: list[str], attached: str | None) -> None:
        is_long, left = word.startswith("--"), self._left
        name = spelled.replace("-", "_") if is_long else SHORT.get(spelled, spelled)
        option = self._options.get(flag_of(name)) or self._options.get(f"-{spelled}")
        values = [] if attached is None else [attached]
        if option and not (option.is_flag or values):
            if not left:
                raise BadInput(f"{flag_of(name)} needs a value")
            values.append(left.popleft())
        if option and option.name not in (*Settings.model_fields, "model"):
            self.others += [flag_of(name) if is_long else f"-{spelled}", *values]
            return
        if attached is None and (not option or name in _TAKES_SEVERAL):
            while left and left[0] != "--" and not _FLAG.fullmatch(left[0]):
                values.append(left.popleft())
        self._given.append((name, keys, values))

    def _take_back_the_model(self, in_file: str) -> str:
        """It may follow a flag whose number of values is open, or unknown."""
        for name, _, values in sorted(self._given, key=lambda flag: flag[0] in _TAKES_SEVERAL):
            has_spare = len(values) > (not is_switch(name.removeprefix("no_")))
            may_be_its_own = in_file and name in _TAKES_SEVERAL
            if has_spare and not (may_be_its_own or isinstance(parsed(values[-1]), bool)):
                return values.pop()
        return ""


def _with_key(earlier: Any, keys: list[str], value: Any) -> Any:
    """For a flag such as --speculative-config.method."""
    if not keys:
        return value
    inner = earlier if isinstance(earlier, dict) else {}
    return inner | {keys[0]: _with_key(inner.get(keys[0]), keys[1:], value)}


def _read_config(path: Any) -> dict[str, Any]:
    """A value is the word that was written, as on the command line: 0123 and off stay so."""
    if path is None:
        return {}
    if not isinstance(path, str):
        raise BadInput("--config needs one file")
    try:
        text = read_text(Path(path))
        words, typed = yaml.load(text, yaml.BaseLoader) or {}, yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"--config {path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(words, dict):
        raise BadInput(f"--config {path} must map flags to their values")
    flags = {}
    for key, word in words.items():
        name, value = key.lstrip("-").replace("-", "_"), typed.get(key, word)
        if name.startswith("no_"):
            flags[name.removeprefix("no_")] = not value
        elif isinstance(value, dict) or (is_switch(name) and isinstance(value, bool)):
            flags[name] = json.loads(json.dumps(value, default=str))  # for YAML's dates
        elif value is not None:
            flags[name] = word
        elif name == "api_key":
            raise BadInput(
                f"--config {path} has an empty api-key, which would leave the server open"
            )
    return flags


def _as_argument(name: str, value: Any) -> str:
    if Settings.model_fields[name].annotation in (bool, bool | None):
        return flag_of(name if getattr(Settings(**{name: value}), name) else f"no_{name}")
    return f"{flag_of(name)}={json.dumps(value) if isinstance(value, list | dict) else value}"
