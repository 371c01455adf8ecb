"""When an agent that crashed starts again."""

import random

FIRST_DELAY, LONGEST_DELAY = 0.25, 60.0
STEADY_SECONDS = 30.0
"""A run this long wipes the slate."""
CRASH_LOOP = 3
"""Crashes in a row, with no steady run between them."""


def delay_after(streak: int) -> float:
    # The jitter keeps fifty agents that lost their model server from all coming back at once.
    return min(FIRST_DELAY * 2.0 ** min(streak - 1, 16), LONGEST_DELAY) * random.uniform(0.75, 1)
