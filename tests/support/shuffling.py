"""A planner that swaps and copies experts at random, so that they never stop moving."""

import zlib

import numpy as np

from paceline.worker.balancing.arrangement import FREE


def at_random(current, rows, nodes):
    """The loads only seed it, so ranks that counted differently would part ways at once."""
    random = np.random.default_rng(zlib.crc32(current.held.tobytes() + rows.tobytes()))
    places = current.held.shape[1]
    for one, other in random.integers(current.held.size, size=(12, 2)).tolist():
        leaving, coming = current.held.flat[[one, other]]
        if leaving == FREE or leaving in current.held[other // places]:
            continue
        if coming == FREE or current.copies[coming] > 1:
            yield (current := current.replacing({other: leaving}))
        elif coming not in current.held[one // places]:
            yield (current := current.replacing({one: coming, other: leaving}))
