"""Lark for the calls that an offer allows, from just after the first opening marker."""

import json
from typing import Any

from paceline.proto.control_pb2 import Markers
from paceline.router.formats.offer import CallFormat, Offer, is_text, parameters_of
from paceline.router.input.sampling import JSON_STYLE

_END_OF_PARAMETER = "\n</parameter>\n"


def call_grammar(offer: Offer, markers: Markers, answer: dict[str, Any] | None = None) -> str:
    """With the schema of an `answer`, the reply is either that, or the marker and calls."""
    rules, close = [], f"<[{markers.close}]>"
    for index, (name, schema) in enumerate(offer.callable.items()):
        if offer.format is CallFormat.XML:
            rules += _xml_call(f"call{index}", name, schema)
        else:
            head = _literal(f'{{"name": "{name}", "arguments": ')
            rules += [f'call{index}: {head} of{index} "}}"', f"of{index}: {_json(schema)}"]
    rules.append("call: " + " | ".join(f"call{index}" for index in range(len(offer.callable))))
    if offer.format is CallFormat.LIST:
        first, more, last = '"[" call', '", " call', '"]"'
    else:
        first = f'"\\n" call "\\n" {close}'
        more, last = f'"\\n" <[{markers.open}]> {first}', ""
    rules.append(f"calls: {first} {'' if offer.single else f'({more})*'} {last}")
    if answer is None:
        return "\n".join(["start: calls", *rules])
    answer = {"x-guidance": JSON_STYLE, **answer}
    return "\n".join(
        [
            f"start: answer | <[{markers.open}]> calls",
            f"answer: {_json(answer)}",
            *rules,
        ]
    )


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema)}"


def _xml_call(rule: str, name: str, schema: dict[str, Any]) -> list[str]:
    definitions: dict[str, Any] = {
        key: schema[key] for key in ("$defs", "definitions", "x-guidance") if key in schema
    }
    required = schema.get("required")
    rules, parts, end = [], [], _literal(_END_OF_PARAMETER)
    for index, (key, parameter) in enumerate(parameters_of(schema).items()):
        value = f"{rule}_{index}"
        if not is_text(parameter):
            rules += [f"{value}: {value}_json {end}"]
            rules += [f"{value}_json: {_json({**definitions, **parameter})}"]
        elif isinstance(options := parameter.get("enum"), list):
            rules.append(f"{value}: ({' | '.join(_literal(str(each)) for each in options)}) {end}")
        else:
            least, most = (parameter.get(bound) for bound in ("minLength", "maxLength"))
            lengths = f"{least if type(least) is int else 0},{most if type(most) is int else ''}"
            rules.append(f"{value}[suffix={end}]: /(?s:.){{{lengths}}}/")
        optional = "" if isinstance(required, list) and key in required else "?"
        head = _literal(f"<parameter={key}>\n")
        parts.append(f"({head} {value}){optional}")
    return [f'{rule}: "<function={name}>\\n" {" ".join(parts)} "</function>"', *rules]
