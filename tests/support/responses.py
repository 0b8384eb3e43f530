from collections import defaultdict
from collections.abc import Iterable

from paceline.proto.inference_pb2 import Choice, GenerateResponse, ToolCall
from paceline.router.output.chat_reply import add_call_piece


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
            add_call_piece(calls, piece)
    joined.text = "".join(part.text for part in parts)
    joined.reasoning = "".join(part.reasoning for part in parts)
    del joined.tool_calls[:]
    joined.tool_calls.extend(calls)
    return joined
