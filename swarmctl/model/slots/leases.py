"""A lease, as it is stored and as it is named. A claim is one, as are a semaphore's place and the hold on a task."""

from __future__ import annotations

import math
from typing import Annotated, Literal, NamedTuple

from swarmctl.model import limits
from swarmctl.model.encoding.packing import unpack
from swarmctl.model.encoding.values import Key, check_text, shown
from swarmctl.model.errors import InvalidInput
from swarmctl.model.slots.slot import Slot

CLOCK_MARGIN = 0.99
"""The share of a lease that its holder counts on, which allows a decider's clock to run 1% faster."""

ResourceKind = Literal["claim", "semaphore", "task"]
PLACE_PREFIX = "\0semaphore:"
"""Semaphores have names of their own, so their places are kept apart from the keys that agents use."""


def check_size(size: object) -> int:
    if type(size) is not int or not 0 < size <= limits.SEMAPHORE_SIZE:
        raise InvalidInput(
            f"A semaphore's size is a whole number from 1 to {limits.SEMAPHORE_SIZE:,}, not {shown(size)}."
        )
    return size


def _check_part(part: str | None) -> str | None:
    return part and check_text(part, "task's id")


class Resource(NamedTuple):
    """What a lease is on."""

    kind: ResourceKind
    name: Key
    """The claimed key, the semaphore or the queue."""
    part: Annotated[str | None, _check_part] = None
    """Which of the things under that name: a task's id, or a place's number. A key is one thing, whose part is "".

    None leaves it to the proposer, in asking for a lease and in giving up one that was never answered.
    """

    @property
    def place(self) -> int | None:
        return int(self.part) if self.kind == "semaphore" and self.part else None

    def __str__(self) -> str:
        if self.kind == "semaphore":
            return f"a place of the semaphore {self.name!r}"
        return f"the {self.kind} {self.part!r} of {self.name!r}" if self.part else repr(self.name)


def claimed(key: str, place: int | None = None) -> Resource:
    """A key, or that place of the semaphore of that name."""
    return Resource("claim", key, "") if place is None else Resource("semaphore", key, str(place))


def lease_key(resource: Resource) -> str:
    """The key whose lease slot holds a claim or a place."""
    return f"{PLACE_PREFIX}{resource.name}\0{resource.part or ''}" if resource.kind == "semaphore" else resource.name


def resource_at(key: str) -> Resource:
    name, _, place = key.removeprefix(PLACE_PREFIX).rpartition("\0")
    is_place = key.startswith(PLACE_PREFIX) and place.isascii() and place.isdigit()
    return Resource("semaphore", name, place) if is_place else claimed(key)


class Ending(NamedTuple):
    """How a lease ends. Only a task is ever done or failed."""

    how: Literal["done", "failed", "released", "expired"]
    error: str = ""
    delay: float | None = None
    """Before the task is offered again, in place of its backoff. If infinite, the task is dead."""
    result: bytes = b""
    """Encoded, or empty for None."""
    traceback: str | None = None


RELEASED, EXPIRED = Ending("released"), Ending("expired")


class Grant(NamedTuple):
    """One lease, as its latest renewal or its end left it. The order of the fields is that of the stores."""

    token: int
    id: bytes
    """Drawn by the client, so that a request which is sent again finds its own lease."""
    holder: str
    ttl: float
    released: bool
    """It is over, in whichever way."""
    era: int = 0
    """Names the deciders' clock, which the next two are on."""
    granted_at: float = 0.0
    renewed_at: float = 0.0
    revoked: bool = False
    """The operator has taken it away, so it can't be renewed."""
    replicas: tuple[str, ...] = ()
    """Those whose writes the next holder must get. The holder's own comes last."""
    ending: str = ""
    """The `how` of its `Ending`, so that a repeat of that is told from a second, different one."""

    def on_clock(self, era: int) -> Grant:
        """One from another clock, such as a backup's, counts in full from when this one started."""
        return self if self.era == era else self._replace(era=era, granted_at=0.0, renewed_at=0.0)

    @property
    def ends_at(self) -> float:
        return -math.inf if self.released else self.renewed_at + self.ttl

    def remaining(self, now: float) -> float:
        return max(0.0, self.ends_at - now)


def grants_in(slot: Slot) -> list[Grant]:
    """Of a key's lease slot."""
    return [Grant(*unpack(value)) for value in slot.values]
