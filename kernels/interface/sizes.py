"""Constants that every backend shares. Nothing here imports torch."""

BLOCK_ROWS = 16
MAX_TOP_K = 32
FIXED_POINT_SCALE = 2.0**32
TERM_LIMIT = 2.0**26
MASS_SCALE = 2.0**30
MAX_CONV_KERNEL = 8

# A GPU's attention deals keys to lanes, and has room to run so many rows' lanes side by side.
LANES, MOST_SPLIT_ROWS = 32, 512
