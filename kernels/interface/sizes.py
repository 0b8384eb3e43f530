"""Constants that every backend shares. Nothing here imports torch."""

BLOCK_ROWS = 16
MAX_TOP_K = 32
FIXED_POINT_SCALE = 2.0**32
TERM_LIMIT = 2.0**26
MASS_SCALE = 2.0**30
MAX_CONV_KERNEL = 8
