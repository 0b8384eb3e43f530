"""Any published template, over a vocabulary of bytes in which no marker is special."""

import json
import re
from functools import cache

import tokenizers

from paceline.cluster.requests import make_request
from paceline.proto.control_pb2 import Model
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.input.chat_prompt import ChatPrompts
from tests.support.published_chats import published_template

_TAG = re.compile(
    r"<[|\uff5c][^<>\s'{}+~]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|\]~!?b[\[\]]|\[e~\["
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|minimax:tool_call)>"
)


def byte_vocabulary():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({e: at for at, e in enumerate(letters)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    return made


class Prompts:
    """Chats to tokens, with no model."""

    def __init__(self, folder, source, vocabulary=None, **usual):
        self.tags = sorted(set(_TAG.findall(source)))
        if vocabulary is None:
            vocabulary = byte_vocabulary()
            vocabulary.add_tokens(self.tags)
        vocabulary.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"bos_token": "", "eos_token": "\\n"}')
        (folder / "chat_template.jinja").write_text(source)
        model = Model(folder=str(folder), vocab_size=9999, template_kwargs=json.dumps(usual))
        self.tokenizer = Tokenizer(folder)
        self.chats = ChatPrompts(model, self.tokenizer)

    def rendered(self, messages, tools=None, **arguments):
        tools = tools if self.chats.format.takes_tools else None
        options = {"tools": tools, "template_kwargs": {"template_date": "2026-01-01", **arguments}}
        return self.chats.render(make_request(messages, options).chat).text

    def tokens(self, *chat, **arguments):
        return self.chats.encoder.encode(self.rendered(*chat, **arguments))

    def text(self, *chat, **arguments):
        return self.tokenizer.decode(self.tokens(*chat, **arguments), keep_special=True)

    def markers(self, *chat, **arguments):
        """Over the vocabulary of bytes."""
        return [self.tokenizer.spelling(e) for e in self.tokens(*chat, **arguments) if e >= 256]


def prompts_by_name(tmp_path_factory):
    return cache(lambda name: Prompts(tmp_path_factory.mktemp("chat"), published_template(name)))


def message(role, content="", **fields):
    return {"role": role, "content": content, **fields}
