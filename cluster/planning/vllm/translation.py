"""From flags that may be vLLM's to our settings. Names are as keywords, with underscores.

Invariant: each flag does what it says, is noted in `Settings.remarks`, or is refused.
"""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from paceline.cluster.planning.settings import ENGINE_FIELDS, Quantization, Settings
from paceline.cluster.planning.vllm.checkpoint import Claims
from paceline.cluster.planning.vllm.speculation import read_speculation
from paceline.cluster.planning.vllm.table import ALWAYS, INSTEAD, RENAMED, TUNING
from paceline.cluster.planning.vllm.values import Refused, count, parsed
from paceline.proto.system.errors import StartupError
from paceline.proto.system.network import join_address

_CLAIMS = "dtype", "tool_call_parser", "reasoning_parser"
_SPECULATION_KEYS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_RANK_FACTORS = "tensor_parallel_size", "data_parallel_size"
_SAFETENSORS = "safetensors", "fastsafetensors", "hf"
_LEAST_LIKENESS = 0.8


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def settings_from(model: str, flags: Mapping[str, Any]) -> Settings:
    """For an engine with no port."""
    return Settings(**translate(model, flags, ENGINE_FIELDS))


def translate(model: str, flags: Mapping[str, Any], usable: Collection[str]) -> dict[str, Any]:
    """The values of `usable` fields of Settings. One error names every flag that is refused."""
    translation = _Translation(flags, usable)
    for name, value in flags.items():
        if value is not None:
            translation.add(name, value)
    settings = translation.validated()
    try:
        translation.check(Claims(model, settings))
    except StartupError:
        if not translation.refusals:
            raise
    if refusals := [f"{flag}: {cause}" for flag, cause in translation.refusals.items()]:
        heading = f"{len(refusals)} flags cannot be used:"
        raise StartupError("\n  ".join([heading, *refusals]) if refusals[1:] else refusals[0])
    return translation.fields | ({"remarks": translation.remarks} if translation.remarks else {})


class _Translation:
    def __init__(self, flags: Mapping[str, Any], usable: Collection[str]) -> None:
        self.fields: dict[str, Any] = {}
        self.remarks: dict[str, str | None] = {}  # as in Settings
        self.refusals: dict[str, str] = {}  # by flag
        self._flags, self._usable = flags, usable
        self._sources: dict[str, str] = {}  # the flag that set each field
        self._claims: dict[str, str] = {}

    def add(self, name: str, value: Any) -> None:
        try:
            fields = self._fields_for(name, value)
            if not fields.keys() <= {*self._usable}:
                raise Refused("it is only for paceline serve")
        except Refused as error:
            self.refusals[flag_of(name)] = str(error)
        else:
            self.fields |= fields
            self._sources |= dict.fromkeys(fields, flag_of(name))

    def validated(self) -> Settings:
        """Without the values that it refuses."""
        try:
            return Settings(**self.fields)
        except ValidationError as error:
            for each in error.errors():
                if (field := str(each["loc"][0])) in self.fields:
                    given = f"{self._sources[field]} {self.fields.pop(field)!s:.80}"
                    self.refusals[given] = each["msg"].removeprefix("Value error, ").lower()
        return Settings(**self.fields)

    def check(self, claims: Claims) -> None:
        for name, value in self._claims.items():
            try:
                self.remarks[flag_of(name)] = getattr(claims, name)(value)
            except Refused as error:
                self.refusals[f"{flag_of(name)} {value:.40}"] = str(error)

    def _fields_for(self, name: str, value: Any) -> dict[str, Any]:
        if name in _CLAIMS or (name == "quantization" and value not in [*Quantization]):
            self._claims[name] = str(value).removeprefix("torch.")
        elif name in ALWAYS:
            fact, values = ALWAYS[name]
            if values and parsed(value) not in values:
                raise Refused(fact)
            self.remarks[flag_of(name)] = fact
        elif name in INSTEAD and parsed(value) is False:
            self.remarks[flag_of(name)] = "it is always off"
        elif name in TUNING:
            self.remarks[flag_of(name)] = None
        elif name in _RANK_FACTORS:
            return self._ranks(name)
        elif name == "speculative_config" or name in _SPECULATION_KEYS:
            return self._speculation(name, value)
        elif name in ("master_addr", "master_port"):
            return self._leader()
        else:
            return _own_fields(RENAMED.get(name, name), value)
        return {}

    def _ranks(self, name: str) -> dict[str, Any]:
        tensor, data = (count(self._flags.get(each) or 1) for each in _RANK_FACTORS)
        if str(self._flags.get("ranks") or tensor * data) != str(tensor * data):
            raise Refused(f"it means --ranks {tensor * data}, and --ranks differs")
        self.remarks[flag_of(name)] = (
            f"means --ranks {tensor * data}; they share out the experts, and each holds the rest"
        )
        return {"ranks": tensor * data}

    def _speculation(self, name: str, value: Any) -> dict[str, Any]:
        config = {_SPECULATION_KEYS[name]: value} if name in _SPECULATION_KEYS else value
        fields, tuning = read_speculation(config)
        self.remarks |= {f"{flag_of(name)}.{key}": None for key in tuning}
        return fields

    def _leader(self) -> dict[str, Any]:
        if not (host := self._flags.get("master_addr")):
            raise Refused("it goes with --master-addr")
        port = self._flags.get("master_port")
        return {"leader": join_address(str(host), count(port)) if port else host}


def _own_fields(name: str, value: Any) -> dict[str, Any]:
    """With the further values that vLLM takes for a flag of the same name."""
    if name not in Settings.model_fields:
        known = [*Settings.model_fields, *RENAMED, *ALWAYS, *_CLAIMS, *_RANK_FACTORS]
        alike = get_close_matches(name, known, 1, _LEAST_LIKENESS)
        guess = f"did you mean {flag_of(alike[0])}?" if alike else "see paceline serve --help"
        raise Refused(INSTEAD.get(name, f"there is no such flag; {guess}"))
    several = list(map(str, value)) if isinstance(value, list | tuple) else []
    if name == "served_model_name" and several:
        return {name: several[0], "other_model_names": several[1:]}
    if name == "max_model_len" and str(value) in ("auto", "-1"):
        return {}
    if name in ("max_model_len", "max_num_batched_tokens"):
        return {name: count(value)}
    if name == "load_format" and value in _SAFETENSORS:
        return {name: "auto"}
    return {name: str(value).lower() if name == "log_level" else value}
