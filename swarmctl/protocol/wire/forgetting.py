"""The messages that move the collected point on, and that purge a store which is behind it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.slots.clock import CheckedClock
from swarmctl.model.slots.slot import Slot
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.messages import Message, Question


class ProgressReport(NamedTuple):
    progress: CheckedClock
    """As far as it is on disk."""
    actors: list[str]
    """Those that the replica may go on writing as."""


@frozen
class ShowProgress(Question[ProgressReport]):
    """From the replica that moves the collected point on."""


@frozen
class Collect(Message):
    """Every replica has covered this."""

    point: CheckedClock


class CurrentSlots(NamedTuple):
    slots: list[Slot | None]
    """Of as many of the first places as fit."""
    life: int


@frozen
class ShowSlots(Question[CurrentSlots]):
    """From a store that is behind the collected point."""

    waits_for = Durability.OWN_WRITES
    places: Sequence[tuple[str, bytes]]
