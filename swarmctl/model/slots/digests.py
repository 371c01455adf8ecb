"""The digests by which two stores find the rows that they differ in. Each is the XOR of some rows' checksums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from swarmctl.model.slots.clock import Clock

RANGE_BITS = 9
"""A digest covers 512 counters of one actor."""


def range_of(clock: Clock) -> tuple[str, int]:
    """A row goes into the digest of the first actor in its clock, for the range that this actor's counter is in."""
    first = ""
    for actor in clock:  # min() takes twice as long
        if not first or actor < first:
            first = actor
    return first, clock[first] >> RANGE_BITS


def digests_of(clocks: Iterable[Clock], checksums: Iterable[int]) -> dict[tuple[str, int], int]:
    """Of rows with these clocks and checksums. An empty clock stands for no row."""
    digests = defaultdict[tuple[str, int], int](int)
    for clock, summed in zip(clocks, checksums, strict=True):
        if clock:
            digests[range_of(clock)] ^= summed
    return digests


def counters_in(number: int) -> tuple[int, int]:
    """The first and the last of that range."""
    return number << RANGE_BITS, ((number + 1) << RANGE_BITS) - 1
