"""A sequence's place in its grammar, and rank 0's cache of compiled grammars.

Invariant: a matcher's errors are sticky, so one that has failed is never used again. A failure
counts only if a new matcher, given the same tokens, repeats it; so a draft cannot cause one.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import NoReturn, TypeVar

import numpy as np
import zmq
from llguidance import LLMatcher

from paceline.kernels.interface.transfers import Array
from paceline.proto.control_pb2 import Model
from paceline.proto.model.grammars import (
    CACHED_GRAMMARS,
    GrammarCompiler,
    GrammarError,
    matcher_error,
)

T = TypeVar("T")


class Grammars:
    """Rank 0's bounded cache of compiled grammars."""

    def __init__(self, model: Model) -> None:
        self._compiler = GrammarCompiler(model)
        self.compiled = lru_cache(CACHED_GRAMMARS)(self._compiler.compile)

    def prepare_in_background(self, address: str) -> None:
        """Compiles what the router sends ahead of a request, so that no step waits for it."""
        with suppress(GrammarError):  # the router then refuses every grammar, with this cause
            _ = self._compiler.tokenizer
        threading.Thread(target=self._prepare, args=(address,), daemon=True).start()

    def _prepare(self, address: str) -> NoReturn:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REP)
        socket.bind(address)
        while True:
            with suppress(GrammarError):  # its request will meet it again
                self.compiled(socket.recv().decode())
            socket.send(b"")


class Grammar:
    """It knows nothing of the end-of-sequence token, beyond whether the text may end here."""

    def __init__(self, compiled: LLMatcher) -> None:
        self._compiled = compiled
        self._matcher = compiled.deep_copy()
        self._tokens: list[int] = []
        self._mask: Array | None = None
        self.seconds = 0.0  # of processor time, since its owner last set this to 0

    def advance(self, token: int) -> None:
        self._ask(lambda matcher: matcher.consume_token(token))
        self._tokens.append(token)
        self._mask = None

    def roll_back(self, length: int) -> None:
        if length < len(self._tokens):
            self._matcher.rollback(len(self._tokens) - length)
            del self._tokens[length:]
            self._mask = None

    def is_complete(self) -> bool:
        return self._ask(LLMatcher.is_stopped)

    def may_end(self) -> bool:
        return self._ask(LLMatcher.is_accepting)

    def forced_tokens(self) -> list[int]:
        return self._ask(LLMatcher.compute_ff_tokens)

    def allows(self, token: int) -> bool:
        # Forced text admits only the tokenizer's own split, though others would spell it too.
        if forced := self.forced_tokens():
            return token == forced[0]
        return self._ask(lambda matcher: matcher.validate_tokens([token])) == 1

    def mask(self) -> Array:
        if self._mask is None:
            self._mask = np.frombuffer(self._ask(LLMatcher.compute_bitmask), np.uint32)
        return self._mask

    def _ask(self, question: Callable[[LLMatcher], T]) -> T:
        started = time.thread_time()
        answer = question(self._matcher)
        self.seconds += time.thread_time() - started
        if self._matcher.is_error():
            self._matcher = self._compiled.deep_copy()
            self._matcher.consume_tokens(self._tokens)
            answer = question(self._matcher)
            if self._matcher.is_error():
                raise matcher_error(self._matcher)
        return answer
