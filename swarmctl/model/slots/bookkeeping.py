"""What we keep in a key's own slots: tallies, floors and markers, and how the siblings of each combine."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.values import is_countable
from swarmctl.model.slots.clock import CheckedCounter, Clock, join
from swarmctl.model.slots.slot import Slot


class ShardTotal(NamedTuple):
    """A counter shard as of one of its writes."""

    counter: CheckedCounter
    total: int | float


NO_TALLY = ShardTotal(0, 0)


def shard_tally(shard: Slot) -> ShardTotal:
    """Only its own actor writes a shard, so it has one version."""
    if not shard.versions:
        return NO_TALLY
    return ShardTotal(shard.versions[-1].counter, _total_and_start(shard)[0])


def shard_gain(shard: Slot, deleted: ShardTotal) -> int | float:
    """What it has counted since the write of it that a delete saw."""
    total, start = _total_and_start(shard)
    return total - deleted.total if deleted.counter > start else total


def stepped(shard: Slot, deleted: ShardTotal, step: int | float) -> bytes | None:
    """Its next value, or None if it can't count that far.

    Once all of it is deleted, its total starts again from 0: beside a large float, the step would be rounded away.
    """
    total, start = _total_and_start(shard)
    if shard.versions and deleted.counter >= shard.versions[-1].counter:
        total, start = 0, deleted.counter
    if not is_countable(total := total + step):
        return None
    return pack((total, start) if start else total)


def _total_and_start(shard: Slot) -> tuple[int | float, int]:
    """The total is that of its writes with a counter past the start."""
    value = unpack(shard.versions[-1].value or b"\0") if shard.versions else 0
    return value if type(value) is tuple else (value, 0)


def deleted_tally(zero: Slot) -> ShardTotal:
    return max([ShardTotal(*unpack(value)) for value in zero.values], default=NO_TALLY) if zero.versions else NO_TALLY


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
