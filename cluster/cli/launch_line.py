"""A command that also takes the flags of `vllm serve`, by rewriting them into its own.

Invariant: no error repeats a word that may be a secret.

The YAML file of --config, which maps flags to their values.
"""

import json
import os
import re
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from typer.core import TyperCommand

from paceline.cluster.cli.options import variables_of
from paceline.cluster.cli.text_input import BadInput, read_text
from paceline.cluster.planning.settings import SECRETS, Settings
from paceline.cluster.planning.vllm.table import SHORT, TAKES_SEVERAL, is_switch
from paceline.cluster.planning.vllm.translation import KNOWN_FLAGS, flag_of, translate
from paceline.cluster.planning.vllm.values import parsed

_QUOTED_WORD = re.compile(r"""(?<= )(?:'[^' ]{4,}'|"[^" ]{4,}")""")


def read_config(path: str) -> dict[str, Any]:
    """A value is the word that was written, as on the command line: 0123 and off stay so."""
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
    """A null is an empty secret, and not the word for it."""
    if isinstance(value, list):
        return list(map(_without_nulls, word, value))
    return "" if value is None else word


def _cause_of(error: Exception) -> str:
    """Without the file's text, which may be a key."""
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return " ".join(str(error).split())
    cause = _QUOTED_WORD.sub("...", error.problem or "")
    return f"line {error.problem_mark.line + 1}: {cause}"


_FLAG = re.compile(r"--?([A-Za-z][\w-]*)((?:\.[\w+-]+)*)(?:=(.*))?", re.DOTALL)
_HUB_ID_OR_PATH = re.compile(r"[\w.-]+/[\w.-]+|(?:~|\.{0,2})/[\w./-]+")
_OPEN_ENDED = {*TAKES_SEVERAL, *SECRETS}
# The meaning of vLLM's flags depends on these, so their variables cannot be left to Click.
_READ_EARLY = (
    *("revision", "download_dir", "hf_overrides", "chat_template", "log_format"),
    *("max_num_seqs", "max_num_batched_tokens", *SECRETS),
)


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
        line, usable = _Line(args, options), [each.name or "" for each in options.values()]
        from_file = read_config(line.config) if line.config else {}
        model = line.take_model(str(from_file.pop("model", "")))
        flags = line.flags(from_file) | {"model": None}
        flags = _from_variables([name for name in usable if name not in flags]) | flags
        own = [_as_argument(name, value) for name, value in translate(model, flags, usable).items()]
        named = [f"--model={model}"] if "--model" in options else ["--", model]
        return super().parse_args(ctx, [*line.others, *own, *(named if model else ())])


def _from_variables(names: Collection[str]) -> dict[str, str]:
    """Click takes an empty variable for an unset one, which would leave a server open."""
    found = {}
    for name in (each for each in _READ_EARLY if each in names):
        if variable := next((each for each in variables_of(name) if each in os.environ), None):
            if (value := os.environ[variable]).strip():
                found[name] = value
            elif name in SECRETS:
                raise BadInput(f"{variable} is empty; give it a value, or unset it to go without")
    return found


class _Given(NamedTuple):
    name: str
    keys: list[str]  # within it, as in --speculative-config.method
    values: list[str]


class _Line:
    """Sorts words into settings of either program, the command's `others`, and arguments."""

    def __init__(self, words: list[str], options: dict[str, Any]) -> None:
        self.others: list[str] = []
        self.config = ""
        self._arguments: list[str] = []
        self._given: list[_Given] = []
        self._options, self._left = options, deque(re.sub(r"^-O(?=\d$)", "-O=", w) for w in words)
        while self._left:
            if (word := self._left.popleft()) == "--":
                self._arguments += [self._left.popleft() for _ in range(len(self._left))]
            elif found := _FLAG.fullmatch(word):
                self._read_flag(found)
            else:
                self._arguments.append(word)

    def take_model(self, in_file: str) -> str:
        """Empty if there is none."""
        named = self.flags({}).get("model")
        models = dict.fromkeys([*self._arguments, *([str(named)] if named else ())])
        if len(models) > 1:
            has_secrets = any(each.name in SECRETS for each in self._given)
            words = "" if has_secrets else f": {' and '.join(models)}"
            raise BadInput(f"the model is given twice, or a word belongs to no flag{words}")
        return next(iter(models), "") or self._take_back_the_model(in_file) or in_file

    def flags(self, from_file: dict[str, Any]) -> dict[str, Any]:
        flags, secrets = from_file.copy(), dict[str, list[str]]()
        for name, keys, values in self._given:
            if name in SECRETS:  # a repeated flag adds to them
                values = secrets[name] = [*secrets.get(name, ()), *values]
            value: Any = values if values[1:] else values[0] if values else True
            if name.startswith("no_"):
                name, value = name.removeprefix("no_"), False
            earlier = flags.pop(name, None)  # so that the last of two names for one thing wins
            flags[name] = _with_key(parsed(earlier), keys, parsed(value)) if keys else value
        return flags

    def _read_flag(self, found: re.Match[str]) -> None:
        name, left = _name_in(found), self._left
        option = self._options.get(flag_of(name)) or self._options.get(f"-{found[1]}")
        values = [] if found[3] is None else [found[3]]
        takes_one = not option.is_flag if option else name in ("config", "model")
        if takes_one and not values:
            # An unset shell variable leaves no word, and the next flag must not become a key.
            if not left or self._is_known_flag(left[0]):
                raise BadInput(f"{flag_of(name)} needs a value")
            values.append(left.popleft())
        if name == "config":
            self.config = values[0]
        elif option and option.name not in (*Settings.model_fields, "model"):
            self.others += [flag_of(name) if found[0].startswith("--") else f"-{found[1]}", *values]
        else:
            if found[3] is None and (name in _OPEN_ENDED or not (option or takes_one)):
                values += self._take_words(name)
            self._given.append(_Given(name, found[2].split(".")[1:], values))

    def _take_words(self, name: str) -> list[str]:
        """Up to the next flag."""
        words, left = [], self._left
        while left and left[0] != "--" and not _FLAG.fullmatch(left[0]):
            words.append(left.popleft())
        if name in SECRETS and left and left[0][1] != "-" and not self._is_known_flag(left[0]):
            flag = flag_of(name)
            raise BadInput(f"after {flag} comes an unknown flag; if it is a key, write {flag}=KEY")
        return words

    def _is_known_flag(self, word: str) -> bool:
        if not (found := _FLAG.fullmatch(word)):
            return False
        name = _name_in(found).removeprefix("no_")
        is_own = word in self._options or flag_of(name) in self._options
        return is_own or name in KNOWN_FLAGS or name in ("config", "model")

    def _take_back_the_model(self, in_file: str) -> str:
        """It may follow a flag whose number of values is open, or unknown."""
        for name, _, values in sorted(self._given, key=lambda flag: flag.name in _OPEN_ENDED):
            if len(values) <= (0 if is_switch(name.removeprefix("no_")) else 1):
                continue
            last = values[-1]
            if name in SECRETS:  # or the last key would be looked for on the hub, and logged
                is_model = _HUB_ID_OR_PATH.fullmatch(last) or os.path.isdir(last)
            else:
                is_model = not (isinstance(parsed(last), bool) or (in_file and name in _OPEN_ENDED))
            if is_model:
                return values.pop()
        return ""


def _name_in(flag: re.Match[str]) -> str:
    return flag[1].replace("-", "_") if flag[0].startswith("--") else SHORT.get(flag[1], flag[1])


def _with_key(earlier: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    inner = earlier if isinstance(earlier, dict) else {}
    return inner | {keys[0]: _with_key(inner.get(keys[0]), keys[1:], value)}


def _as_argument(name: str, value: Any) -> str:
    if Settings.model_fields[name].annotation in (bool, bool | None):
        return flag_of(name if getattr(Settings(**{name: value}), name) else f"no_{name}")
    return f"{flag_of(name)}={json.dumps(value) if isinstance(value, list | dict) else value}"
