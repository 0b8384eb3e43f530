"""The version of all that turns weights and a request into bits. It is in every fingerprint."""

# Raise it with any change to a logit or a pick, on any device; tests/worker/test_pins.py says how.
ARITHMETIC_VERSION = 1
KV_TYPE = "fp16"
