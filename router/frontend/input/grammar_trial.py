"""A process that tries grammars: [field, text] in, [source, error] out, as JSON lines.

A grammar can overflow llguidance's stack or keep it busy for minutes, and only a process can be
lost to that. It ends when its input does.
"""

import json
import re
import resource
import sys
import threading
from contextlib import suppress

import numpy as np
import psutil
from llguidance import grammar_from

from paceline.common.grammars import GrammarCompiler, GrammarError, matcher_error
from paceline.proto.control_pb2 import Model

_STACK_BYTES = 1 << 20  # far less than a rank has, so what passes here is safe there
MEMORY_BYTES = 1 << 30  # beyond what the vocabulary takes
MAX_GBNF_RULES = 1000  # converting them takes quadratic time


def _try(compiler: GrammarCompiler, source: str) -> None:
    matcher = compiler.compile(source)
    legal = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
    first = next((token for token in legal if token not in compiler.tokenizer.eos_tokens), None)
    # Lark's options that take back or count tokens are not supported. They rule out rollback.
    if first is not None and not (matcher.consume_token(first) and matcher.rollback(1)):
        raise matcher_error(matcher)


def _as_lark(text: str) -> str:
    if (rules := len(re.findall(r"^[ \t]*[\w-]+[ \t]*::=", text, re.MULTILINE))) > MAX_GBNF_RULES:
        raise GrammarError(f"it has {rules} GBNF rules; the limit is {MAX_GBNF_RULES}")
    return grammar_from("grammar", text)


def _serve(compiler: GrammarCompiler) -> None:
    with suppress(GrammarError):  # each grammar then meets it again
        _ = compiler.tokenizer
    most = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin:
        field, source = json.loads(line)
        try:
            source = _as_lark(source) if field == "grammar" else source
            _try(compiler, source)
            print(json.dumps([source, ""]), flush=True)
        except (GrammarError, ValueError) as error:
            print(json.dumps(["", str(error)[:400]]), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    model = Model.FromString(bytes.fromhex(sys.argv[1]))
    threading.Thread(target=_serve, args=(GrammarCompiler(model),)).start()
