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

_FLAG = re.compile(r"--?([A-Za-z][\w-]*)((?:\.[\w-]+)*)(?:=(.*))?", re.DOTALL)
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
        flags = line.flags()
        if path := flags.pop("config", None):
            from_file = _read_config(Path(str(path)))
            flags = {name: from_file[name] for name in from_file if name not in flags} | flags
        named = flags.pop("model", None)
        model, *others = line.arguments or [str(named or "")]
        if not model:
            return super().parse_args(ctx, line.others)  # which says that it is missing
        flags.setdefault("revision", os.environ.get("PACELINE_REVISION") or None)
        fields = translate(model, flags, [each.name or "" for each in options.values()])
        own = [_as_argument(name, value) for name, value in fields.items()]
        last = [f"--model={model}", *others] if "--model" in options else ["--", model, *others]
        return super().parse_args(ctx, [*line.others, *own, *last])


class _Line:
    """Sorts words into settings of either program, the command's `others`, and `arguments`."""

    def __init__(self, words: list[str], options: dict[str, Any]) -> None:
        self.others: list[str] = []
        self.arguments: list[str] = []
        self._given: list[tuple[str, list[str], list[str]]] = []  # name, keys within it, values
        self._options, self._left = options, deque(words)
        while self._left:
            word = re.sub(r"^-O(?=\d$)", "-O=", self._left.popleft())
            if word == "--":
                self.arguments += [self._left.popleft() for _ in range(len(self._left))]
            elif found := _FLAG.fullmatch(word):
                self._read_flag(word, found[1], found[2].split(".")[1:], found[3])
            else:
                self.arguments.append(word)
        if not (self.arguments or {"model", "config"} & {name for name, _, _ in self._given}):
            self._take_back_the_model()

    def flags(self) -> dict[str, Any]:
        flags: dict[str, Any] = {}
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

    def _take_back_the_model(self) -> None:
        """It may follow a flag whose number of values is open, or unknown."""
        for name, _, values in sorted(self._given, key=lambda flag: flag[0] in _TAKES_SEVERAL):
            if len(values) > (not is_switch(name.removeprefix("no_"))):
                self.arguments.append(values.pop())
                return


def _with_key(earlier: Any, keys: list[str], value: Any) -> Any:
    """For a flag such as --speculative-config.method."""
    if not keys:
        return value
    inner = earlier if isinstance(earlier, dict) else {}
    return inner | {keys[0]: _with_key(inner.get(keys[0]), keys[1:], value)}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(read_text(path)) or {}
    except yaml.YAMLError as error:
        raise BadInput(f"--config {path} is not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise BadInput(f"--config {path} must map flags to their values")
    flags = {}
    for key, value in config.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name.startswith("no_"):
            name, value = name.removeprefix("no_"), not value
        flags[name] = value if isinstance(value, bool | list | dict | None) else str(value)
    return flags


def _as_argument(name: str, value: Any) -> str:
    if Settings.model_fields[name].annotation in (bool, bool | None):
        return flag_of(name if getattr(Settings(**{name: value}), name) else f"no_{name}")
    return f"{flag_of(name)}={json.dumps(value) if isinstance(value, list | dict) else value}"
