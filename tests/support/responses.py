from collections import defaultdict
from collections.abc import Iterable
from copy import copy

from paceline.proto.inference_pb2 import Choice, GenerateResponse, ToolCall


def join_responses(pieces: Iterable[GenerateResponse]) -> GenerateResponse:
    """A stream's messages as one, with the choices in order of index."""
    whole = GenerateResponse()
    parts: defaultdict[int, list[Choice]] = defaultdict(list)
    for piece in pieces:
        whole.MergeFrom(piece)
        for choice in piece.choices:
            parts[choice.index].append(choice)
    del whole.choices[:]
    whole.choices.extend(_join_choice(parts[index]) for index in sorted(parts))
    return whole


def _join_choice(parts: list[Choice]) -> Choice:
    joined = Choice()
    calls: list[ToolCall] = []
    for part in parts:
        joined.MergeFrom(part)
        for piece in part.tool_calls:
            if calls and calls[-1].index == piece.index:
                calls[-1].arguments += piece.arguments
            else:
                calls.append(copy(piece))
    joined.text = "".join(part.text for part in parts)
    joined.reasoning = "".join(part.reasoning for part in parts)
    del joined.tool_calls[:]
    joined.tool_calls.extend(calls)
    return joined
