"""A one-field model's schema for each type that pydantic supports."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
import zoneinfo
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    friend: "Pet | None" = None


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


class Bird(BaseModel):
    kind: Literal["bird"] = "bird"


class Tree(BaseModel):
    colour: Colour = Field(Colour.RED, description="A note")
    parent: "Tree" = Field(None, description="A reference to itself, with a note", deprecated=True)


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Dog.model_rebuild()

_OWN = """
    AnyUrl AnyHttpUrl HttpUrl AnyWebsocketUrl FileUrl FtpUrl PostgresDsn RedisDsn MongoDsn
    IPvAnyAddress IPvAnyInterface IPvAnyNetwork UUID1 UUID3 UUID4 UUID5 FilePath DirectoryPath
    NewPath SecretStr SecretBytes Base64Str Base64Bytes Base64UrlStr ByteSize Json JsonValue
    PositiveInt NegativeInt NonNegativeInt NonPositiveInt PositiveFloat NegativeFloat FiniteFloat
    StrictBool PastDate FutureDate AwareDatetime NaiveDatetime ImportString
"""
_PLAIN = [
    *(str, int, float, bool, bytes, complex, list, dict, tuple, Colour, Cat, Tree),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, zoneinfo.ZoneInfo),
    *(decimal.Decimal, fractions.Fraction, uuid.UUID, pathlib.Path, re.Pattern),
    *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
    *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
]
TYPES = {
    **{name: getattr(pydantic, name) for name in _OWN.split()},
    **{each.__name__: each for each in _PLAIN},
    "None": None,
    "Any": Any,
    "optional": int | None,
    "union": int | str | list[float],
    "literal": Literal["a", 1, True, None],
    "bounded int": Annotated[int, Field(gt=-7, le=1000, multiple_of=3)],
    "bounded float": Annotated[float, Field(gt=0.5, lt=99.25)],
    "bounded decimal": Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    "bounded str": Annotated[str, Field(min_length=2, max_length=4, pattern=r"^\w+$")],
    "bounded list": Annotated[list[int], Field(min_length=1, max_length=2)],
    "bounded dict": Annotated[dict[str, int], Field(min_length=1, max_length=2)],
    "pair": tuple[int, str],
    "deque": collections.deque[int],
    "counter": collections.Counter[str],
    "set": set[int],
    "set of enum": frozenset[Colour],
    "set of literal": set[Literal["a", "b", "c"]],
    "dict of int": dict[int, Cat],
    "dict of enum": dict[Colour, int],
    "dict of literal": dict[Literal["a", "b"], int],
    "dict of uuid": dict[uuid.UUID, int],
    "dict of date": dict[datetime.date, int],
    "dict of pattern": dict[Annotated[str, Field(pattern="^x")], int],
    "dict of length": dict[Annotated[str, Field(max_length=2)], int],
    "json of list": pydantic.Json[list[int]],
    "tagged union": Pet,
    "tagged union with defaults": Annotated[Fish | Bird, Field(discriminator="kind")],
    "list of tagged unions": list[Pet | None],
}


def schema_with(field: Any) -> dict[str, Any]:
    return pydantic.create_model("Model", v=(field, ...)).model_json_schema()
