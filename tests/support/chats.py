"""The tiny checkpoint in each chat format, without a cluster."""

import json

from paceline.cluster.planning.model_source import describe_model
from paceline.cluster.requests import make_request
from paceline.proto.control_pb2 import Limits
from paceline.proto.inference_pb2 import GenerateResponse
from paceline.proto.wire_pb2 import Outcome
from paceline.router.frontend.input.validation import Validator
from tests.checkpoints import CHAT_TEMPLATE, EOS, VOCAB_SIZE
from tests.router.requests import StagedReply
from tests.support.features import CALL, TOOLS
from tests.support.responses import join_responses

HELLO = [{"role": "user", "content": "Hi"}]
STRICT = [{**TOOLS[0], "strict": True}, TOOLS[1]]
CALLS = [("weather", {"city": 'a"}<b>', "days": 3}), ("now", {})]
FIRST, SECOND = (json.dumps({"name": name, "arguments": values}) for name, values in CALLS)
XML = (
    '<function=weather>\n<parameter=city>\na"}<b>\n</parameter>\n'
    "<parameter=days>\n3\n</parameter>\n</function>"
)
BARE = FIRST.replace("arguments", "parameters")
# Both calls, in the formats that mark them.
WRITTEN = {
    "list": f"<tool_call>[{FIRST}, {SECOND}]",
    "json": f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>",
    "xml": f"<tool_call>\n{XML}\n</tool_call>\n"
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
}
# Every way to write the first alone. A "|" parts what would be one token.
ONE_CALL = {
    "list": [f"<tool_call>[{FIRST}]", f"<tool_call|>[{FIRST}]", f"[{FIRST}]"],
    "json": [f"<tool_call>\n{FIRST}\n</tool_call>"],
    "xml": [f"<tool_call>\n{XML}\n</tool_call>", XML, f"{XML}\n</tool_call>"],
    "llama": [f"<$python_tag$>{BARE}", BARE, '{"type": "function", ' + BARE[1:]],
}
_TEMPLATES = {
    "list": CHAT_TEMPLATE.replace("tool_calls", "none"),
    "json": CHAT_TEMPLATE,
    "xml": CHAT_TEMPLATE + "{# <function=name> #}",
    "llama": CHAT_TEMPLATE + '{# "parameters": #}',
}
_RENAMED = {"list": ("</tool_call>", "<unused>"), "llama": ("<tool_call>", "<|python_tag|>")}


class Chats:
    def __init__(self, folder, style, template=None):
        (folder / "chat_template.jinja").write_text(template or _TEMPLATES[style])
        if style in _RENAMED:
            vocabulary = folder / "tokenizer.json"
            vocabulary.write_text(vocabulary.read_text().replace(*_RENAMED[style]))
        self.style = style
        self.load(folder, VOCAB_SIZE)

    def load(self, folder, vocab_size):
        self.model = describe_model("", folder, vocab_size)
        self.validator = Validator(
            self.model, Limits(block_rows=16, kv_blocks=999, max_model_len=9999)
        )
        self.tokenizer = self.validator.tokenizer

    def encode(self, written):
        parts = (part.replace("$", "|") for part in written.split("|"))
        return [token for part in parts for token in self.tokenizer.encode(part)]

    def request(self, messages=HELLO, **options):
        return self.validator.validate(make_request(messages, {"tools": TOOLS, **options}))

    def read(self, written, **options):
        """The reply's joined stream, which must equal the reply taken at once."""
        tokens = self.encode(written) if isinstance(written, str) else written
        tokens = [*tokens, self.model.eos_ids[0]]
        request = self.request(**options)
        whole, streamed = (StagedReply(request, self.tokenizer) for _ in range(2))
        whole.commit(Outcome(tokens=tokens))
        self.pieces = []
        for token in tokens:
            if streamed.ended:
                break
            streamed.commit(Outcome(tokens=[token]))
            self.pieces.append(GenerateResponse(choices=[streamed.take().flattened()]))
        delta, self.reasoning_tokens = whole.take(), whole.reasoning_tokens
        choice, self.events = delta.flattened(), delta.events
        assert join_responses(self.pieces).choices[0] == choice
        return choice


def wandering_chat(seed):
    """A random model talks or thinks for a while, and then chooses to call a strict tool."""
    options = {"tools": STRICT[:1], "logit_bias": {CALL: 4, EOS: -9}, "max_tokens": 110}
    thinks = {"template_kwargs": {"enable_thinking": seed % 2}}
    return HELLO, {**options, **thinks, "temperature": 1, "seed": seed}


def calls_of(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]
