"""What we keep in a key's own slots: tallies, floors, markers and leases, and how the siblings of each combine."""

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


CLOCK_MARGIN = 0.99
"""The share of a lease that its holder counts on, which allows a decider's clock to run 1% faster."""


class Grant(NamedTuple):
    """One claim of a key, as its latest renewal or its release left it."""

    token: int
    id: bytes
    holder: str
    ttl: float
    released: bool
    era: int = 0
    """Names the deciders' clock, which the next two are on."""
    granted_at: float = 0.0
    renewed_at: float = 0.0
    revoked: bool = False
    """The operator has taken it away, so it can't be renewed."""
    replicas: tuple[str, ...] = ()
    """Those whose writes the next holder must get."""

    def on_clock(self, era: int) -> Grant:
        """One from another clock, such as a backup's, counts in full from when this one started."""
        return self if self.era == era else self._replace(era=era, granted_at=0.0, renewed_at=0.0)

    def remaining(self, now: float) -> float:
        return 0.0 if self.released else max(0.0, self.renewed_at + self.ttl - now)


def grants_in(slot: Slot) -> list[Grant]:
    return [Grant(*unpack(value)) for value in slot.values]
