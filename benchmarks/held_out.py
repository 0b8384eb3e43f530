"""Times speculation, with and without the shadow, on prompts that no constant was tuned on."""

import base64
import gettext
import heapq
import inspect
import shutil
from argparse import Namespace
from contextlib import ExitStack
from pydoc_data.topics import topics

from benchmarks.loads import REPLY_TOKENS, SYSTEM, Load, Loads
from benchmarks.rounds import compare, print_header, print_row, ratio, speed
from benchmarks.servers import Server, paceline

_ONLY = "Reply with the complete updated text only."
_SIZES = range(330, 560)  # characters of a text to edit


def edit_requests() -> list[str]:
    """Asks by turns for edits to the standard library's functions and to Python's manual."""
    functions = [
        f"Rename the function {name} to run. {_ONLY}\n\n```python\n{source}```"
        for module in (heapq, shutil, base64, gettext)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if len(source := inspect.getsource(function)) in _SIZES
    ]
    paragraphs = [
        f'Replace the word "object" by "value". {_ONLY}\n\n{" ".join(text.split())}'
        for text in topics["types"].split("\n\n")
        if len(text) in _SIZES and " object " in text
    ]
    return [each for pair in zip(functions[:8], paragraphs[:8], strict=True) for each in pair]


def held_out(options: Namespace, loads: Loads) -> None:
    chat, one, many = loads.prompts("held_out_chat.jsonl"), loads.decode.figure, loads.batch.figure
    edits = [loads.render([SYSTEM, {"role": "user", "content": text}]) for text in edit_requests()]
    with ExitStack() as stack:
        servers: dict[str, Server] = {
            name: stack.enter_context(
                paceline(options.model, threads=options.threads, speculate=name)
            )
            for name in ("off", "auto", "self")
        }
        print_header("Tokens a second", "Off", "Default", "Gain", "Self", "Gain")
        for load in (
            Load("chat, 1 stream", chat[:8], 1, REPLY_TOKENS, one, ignore_eos=False),
            Load("chat, 16 streams", chat, 16, REPLY_TOKENS, many, ignore_eos=False),
            Load("edit, 1 stream", edits[:4], 1, 200, one, ignore_eos=False),
            Load("edit, 16 streams", edits, 16, 200, many, ignore_eos=False),
        ):
            off, *others = compare(servers, load, options.rounds).values()
            gains = (cell for each in others for cell in (speed(each), ratio(each, off)))
            print_row(load.name, speed(off), *gains)
