"""What the allocator asks of each kind of cache, in the order of an allocation's life."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from paceline.proto.wire_pb2 import Work
from paceline.router.cache.allocation import Allocation

# Templates end a prompt with a few tokens, such as <think>, that the next turn's will lack.
GENERATION_PROMPT = 6


class CacheManager(ABC):
    """One kind of cache on one home."""

    @abstractmethod
    def reusable(self, keys: Sequence[bytes]) -> int:
        """The most of these leading blocks that a new sequence could skip."""

    def admits(self, most_rows: int) -> bool:
        """Whether it can take on one more sequence, which may grow to so many rows."""
        return True

    @abstractmethod
    def open(self, allocation: Allocation, shared_rows: int) -> None:
        """Supplies its first `rows`. An earlier sequence began with `shared_rows` of its tokens."""

    @abstractmethod
    def prepare(self, allocation: Allocation, work: Work) -> None:
        """Adds what the ranks must know for this work, which the allocation already counts."""

    def settle(self, work: Work, *, ran: bool) -> None:  # noqa: B027
        """A prefill's result has come, perhaps after its allocation has closed."""

    def publish(self, allocation: Allocation, rows: int) -> None:  # noqa: B027
        """Later sequences may reuse so many leading rows."""

    def advance(self, allocation: Allocation) -> None:  # noqa: B027
        """More of its rows have settled, and have been published."""

    def close(self, allocation: Allocation) -> None:  # noqa: B027
        """Takes back whatever the allocation holds."""
