"""The messages by which replicas learn who is alive, and what time it is."""

from __future__ import annotations

from typing import Literal, NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.slots.clock import CheckedCounter, CheckedTime
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.messages import Message, Question


class Rumour(NamedTuple):
    """Of two about one replica, the greater wins."""

    incarnation: CheckedCounter
    gravity: Literal[0, 1, 2]
    """Alive, suspect or left."""


@frozen
class View(Message):
    waits_for = Durability.OWN_WRITES
    rumours: dict[str, Rumour]
    wants_reply: bool


@frozen
class Ping(Question[None]):
    waits_for = Durability.OWN_WRITES
    view_digest: int


@frozen
class PingFor(Question[bool]):
    """Does `target` answer you?"""

    waits_for = Durability.OWN_WRITES
    target: str


class ClockReading(NamedTuple):
    wall: CheckedTime
    swarm_time: CheckedTime | None
    """If the sender is sure of it."""


@frozen
class ReadClock(Question[ClockReading]):
    waits_for = Durability.OWN_WRITES
