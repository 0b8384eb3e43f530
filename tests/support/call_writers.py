"""Writes calls as each family's published template does, and reads them as the router does."""

import json
from importlib.metadata import distributions

from transformers.utils.chat_template_utils import render_jinja_template

from paceline.proto.inference_pb2 import FINISH_REASON_TOOL_CALLS
from paceline.proto.wire_pb2 import THINKING_AHEAD, THINKING_OPEN, Outcome
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.formats.call_syntax import json_or
from paceline.router.frontend.formats.chat_format import Call, Reasoning, Text, merged
from paceline.router.frontend.parsing import parse_json
from tests.router.requests import StagedReply
from tests.support.chats import HELLO

TRL = next(iter(distributions(name="trl")), None)
OWN_VOCABULARY = ["mimo-v2", "minimax-m2", "glm-4.5", "glm-4.7", "hy3", "gemma-4"]
OWN_VOCABULARY += ["deepseek-r1-0528", "deepseek-v3.1", "kimi-k2-thinking", "gpt-oss"]
EVERY = ["qwen3", "qwen3_coder", "qwen3_6", "llama3_1", "granite", *OWN_VOCABULARY]
XML = ["qwen3_coder", "qwen3_6", "mimo-v2", "minimax-m2"]
PAIRS = ["glm-4.5", "glm-4.7", "hy3"]
JSON = [name for name in EVERY if name not in (*XML, *PAIRS, "gemma-4")]
ONE_CALL_ONLY = ("llama3_1", "gpt-oss")
CUT = "\ue000"  # where a token must end, so that a marker is spelled out

_TYPES = {"body": "string", "title": "string", "count": "integer", "ratio": "number"}
_TYPES |= {"quiet": "boolean", "tags": "array", "more": "object", "note": ["string", "null"]}
_SAVE = {"properties": {key: {"type": kind} for key, kind in _TYPES.items()}}
TOOLS = [{"name": "save", "parameters": _SAVE}, {"name": "now"}]


class Family:
    def __init__(self, name, chats):
        self.name, self.chats, self.tokenizer = name, chats, chats.tokenizer
        self.request = self.request_with()
        self.opener = self.tokenizer.spelling(chats.model.tool_call.open)
        self.think, self.end_think = map(
            self.tokenizer.spelling, (chats.model.thinking.open, chats.model.thinking.close)
        )
        self.think *= self.request.parameters.thinking == THINKING_AHEAD
        self.can_think = bool(self.think) or self.request.parameters.thinking == THINKING_OPEN

    def request_with(self, **options):
        options = {"tools": TOOLS, "template_kwargs": {"enable_thinking": True}, **options}
        return self.chats.request(seed=1, **options)

    def write(self, *calls):
        """From the first call's start to the last one's end."""
        if self.name == "granite":  # its template shows no calls
            return self.opener + json.dumps([{"name": n, "arguments": a} for n, a in calls])
        as_text = self.name.startswith("deepseek")
        listed = [
            {
                "id": f"functions.{name}:{index}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(values) if as_text else values},
            }
            for index, (name, values) in enumerate(calls)
        ]
        turn = {"role": "assistant", "content": "", "tool_calls": listed}
        source = self.chats.validator.chats.template.source
        whole = render_jinja_template([[*HELLO, turn]], chat_template=source)[0][0]
        if self.name == "llama3_1":
            return whole[whole.index('{"name"') :].removesuffix("<|eot_id|>")
        if self.name == "gpt-oss":
            return whole[whole.index(" to=functions.") :].removesuffix("<|call|>")
        closer = self.tokenizer.spelling(self.chats.model.tool_call.close)
        return whole[whole.index(self.opener) : whole.rindex(closer)] + closer

    def answer(self, written, **options):
        """Reads what follows any thinking."""
        is_open = self.request.parameters.thinking == THINKING_OPEN
        return self.read(self.end_think * is_open + written, **options)

    def read(self, written, ends=True, **options):
        """Token by token, as a stream does."""
        tokens = [t for part in written.split(CUT) for t in self.encode(part)]
        tokens += self.chats.model.eos_ids[:1] * ends
        request = self.request_with(**options) if options else self.request
        return Reading(StagedReply(request, self.tokenizer), tokens)

    def encode(self, text):
        return self.tokenizer.encode(text, add_bos=False)


class Reading:
    """A call that is left unfinished has None for its arguments."""

    def __init__(self, reply, tokens):
        events = []
        for token in tokens:
            if not reply.ended:
                reply.commit(Outcome(tokens=[token]))
                events += reply.take().events
        assert not reply.error
        self.events = list(merged(events))
        self.text, self.reasoning = (
            "".join(each.text for each in self.events if isinstance(each, kind))
            for kind in (Text, Reasoning)
        )
        self.sent = [each for each in self.events if isinstance(each, Call)]
        self.calls = [(each.name, json_or(each.text, None)) for each in self.sent]
        self.runs = reply.finish_reason == FINISH_REASON_TOOL_CALLS
        self._check()

    def _check(self):
        """What the APIs rely on, whatever the model wrote."""
        assert [each.index for each in self.sent] == list(range(len(self.sent)))
        for each in self.sent:
            assert each.name
            assert each.text.startswith("{")
            assert_starts_json(each.text)
        assert not self.runs or all(values is not None for _, values in self.calls)


def assert_starts_json(text):
    try:
        parse_json("", text)
    except InvalidRequest as error:
        if "EOF while parsing" not in str(error):
            raise
