"""Every message between replicas. Any of them may be lost, late or repeated.

A replica ignores a kind that it does not know. A question goes inside an `Ask`, and its class names its answer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple, TypeVar

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import Tagged
from swarmctl.model.keys.write import Outcome, Ticket, Write
from swarmctl.model.slots.clock import CheckedClock, CheckedCounter, CheckedTime
from swarmctl.model.slots.slot import Record, Slot
from swarmctl.protocol.wire.frames import Failure
from swarmctl.protocol.wire.requests import Answerable, OperatorRequest

R = TypeVar("R", covariant=True)


class Message(Tagged):
    """One way, with no answer."""


class Question(Tagged, Answerable[R]):
    pass


@frozen
class Ask(Message):
    number: int
    question: Question[object]


@frozen
class Answer(Message):
    number: int
    failure: Failure | None
    body: object
    """Only the asker knows its type."""


# Membership


class Rumour(NamedTuple):
    """Of two about one replica, the greater wins."""

    incarnation: CheckedCounter
    gravity: Literal[0, 1, 2]
    """Alive, suspect or left."""


@frozen
class View(Message):
    rumours: dict[str, Rumour]
    wants_reply: bool


@frozen
class Ping(Question[None]):
    view_digest: int


@frozen
class PingFor(Question[bool]):
    """Does `target` answer you?"""

    target: str


# Swarm time


class ClockReading(NamedTuple):
    wall: CheckedTime
    swarm_time: CheckedTime | None
    """If the sender is sure of it."""


@frozen
class ReadClock(Question[ClockReading]):
    pass


# Pushing


class Range(NamedTuple):
    actor: str
    after: CheckedCounter
    last: CheckedCounter


@frozen
class Span(Message):
    """Every slot that some actors wrote within these ranges of their counters."""

    ranges: Sequence[Range]
    records: Sequence[Record]
    stamp: float | None
    """A sender that wants an acknowledgement gives its own time, and gets it back in `Held`."""


@frozen
class Held(Message):
    """The sender has on disk every write of `actor` up to `counter`."""

    actor: str
    counter: CheckedCounter
    stamp: float


# Consensus: the register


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
    records: Sequence[Record]
    ledger: bytes
    """A packed Ledger, which only a proposer reads."""


class Applied(NamedTuple):
    """A write that was decided, and whose replica may not know that."""

    sequence: int
    actor: str
    counter: int
    clock: float


class RegisterState(NamedTuple):
    era: int
    """Names the clock. It changes only if every decider has lost it."""
    token: int
    """The last that was granted."""
    made: dict[bytes, Applied]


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


@frozen
class Decided(Message):
    last: CheckedClock


class RecoveryReply(NamedTuple):
    memory: AcceptorState
    state: Literal["lost", "rebooted", "whole"]
    serial_seen: CheckedCounter
    """The asker's greatest."""


@frozen
class RecoveryRequest(Question[RecoveryReply]):
    """From a decider that may not vote yet."""

    epoch: int


# Consensus: having something decided


class QuorumCheckReply(NamedTuple):
    voter: Voter | None
    dots: CheckedClock
    """Progress that covers all that it holds of the key."""


@frozen
class QuorumCheck(Question[QuorumCheckReply]):
    key: str | None


@frozen
class TakeOver(Question[None]):
    beyond: Ballot


class Command(Tagged, Answerable[R]):
    """What a proposer can be asked to do. Its class names its result."""

    is_harmless_unseen: ClassVar[bool] = True
    """Its sender may report a failure although it was carried out, as with a lease, which then just runs out."""

    @property
    def patience(self) -> float:
        """How long it may wait in line at the proposer."""
        return 0.0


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
    stored: dict[bytes, int]
    """Made writes, by name and sequence, whose answers the sender now has on disk."""
    answer_within: float | None = None
    """In a resend: after so long, say that the command is pending, so that its sender can tell that from silence."""


@frozen
class Stored(Message):
    """`Propose.stored`, from a replica with nothing to propose."""

    stored: dict[bytes, int]


class LeaseClock(NamedTuple):
    era: int
    now: float


@frozen
class Settle(Command[LeaseClock]):
    """Have the register accepted again."""

    raises_tokens: bool = False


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
    def patience(self) -> float:
        return self.wait


# Gossip and pulling


@frozen
class Progress(Message):
    """How far the sender has got. A receiver that finds a difference pulls."""

    total: int
    digest: bytes
    root: int | None
    """A digest of its content, if that is at rest."""
    view_digest: int
    collected: int
    """The sum of its collected point."""


@frozen
class Behind(Message):
    """A quorum read found that the receiver lacks writes."""


class SyncState(NamedTuple):
    """What a store can vouch for."""

    counts_for: int
    """The largest R toward which it counts."""
    is_synced: bool
    is_filled: bool
    is_mending: bool
    total: int
    """The sum of its progress."""
    was_lost: bool = False
    """It is known to have lost writes, and has yet to pull from every peer. A reboot alone does not make it so."""
    voter: Voter | None = None


class Page(NamedTuple):
    records: list[Record]
    rest: CheckedClock | None
    """Where the next page starts, if there is one."""
    vector: CheckedClock
    """In a first page, the sender's progress where it exceeds the receiver's."""
    life: int
    prune_rounds: int
    sync_state: SyncState
    lags: CheckedClock
    """In a first page, the sender's progress where it is less than the receiver's."""
    collected: CheckedClock
    """The sender's collected point; but in a first page, nothing if the receiver covers it."""
    packed: Sequence[object] = ()
    """More records, as `PackedRecord`s, if they were asked for. They are checked as they are unpacked."""


@frozen
class Pull(Question[Page]):
    after: CheckedClock
    is_first: bool
    """Later pages come packed."""
    registers: dict[str, CheckedClock] | None = None
    """By sharded key, its register as an earlier page brought it. It would else come with each page of the key."""


@frozen
class Dump(OperatorRequest[Page]):
    """The operator's request to pull, as a peer would."""

    weight = 4.0
    after: CheckedClock
    is_first: bool


# Collecting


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


class Current(NamedTuple):
    slots: list[Slot | None]
    """Of as many of the first places as fit."""
    life: int


@frozen
class ShowSlots(Question[Current]):
    """From a store that is behind the collected point."""

    places: Sequence[tuple[str, bytes]]


# Anti-entropy


@frozen
class CompareDigests(Question[dict[str, list[tuple[int, int]]]]):
    """For each actor whose root differs, the number and the digest of each of its ranges."""

    roots: dict[str, int]
    progress: CheckedClock | None
    """If given, only for the actors of which both should hold the same."""


class Differing(NamedTuple):
    records: list[Record]
    checksums: list[int]
    more: bool
    progress: CheckedClock


@frozen
class CompareRange(Question[Differing]):
    actor: str
    number: CheckedCounter
    known: Sequence[int]
    """The checksums of the slots that the asker has."""
