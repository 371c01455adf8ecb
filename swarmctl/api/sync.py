"""Forced anti-entropy.

One replica, the pivot, pulls from every other, and then every other pulls from it. After the first pass the pivot
holds each write accepted before the sync began, and after the second everyone does, however busy the swarm is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.protocol.wire.requests import Reconcile

WAVE = 64

T = TypeVar("T")


class Pulling(NamedTuple):
    replica: str
    request: Reconcile


class PullTotals(NamedTuple):
    """Under the names that the pulls were given."""

    slots: dict[str, int]
    failures: dict[str, str]


SyncPlan = Generator[dict[str, Pulling], PullTotals, T]
"""It yields pulls that are to be made all at once."""


@dataclass
class Side:
    """Replicas that can all talk to one pivot."""

    pivot: str
    peers: list[str] = field(default_factory=list)
    repaired: Counter[str] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def replicas(self) -> list[str]:
        return [self.pivot, *self.peers]


def sync(config: SwarmConfig, cut: frozenset[str], replicas: Sequence[str], dry_run: bool) -> SyncPlan[list[Side]]:
    """`cut` holds the servers that a drill has cut off."""
    sides = []
    while replicas:
        side = yield from gather(config, cut, replicas[0], replicas[1:], dry_run)
        replicas = [name for name in replicas if name in side.failures]
        if side.peers:
            pulled = yield {peer: Pulling(peer, Reconcile(side.pivot, dry_run)) for peer in side.peers}
            side.repaired.update(pulled.slots)
            side.failures.update(pulled.failures)
            side.peers = list(pulled.slots)
        sides.append(side)
    return sides


def gather(config: SwarmConfig, cut: frozenset[str], pivot: str, peers: Sequence[str], dry_run: bool) -> SyncPlan[Side]:
    """Have the pivot pull from each peer."""
    side = Side(pivot)
    server_of = {name: member.server for name, member in config.by_name.items()}
    for peer in peers:
        if (server_of[peer] in cut) != (server_of[pivot] in cut):
            side.failures[peer] = "A drill has cut them off. `swarmctl drill heal` ends it."
    # One peer of each server goes first, or all of them would send the same backlog. The rest go together, or each
    # silent one would cost its own timeout.
    reachable = [peer for peer in peers if peer not in side.failures]
    first = list({server_of[peer]: peer for peer in reachable}.values())
    rest = [peer for peer in reachable if peer not in first]
    for wave in (first, *(rest[start : start + WAVE] for start in range(0, len(rest), WAVE))):
        pulled = yield {peer: Pulling(pivot, Reconcile(peer, dry_run)) for peer in wave}
        side.failures |= {peer: f"From {pivot}: {failure}" for peer, failure in pulled.failures.items()}
        for slots in pulled.slots.values():
            # In a dry run, each peer offers the same missing slots again.
            side.repaired[pivot] = max(side.repaired[pivot], slots) if dry_run else side.repaired[pivot] + slots
    side.peers = [peer for peer in peers if peer not in side.failures]
    return side
