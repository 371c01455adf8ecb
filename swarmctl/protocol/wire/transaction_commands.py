"""What a replica asks of the proposer, for transactions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.keys.transaction import TransactionSpec
from swarmctl.model.keys.write import Outcome
from swarmctl.model.slots.clock import CheckedCounter
from swarmctl.model.slots.slot import Record, Slot
from swarmctl.protocol.wire.consensus import Command
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.frames import Failure


class Submission(NamedTuple):
    """One attempt at a transaction."""

    agent: str
    ticket: tuple[bytes, int]
    name: bytes
    sequence: CheckedCounter
    """With `name`, what a repeat of it is known by."""
    transaction: TransactionSpec
    turn: bytes | None
    """The same in all attempts of a client that will try again at once if it is refused."""
    wait: float
    """How long it may wait in line."""


class Decision(NamedTuple):
    verdict: Literal["made", "failed", "refused", "refused-with-turn", "sharded"]
    """It is refused if a check does not hold, and "sharded" if it is to be made as a plain write."""
    outcome: Outcome | None = None
    failure: Failure | None = None
    changed: str = ""
    """The key whose check did not hold."""
    registers: dict[str, Slot | None] | None = None
    """After a refusal, all the checked keys as the draft has them, so that the next attempt needs no read."""
    preview: int | None = None
    """Set if any of those is not decided yet. See `TransactionSpec.preview`."""
    is_line_long: bool = False


class Decisions(NamedTuple):
    decisions: Sequence[Decision]
    records: Sequence[Record] | None
    """Their keys as they are now, for the agent's replica. With None, it pulls unless it has what was made."""


@frozen
class Transact(Command[Decisions]):
    """Each takes effect or fails by itself. They only share the journey."""

    submissions: Sequence[Submission]

    @property
    def is_harmless_unseen(self) -> bool:
        return not any(each.transaction.has_effect for each in self.submissions)

    @property
    def waits_for(self) -> Durability:
        """After a restart, the replica must know that it sent one with an `op_id`."""
        has_op_id = any(each.transaction.op_id is not None for each in self.submissions)
        return Durability.EVERYTHING if has_op_id else Durability.OWN_WRITES

    @property
    def patience(self) -> float:
        return max(each.wait for each in self.submissions)

    @property
    def value_bytes(self) -> int:
        return sum(each.transaction.size for each in self.submissions)
