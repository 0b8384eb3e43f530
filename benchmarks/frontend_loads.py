"""What `frontend_host` asks of each API, and what the model is taken to reply."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from paceline.proto.inference_pb2 import GenerateRequest

Json = dict[str, Any]

_QUESTION = "Why is the sky blue? Answer for a reader who knows a little physics."
_CHAT = [{"role": "user", "content": _QUESTION}]
_MAX_TOKENS = 1024
_SCHEMA = {"type": "object", "properties": {"note": {"type": "string"}, "rows": {"type": "array"}}}
_PARAGRAPH = (
    'Air scatters short waves far more than long ones, so the "blue" part of sunlight reaches us '
    "from every side. At dusk the light crosses more air, and the red is what is left. In Paris "
    "they say « le ciel était bleu », and in Tokyo 空は青い 🙂.\n\n"
)
_PROSE = 3 * _PARAGRAPH
_ROWS = [{"id": 37 * row, "city": "Tromsø", "clear": True} for row in range(6)]
_VALUES = {"note": _PARAGRAPH, "rows": _ROWS}


@dataclass(frozen=True)
class Load:
    """The reply is in Granite's format, and a token that ends the turn follows it."""

    name: str
    reply: str
    logprobs: int | None = None
    stop: tuple[str, ...] = ()
    has_tools: bool = False
    has_grammar: bool = False
    thinks: bool = False

    @property
    def needs_chat(self) -> bool:
        return self.has_tools or self.thinks


LOADS = (
    Load("Text", _PROSE),
    Load("Reasoning", f"<think>{2 * _PARAGRAPH}</think>\n\n{_PARAGRAPH}", thinks=True),
    # None of them comes, but the reply often starts to spell one.
    Load("Stop strings", _PROSE, stop=("\n\nUser:", " the end", "###", "Observation:")),
    Load("Grammar", json.dumps(_VALUES, ensure_ascii=False), has_grammar=True),
    Load(
        "Tool call",
        "<|tool_call|>" + json.dumps([{"name": "save", "arguments": _VALUES}], ensure_ascii=False),
        has_tools=True,
    ),
    Load("5 logprobs", _PROSE, logprobs=5),
    Load("20 logprobs", _PROSE, logprobs=20),
)
ONE_TOKEN = Load("A request of one token, µs", "")


class Request(NamedTuple):
    path: str
    body: bytes
    is_grpc: bool = False
    is_unary: bool = False


def _post(path: str, stream: bool, **fields: object) -> Request:
    given = {name: value for name, value in fields.items() if value}
    return Request(path, json.dumps({"stream": stream, **given}).encode())


def _response_format(load: Load) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": _SCHEMA}} if load.has_grammar else {}


def _chat(load: Load, stream: bool) -> Request:
    return _post(
        "/v1/chat/completions",
        stream,
        messages=_CHAT,
        stop=load.stop,
        logprobs=load.logprobs is not None,
        top_logprobs=load.logprobs,
        tools=load.has_tools and [{"function": {"name": "save", "parameters": _SCHEMA}}],
        response_format=_response_format(load),
    )


def _completion(load: Load, stream: bool) -> Request | None:
    if load.needs_chat:
        return None
    return _post(
        "/v1/completions",
        stream,
        prompt=_QUESTION,
        max_tokens=_MAX_TOKENS,
        stop=load.stop,
        logprobs=load.logprobs,
        response_format=_response_format(load),
    )


def _response(load: Load, stream: bool) -> Request | None:
    if load.stop:
        return None
    return _post(
        "/v1/responses",
        stream,
        input=_CHAT,
        top_logprobs=load.logprobs,
        include=load.logprobs and ["message.output_text.logprobs"],
        tools=load.has_tools and [{"type": "function", "name": "save", "parameters": _SCHEMA}],
        text=load.has_grammar and {"format": {"type": "json_schema", "schema": _SCHEMA}},
    )


def _message(load: Load, stream: bool) -> Request | None:
    if load.logprobs:
        return None
    return _post(
        "/v1/messages",
        stream,
        messages=_CHAT,
        max_tokens=_MAX_TOKENS,
        stop_sequences=load.stop,
        tools=load.has_tools and [{"name": "save", "input_schema": _SCHEMA}],
        output_config=load.has_grammar and {"format": {"type": "json_schema", "schema": _SCHEMA}},
    )


def _grpc_options(load: Load) -> Json:
    schema = json.dumps(_SCHEMA) if load.has_grammar else None
    return {"stop": load.stop, "logprobs": load.logprobs, "json_schema": schema}


def _paceline_grpc(load: Load, stream: bool) -> Request:
    tools = [{"name": "save", "parameters": json.dumps(_SCHEMA)}] if load.has_tools else []
    fields = {"chat": {"messages": _CHAT, "tools": tools}, **_grpc_options(load)}
    path = f"/paceline.v1.Inference/{'GenerateStream' if stream else 'Generate'}"
    body = GenerateRequest(**fields).SerializeToString()
    return Request(path, body, is_grpc=True, is_unary=not stream)


def _vllm_grpc(load: Load, stream: bool) -> Request | None:
    if load.needs_chat:
        return None
    message = vllm.GenerateRequest(
        text=_QUESTION, sampling_params=_grpc_options(load), stream=stream
    )
    path = "/vllm.grpc.engine.VllmEngine/Generate"
    return Request(path, message.SerializeToString(), is_grpc=True)


# Each returns None for a load that its API cannot ask for.
APIS = {
    "Chat": _chat,
    "Completions": _completion,
    "Responses": _response,
    "Messages": _message,
    "gRPC": _paceline_grpc,
    "vLLM's gRPC": _vllm_grpc,
}
