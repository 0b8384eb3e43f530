"""Limits the lengths of prompts, replies and texts. What cannot fit is refused untokenised."""

from paceline.proto.control_pb2 import Limits
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.errors import ContextOverflow, InvalidRequest, TooLarge

# Prose has about four bytes to a token, and indented code under eight.
_BYTES_PER_TOKEN = 16
_LEAST_PROMPT_BYTES = 256 << 10
_LEAST_TEXT_BYTES = 1 << 20
_LEAST_CHAT_BYTES = 8 << 20  # a template may leave much of a chat out, such as old reasoning
# Agents ask for a fixed max_tokens, however long their chat. With less room than this they are
# told of the overflow, which compacting the chat then cures.
_AMPLE_REPLY_TOKENS = 4096


class Lengths:
    """Checks lengths.

    It reads `limits` each time, as the ranks may have yet to size the KV pool.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    @property
    def context(self) -> int:
        return min(self._limits.max_model_len, self._limits.kv_blocks * self._limits.block_rows)

    def check_prompt(self, text: str, *, to_truncate: bool = False) -> None:
        size, most = len(text.encode()), self._bytes(_LEAST_PROMPT_BYTES)
        if to_truncate:
            self.check_text(size)
        elif size > most:
            raise self._overflow(f"The prompt has {size} bytes, where {most} are read at most")

    def check_chat(self, size: int) -> None:
        """Checks a chat's bytes before it is rendered."""
        if size > (most := self._bytes(_LEAST_CHAT_BYTES)):
            raise self._overflow(f"The chat has {size} bytes, where {most} are read at most")

    def check_text(self, size: int) -> None:
        """Checks the bytes of a text to tokenise or detokenise, whatever the context holds."""
        if size > (most := self._bytes(_LEAST_TEXT_BYTES)):
            raise TooLarge(f"the text has {size} bytes; the limit is {most}", "prompt")

    def truncate(self, raw: GenerateRequest, prompt: list[int]) -> list[int]:
        if not raw.HasField("truncate_prompt_tokens"):
            return prompt
        if (kept := raw.truncate_prompt_tokens) == -1:
            kept = max(self.context - (raw.max_tokens or 1), 1)
        if kept < 1:
            name = "truncate_prompt_tokens"
            raise InvalidRequest(f"{name} is {kept}; it must be -1, or 1 or more", name)
        return prompt[-kept:]

    def fit_reply(self, raw: GenerateRequest, prompt_tokens: int) -> int:
        """Returns the most tokens that the reply may have."""
        if (room := self.context - prompt_tokens) < 1:
            message = self._overflow_message(
                f"However, your messages resulted in {prompt_tokens} tokens and the reply needs "
                "at least one"
            )
            raise ContextOverflow(
                message, "messages", tokens=prompt_tokens, most_tokens=self.context - 1
            )
        if not raw.HasField("max_tokens"):
            return room
        if raw.max_tokens == 0:
            raise InvalidRequest("max_tokens must be at least 1", "max_tokens")
        clamps = raw.clamp_max_tokens or (raw.HasField("chat") and room >= _AMPLE_REPLY_TOKENS)
        if raw.max_tokens > room and not clamps:
            raise self._overflow(
                f"However, you requested {prompt_tokens + raw.max_tokens} tokens ({prompt_tokens} "
                f"in the messages, {raw.max_tokens} in the completion). The prompt and max_tokens "
                f"make {prompt_tokens + raw.max_tokens}",
                "max_tokens",
            )
        return min(raw.max_tokens, room)

    def check_expected(self, raw: GenerateRequest, prompt_tokens: int, expected: int) -> None:
        """A reply must not fail its verification because it was made in a larger context."""
        if raw.truncate_prompt_tokens == -1:
            name = "truncate_prompt_tokens"
            raise InvalidRequest(f"{name} -1 depends on the server; give the prompt's tokens", name)
        has_own_limit = 0 < raw.max_tokens <= self.context - prompt_tokens
        if (total := prompt_tokens + expected) > self.context and not has_own_limit:
            raise self._overflow(f"The prompt and token_ids make {total}", "token_ids")

    def _bytes(self, least: int) -> int:
        return max(least, _BYTES_PER_TOKEN * self.context)

    def _overflow(self, cause: str, field: str = "messages") -> ContextOverflow:
        return ContextOverflow(self._overflow_message(cause), field)

    def _overflow_message(self, cause: str) -> str:
        """Clients match OpenAI's opening words, and some read the numbers in them."""
        limit = f"the context holds {self.context} (--max-model-len)"
        if self.context < self._limits.max_model_len:
            limit = f"the KV pool holds {self.context} (--kv-cache-tokens)"
        opening = f"This model's maximum context length is {self.context} tokens"
        return f"{opening}. {cause}, but {limit}"
