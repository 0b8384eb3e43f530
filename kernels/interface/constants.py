"""Constants that every backend shares. Nothing here imports torch.

The version of all that turns weights and a request into bits. It is in every fingerprint.
"""

BLOCK_ROWS = 16
MAX_TOP_K = MAX_GROUPS = 32
FIXED_POINT_SCALE = 2.0**32
TERM_LIMIT = 2.0**26
MASS_SCALE = 2.0**30
MAX_CONV_KERNEL = 8

# A GPU's attention deals keys to lanes, and has room to run so many rows' lanes side by side.
LANES, MOST_SPLIT_ROWS = 32, 512
_MOST_SPLIT_VALUES = 1 << 22  # in one lane of them all: 512 MiB for the 32


def most_split_rows(heads: int, value_size: int) -> int:
    return min(MOST_SPLIT_ROWS, _MOST_SPLIT_VALUES // max(heads * value_size, 1))


# Raise it with any change to a logit or a pick, on any device; tests/worker/test_pins.py says how.
ARITHMETIC_VERSION = 1
KV_TYPE = "fp16"
