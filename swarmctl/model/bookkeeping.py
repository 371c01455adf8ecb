"""What we keep in a key's own slots: tallies, floors and markers, and how the siblings of each combine."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from swarmctl.model.clock import CheckedCounter, Clock, join
from swarmctl.model.packing import unpack
from swarmctl.model.slot import Slot


class Tally(NamedTuple):
    """A counter shard as of one of its writes."""

    counter: CheckedCounter
    total: int | float


NO_TALLY = Tally(0, 0)


def shard_tally(shard: Slot) -> Tally:
    """Only its own actor writes a shard, so it has one version."""
    if not shard.versions:
        return NO_TALLY
    version = shard.versions[-1]
    return Tally(version.counter, unpack(version.value or b"\0"))


def deleted_tally(zero: Slot) -> Tally:
    return max([Tally(*unpack(value)) for value in zero.values], default=NO_TALLY) if zero.versions else NO_TALLY


class Floor(NamedTuple):
    """For one actor's entries in a log, by their counters."""

    hidden: int
    """Deleted up to here. Hidden entries stay on disk until a rollup has counted them."""
    pruned: int
    needs: Clock
    """A replica drops entries only once its progress covers this, and so the summaries that count them."""

    def joined(self, other: Floor) -> Floor:
        return Floor(max(self.hidden, other.hidden), max(self.pruned, other.pruned), join(self.needs, other.needs))


NO_FLOOR = Floor(0, 0, {})


def floor_in(slot: Slot) -> Floor:
    floor = NO_FLOOR
    for value in slot.values:
        floor = floor.joined(Floor(*unpack(value)))
    return floor


class Marker(NamedTuple):
    kind: str
    active: bool
    """False after an undo. Writes that the undo did not see are still folded into the register."""


def marker_in(slot: Slot) -> Marker | None:
    values = slot.values
    return _marker(values[-1]) if values else None


@lru_cache(maxsize=16)
def _marker(packed: bytes) -> Marker:
    return Marker(*unpack(packed))
