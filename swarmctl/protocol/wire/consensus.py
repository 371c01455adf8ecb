"""The messages that keep the deciders' register, and those that have its proposer carry out a command."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeVar

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import Tagged
from swarmctl.model.keys.write import Results
from swarmctl.model.slots.clock import CheckedClock, CheckedCounter
from swarmctl.model.slots.rows import Bundle
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.frames import Failure
from swarmctl.protocol.wire.messages import Message, Question
from swarmctl.protocol.wire.requests import Answerable

R = TypeVar("R", covariant=True)


# The register


class Ballot(NamedTuple):
    epoch: int = 0
    round: CheckedCounter = 0
    proposer: str = ""
    nonce: int = 0
    """Tells apart two runs of a proposer that forgot its rounds."""


class SlotBatch(NamedTuple):
    """The value of the deciders' register."""

    number: CheckedCounter
    base: CheckedClock
    """The last dots of all earlier batches."""
    last: CheckedClock
    """Its own last dot, if it has any."""
    bundle: Bundle
    state: bytes
    """A packed `RegisterState`, which only a proposer reads."""


class Applied(NamedTuple):
    """A write that was decided, and whose replica may not know that."""

    sequence: int
    actor: str
    counter: int
    clock: float
    results: Results = ()
    call: bytes = b""
    """Under an `op_id`, which call made it."""


class RegisterState(NamedTuple):
    era: int
    """Names the clock. It changes only if every decider has lost it."""
    token: int
    """The last that was granted."""
    applied: dict[bytes, Applied]


class Accepted(NamedTuple):
    ballot: Ballot
    batch: SlotBatch
    deciders: tuple[str, ...]
    clock: float
    """The register's own, on which leases run."""


class Voter(NamedTuple):
    """A decider that votes, as of now."""

    epoch: int
    promised: Ballot
    is_proposer: bool
    undecided: CheckedClock
    """The last dot of a batch that it has accepted, and does not know to be decided."""


class Vote(NamedTuple):
    promised: Ballot
    """It is a yes if this is the ballot that asked."""
    serial: CheckedCounter


class AcceptorState(NamedTuple):
    """All that a decider remembers."""

    vote: Vote
    accepted: Accepted | None
    """With its clock brought up to now."""
    may_have_forgotten: bool


@frozen
class Prepare(Question[AcceptorState]):
    ballot: Ballot
    serial: CheckedCounter


@frozen
class Accept(Question[Vote]):
    accepted: Accepted
    serial: CheckedCounter
    stamp: float = 0.0
    """As in a span: it comes back in a `Held`, once the batch is in the receiver's store."""
    serial_seen: CheckedCounter = 0
    """The greatest of the receiver's that the proposer knows. It is 0 unless the proposer has voted for this batch."""


@frozen
class Decided(Message):
    waits_for = Durability.OWN_WRITES
    last: CheckedClock


class RecoveryReply(NamedTuple):
    acceptor: AcceptorState
    memory: Literal["lost", "rebooted", "whole"]
    serial_seen: CheckedCounter
    """The asker's greatest."""


@frozen
class RecoveryRequest(Question[RecoveryReply]):
    """From a decider that may not vote yet."""

    epoch: int


# Having something decided


class QuorumCheckReply(NamedTuple):
    voter: Voter | None
    dots: Sequence[CheckedClock]
    """For each of the check's commands, progress that covers all that it holds of those keys."""


@frozen
class QuorumCheck(Question[QuorumCheckReply]):
    """A promise or a dot that is not on the disk yet only makes the asker more careful."""

    waits_for = Durability.NOTHING
    keys: Sequence[tuple[str, ...]]
    """For each command that shares it."""


@frozen
class TakeOver(Question[None]):
    beyond: Ballot


class Command(Tagged, Answerable[R]):
    """What a proposer can be asked to do. Its class names its result."""

    @property
    def is_harmless_unseen(self) -> bool:
        """Its sender may report a failure although it was carried out, as with a lease, which then just runs out."""
        return True

    @property
    def patience(self) -> float:
        """How long it may wait in line at the proposer."""
        return 0.0

    @property
    def value_bytes(self) -> int:
        """The bytes of its values, if those may be so many that sending them takes time."""
        return 0


class ProposeReply(NamedTuple):
    failure: Failure | None
    """Nothing was done, under this ballot or any before it."""
    result: object
    is_pending: bool = False
    """The proposer has the command, and no result yet."""


@frozen
class Propose(Question[ProposeReply]):
    """It is void under any other ballot."""

    ballot: Ballot
    command: Command[object]
    dots: dict[str, CheckedClock]
    """By replica, writes that the proposer must have first."""
    answer_within: float | None = None
    """In a resend: after so long, say that the command is pending, so that its sender can tell that from silence."""

    @property
    def waits_for(self) -> Durability:
        return self.command.waits_for


@frozen
class Stored(Message):
    """Made writes, by name and sequence, whose answers the sender now has on disk."""

    stored: dict[bytes, int]


class LeaseClock(NamedTuple):
    era: int
    now: float


@frozen
class Settle(Command[LeaseClock]):
    """Have the register accepted again."""

    waits_for = Durability.OWN_WRITES
    raises_tokens: bool = False
