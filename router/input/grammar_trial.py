"""A process that tries grammars: [field, text] in, [source, error] out, as JSON lines.

A grammar can overflow llguidance's stack or keep it busy for minutes, and only a process can be
lost to that. It ends when its input does.
"""

import json
import sys
import threading

import numpy as np
from llguidance import grammar_from

from paceline.proto.control_pb2 import Model
from paceline.proto.model.grammars import GrammarCompiler, GrammarError, matcher_error

_STACK_BYTES = 1 << 20  # far less than rank 0 has, so what passes here is safe there


def _try(compiler: GrammarCompiler, source: str) -> None:
    matcher = compiler.compile(source)
    legal = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
    first = next((token for token in legal if token not in compiler.tokenizer.eos_tokens), None)
    # Some of Lark's options rule out the rollback that drafts need.
    if first is not None and not (matcher.consume_token(first) and matcher.rollback(1)):
        raise matcher_error(matcher)


def _serve(compiler: GrammarCompiler) -> None:
    for line in sys.stdin:
        field, source = json.loads(line)
        try:
            source = grammar_from("grammar", source) if field == "grammar" else source
            _try(compiler, source)
            print(json.dumps([source, ""]), flush=True)
        except (GrammarError, ValueError) as error:
            print(json.dumps(["", str(error)[:400]]), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    model = Model.FromString(bytes.fromhex(sys.argv[1]))
    threading.Thread(target=_serve, args=(GrammarCompiler(model),)).start()
