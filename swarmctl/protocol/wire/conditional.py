"""What a replica asks of the proposer, for a conditional write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.keys.write import Outcome, Ticket, Write
from swarmctl.model.slots.clock import CheckedCounter
from swarmctl.model.slots.slot import Record, Slot
from swarmctl.protocol.wire.consensus import Command
from swarmctl.protocol.wire.durability import Durability


class Preview(NamedTuple):
    """A register as it will be if its proposer's term goes on."""

    id: int
    """Names that term."""
    slot: Slot


class Ruling(NamedTuple):
    verdict: Literal["made", "refused", "refused-with-turn", "sharded"]
    outcome: Outcome | None
    records: Sequence[Record] | None
    """The key as it is now; None if it has many slots, and is to be pulled."""
    preview: Preview | None = None


@frozen
class WriteIf(Command[Ruling]):
    agent: str
    ticket: Ticket
    name: bytes
    sequence: CheckedCounter
    """With `name`, what a repeat is known by."""
    write: Write
    turn: bytes | None
    """Names an `update` through all its attempts."""
    wait: float

    is_harmless_unseen = False

    @property
    def waits_for(self) -> Durability:
        """After a restart, the replica must know that it sent one with an `op_id`."""
        return Durability.OWN_WRITES if self.write.op_id is None else Durability.EVERYTHING

    @property
    def patience(self) -> float:
        return self.wait
