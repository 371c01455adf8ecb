"""What every part of a node shares."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from swarmctl.model.errors import StorageFailed
from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.protocol.runtime.network import Network
from swarmctl.protocol.runtime.outbox import Outbox
from swarmctl.protocol.runtime.scheduler import Scheduler
from swarmctl.protocol.runtime.storage import SlotStore, Storage

_MOST_LEAD = 0.5
"""A stamp that is further ahead comes from a wrong clock, and is not followed."""


@dataclass
class SwarmTime:
    """In seconds since the epoch. `swarm_time.Timekeeper` keeps it."""

    now: float = 0.0
    is_agreed: bool = False
    """A majority of the servers' clocks bear it out. Delete by time only while they do."""
    is_sure: bool = False
    """They did, and it has run unbroken since, here or on the peer that told us. If not, it may be far behind."""
    latest: float = 0.0
    """`now`, or while that is not sure, our own clock if it is later: what to count a lifetime from."""
    _newest_held: float = 0.0

    def note_stamp(self, stamp: float) -> None:
        """Of a peer's write. Clocks compare only roughly, and what we write once we hold it must rank as later."""
        if self.now <= stamp <= self.now + _MOST_LEAD:
            self._newest_held = max(stamp, self.next_stamp())

    def next_stamp(self) -> float:
        is_behind = self.now <= self._newest_held <= self.now + _MOST_LEAD
        return math.nextafter(self._newest_held, math.inf) if is_behind else self.now


@dataclass
class EditEnvironment:
    """What making a write takes, be it in the store or in a proposer's draft."""

    name: str
    config: SwarmConfig
    store: SlotStore
    outbox: Outbox
    random: Random
    observe: Callable[[Attempt], None]
    """Feeds the contention log."""
    counters: defaultdict[str, float] = field(default_factory=lambda: defaultdict(int), kw_only=True)
    time: SwarmTime = field(default_factory=SwarmTime, kw_only=True)


@dataclass
class Environment(EditEnvironment):
    store: Storage
    server: str
    scheduler: Scheduler
    network: Network
    report: Callable[[str], None]
    """Takes a line for the replica's log."""
    is_held: bool = False
    """Write nothing of our own, and cast no vote."""

    @property
    def peers(self) -> list[str]:
        return [member.name for member in self.config.members if member.name != self.name]

    def check_storage(self) -> None:
        if self.store.error:
            raise StorageFailed(f"{self.name} can't store writes: {self.store.error}")

    def server_of(self, replica: str) -> str:
        return self.config.by_name[replica].server
