"""A sequence, the cluster's only durable state, and the lease under which it runs."""

from collections import Counter
from dataclasses import dataclass, field

from paceline.proto.protocol.tokens import unpack
from paceline.router.cache.blocks import block_key, root_key
from paceline.router.core.request import Request
from paceline.router.output.reply import Reply
from paceline.router.speech.reply import SpeechReply


@dataclass(eq=False)
class Lease:
    """A slot and its blocks. Finishing, cancelling or preempting ends it, and with it its epoch."""

    slot: int
    epoch: int
    home: int
    blocks: list[int]
    prefill_end: int  # how many tokens the sequence had at admission
    rows: int  # settled in the cache
    published: int  # leading blocks that were offered to the prefix cache
    blocks_sent: int = 0
    fewest_ahead: int = 0  # rows that the plans in flight add if no draft is accepted
    row_limit: int = 0  # of the latest plan
    widest: int = 1  # the most rows that one verify can add
    restore: int | None = None  # the snapshot that its first chunk starts from
    cuts: tuple[int, ...] = ()  # where a chunk should end, for a snapshot there

    @property
    def furthest(self) -> int:
        """The most rows that the cache can hold once the plans in flight have run."""
        return min(self.row_limit, self.rows + self.fewest_ahead * self.widest)

    def next_chunk(self, budget: int) -> int:
        start = self.rows + self.fewest_ahead
        return min(self.prefill_left, budget, *(cut - start for cut in self.cuts if cut > start))

    @property
    def prefill_left(self) -> int:
        return max(self.prefill_end - self.rows - self.fewest_ahead, 0)


@dataclass
class Times:
    """Seconds on the monotonic clock, for the metrics alone. 0 until it happens."""

    arrived: float = 0
    admitted: float = 0
    first_token: float = 0
    last_token: float = 0


@dataclass(eq=False)
class Sequence:
    request: Request
    reply: Reply | SpeechReply
    arrival: int = 0  # earlier arrivals have priority
    lease: Lease | None = None
    cached_tokens: int | None = None  # at the first admission
    drafted: int = 0
    accepted: Counter[int] = field(default_factory=Counter)  # steps, by drafts accepted
    crashes: int = 0  # of the ranks, while it was running
    times: Times = field(default_factory=Times)
    tokens: list[int] = field(init=False)
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)

    @property
    def max_rows(self) -> int:
        """The last token is never fed back, so it needs no row."""
        return len(self.request.prompt) + self.request.options.max_tokens - 1

    @property
    def scored_rows(self) -> int:
        """Leading rows of the prompt that need no logprobs."""
        if self.request.options.HasField("prompt_logprobs"):
            return len(self.reply.prompt_logprobs)
        return len(self.request.prompt) - 1

    @property
    def reusable_rows(self) -> int:
        """Rows that the prefix cache may supply: all but those whose logits are needed."""
        return self.scored_rows + len(self.tokens) - len(self.request.prompt)

    def block_keys(self, blocks: int, block_rows: int) -> list[bytes]:
        keys = self._keys
        while len(keys) < blocks:
            tokens = self.tokens[len(keys) * block_rows : (len(keys) + 1) * block_rows]
            parent = keys[-1] if keys else root_key(self.request.options.cache_salt)
            keys.append(block_key(parent, unpack(tokens, self.request.codebooks)))
        return keys[:blocks]
