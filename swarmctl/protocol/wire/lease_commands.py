"""What a replica asks of the proposer, for leases of every kind."""

from __future__ import annotations

from typing import NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.slots.clock import CheckedClock
from swarmctl.model.slots.leases import Ending, Resource
from swarmctl.model.slots.slot import Record
from swarmctl.model.swarm.status import Claimed, Waiting
from swarmctl.protocol.wire.consensus import Command
from swarmctl.protocol.wire.durability import Durability

BACKLOG_LOADS_WITHIN = 300.0
"""A new proposer reads a queue in steps, and what needs all of the queue waits for that."""


class Acquired(NamedTuple):
    token: int
    lasts: float
    """From when the proposer got the command."""
    replicas: tuple[str, ...]
    """Those of earlier holders, whose writes the new one must get, and then its own."""
    inputs: CheckedClock
    """Other writes that it must get, which the proposer has."""
    record: Record
    """The slot that holds the lease."""
    had_to_wait: bool = False


@frozen
class AcquireLease(Command[Acquired | None]):
    waits_for = Durability.OWN_WRITES
    agent: str
    resource: Resource
    id: bytes
    ttl: float
    wait: float
    size: int | None = None
    """Of a semaphore."""

    @property
    def patience(self) -> float:
        return self.wait + BACKLOG_LOADS_WITHIN * (self.resource.kind == "task")


@frozen
class RenewLease(Command[Record | None]):
    waits_for = Durability.OWN_WRITES
    agent: str
    resource: Resource
    id: bytes
    ttl: float


@frozen
class EndLease(Command[Record | None]):
    waits_for = Durability.OWN_WRITES
    agent: str
    resource: Resource
    id: bytes
    ending: Ending


@frozen
class RevokeLease(Command[Claimed | None]):
    resource: Resource


@frozen
class ListLines(Command[list[Waiting]]):
    prefix: str
