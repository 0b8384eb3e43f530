import triton
import triton.language as tl

SEARCH = tl.constexpr(256)


@triton.jit
def span_of(starts: tl.tensor, spans: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Which of the ranges between `starts[spans + 1]` holds `index`; `spans` if none does."""
    passed = 0
    for first in range(1, spans + 1, SEARCH):
        later = first + tl.arange(0, SEARCH)
        begins = tl.load(starts + later, later <= spans, 0)
        passed += tl.sum(((later <= spans) & (begins <= index)).to(tl.int32))
    return passed
