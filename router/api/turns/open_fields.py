"""Objects that take fields and types which we do not know, since the SDKs add some each month.

A field that is known to change the answer is either read, or refused by name.
"""

import logging
import threading
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, PlainValidator, model_validator

from paceline.router.api.openai.bodies import Strict

logger = logging.getLogger(__name__)

MOST_LOGGED = 256
_MOST_NAME_CHARACTERS = 64
# They are known, and cannot change an answer, so they are not worth a line of the log.
# fmt: off
_NOTES = frozenset({
    "type", "id", "status", "annotations", "citations", "logprobs", "signature", "phase", "caller",
    "encrypted_content", "is_error", "display", "cache_control", "eager_input_streaming",
    "defer_loading", "metadata", "client_metadata", "store", "user", "service_tier", "speed",
    "safety_identifier", "stream_options", "prompt_cache_retention", "prompt_cache_options",
    "prompt_cache_breakpoint", "inference_geo", "diagnostics", "user_profile_id", "workspace_id",
})
# fmt: on


class IgnoredNames:
    """Logs each name once, and never a value. Bodies are read on several threads."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def note(self, what: str, name: str) -> None:
        name = name[:_MOST_NAME_CHARACTERS]
        with self._lock:
            if len(self._logged) == MOST_LOGGED or (what, name) in self._logged:
                return
            self._logged.add((what, name))
            logger.warning("ignoring the %s %a, in this request and later ones", what, name)
            if len(self._logged) == MOST_LOGGED:
                logger.warning("%d ignored names are logged, and no more will be", MOST_LOGGED)


ignored = IgnoredNames()


class Open(Strict):
    """Of the fields that it does not declare, only those in `refused` are left for `Strict`."""

    refused: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        declared = {field.alias or name for name, field in cls.model_fields.items()}
        for name in raw:
            if not (name in declared or name in cls.refused or name in _NOTES or raw[name] is None):
                ignored.note(f"{cls.__name__} field", name)
        return {
            name: value
            for name, value in raw.items()
            if name in declared or (value and name in cls.refused)
        }


class Other(BaseModel):
    """A block or an item of a type that has no class. Its fields may hold anything."""

    model_config = ConfigDict(extra="allow")

    type: str

    @property
    def fields(self) -> dict[str, Any]:
        return {name: each for name, each in (self.model_extra or {}).items() if each is not None}


def by_type(classes: Mapping[str, type[BaseModel]], usual: str) -> PlainValidator:
    """Reads an object as the class of its `type`, or of the `usual` one if it names none."""

    def read(raw: Any) -> BaseModel:
        kind = (raw.get("type") if isinstance(raw, dict) else None) or usual
        return classes.get(str(kind), Other).model_validate(raw)

    return PlainValidator(read)
