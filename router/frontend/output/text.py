"""Turns tokens into text as they come, and finds stop strings in it."""

from collections.abc import Sequence

from paceline.router.frontend.formats.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"
_CONTEXT_TOKENS = 8
_MAX_WINDOW = 64  # A longer run without one whole character is simply invalid.


class Detokenizer:
    """Decodes a short window that starts on a character boundary and has some text before the
    new token, since decoders treat the start of a text specially.

    The tokenizers library's DecodeStream cannot flush, and holds back whole characters that
    share a token with an unfinished one, which would delay a stop.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], keep_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skipped = frozenset() if keep_special else tokenizer.special_ids
        self._window: list[int] = []
        self._given = 0  # So many characters of the window's text have been returned.
        tail = [token for token in prompt[-_MAX_WINDOW:] if token not in tokenizer.special_ids]
        for length in range(1, _CONTEXT_TOKENS + 1):
            if self._restart(tail[-length:]):
                break
        self._boundary = len(self._window)

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        if self._boundary == len(self._window) and (text := self._tokenizer.text_anywhere(token)):
            return text
        self._window.append(token)
        text = self._tokenizer.decode(self._window, True)
        whole = text.rstrip(_UNFINISHED)
        if len(self._window) >= _MAX_WINDOW:
            new, self._window, self._given, self._boundary = text[self._given :], [], 0, 0
            return new
        new, self._given = whole[self._given :], max(self._given, len(whole))
        if whole == text and self._restart(self._window[self._boundary :]):
            self._boundary = len(self._window)
        return new

    def flush(self) -> str:
        """Returns what is left at the end: a replacement mark for each unfinished character."""
        if self._boundary == len(self._window):
            return ""
        return self._tokenizer.decode(self._window, True)[self._given :]

    def end_part(self) -> str:
        """Flushes, though more may follow. None of that finishes a character from before."""
        if rest := self.flush():
            self._window, self._given, self._boundary = [], 0, 0
        return rest

    def _restart(self, context: list[int]) -> bool:
        text = self._tokenizer.decode(context, True)
        if not text or text.startswith(_UNFINISHED) or text.endswith(_UNFINISHED):
            return False
        self._window, self._given = context, len(text)
        return True


class StopFinder:
    """Passes text through, holding back whatever may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._initials = frozenset(stop[0] for stop in stops)
        self._held = ""
        self.found = ""

    def push(self, text: str, may_stop: bool) -> str:
        if not self._stops or (not self._held and self._initials.isdisjoint(text)):
            return text
        old, text = len(self._held), self._held + text
        if may_stop and (hit := self._first_hit(text, old)):
            (start, self.found), self._held = hit, ""
            return text[: start + len(self.found) if self._keep_stop else start]
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_hit(self, text: str, old: int) -> tuple[int, str] | None:
        """Only a stop that ends after the `old` characters counts."""
        hits = [
            (start, stop)
            for stop in self._stops
            if stop in text and (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        return min(hits) if hits else None

    def _safe_length(self, text: str) -> int:
        """Returns where the longest end of the text begins that some stop starts with."""
        for start, character in enumerate(text):
            if character in self._initials:
                end = text[start:]
                for stop in self._stops:
                    if stop.startswith(end):
                        return start
        return len(text)
