"""What agents and the operator can ask of a replica. Each request's class names its reply.

A client sends (number, request), and gets a `Reply` with that number. Reads of the store are requests too: they are
in `queries.py`. `Dump` is in `replication.py`, which no agent needs to load.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar, cast, get_args, overload

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import Decoder, Tagged, UnknownTag, decoder
from swarmctl.model.encoding.values import Key
from swarmctl.model.errors import InvalidInput, ProtocolError
from swarmctl.model.keys.tasks import other_queues
from swarmctl.model.keys.transaction import TransactionSpec
from swarmctl.model.keys.write import Outcome, Ticket, Write, check_id, check_ttl, check_wait
from swarmctl.model.recording.contention import Ranking, RankingQuestion, Tallies, TalliesQuestion
from swarmctl.model.slots.clock import CheckedClock, CheckedCounter
from swarmctl.model.slots.leases import Resource, check_size
from swarmctl.model.slots.rows import Bundle
from swarmctl.model.slots.slot import Slot
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.model.swarm.reports import ServerReport
from swarmctl.model.swarm.scopes import Scope
from swarmctl.model.swarm.status import Claimed, MemberState, PendingWrites, ReplicaStatus, Sample, Waiting
from swarmctl.protocol.wire.access import Touches, touched_by
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.frames import Failure, checked

R = TypeVar("R", covariant=True)


class Answerable(Generic[R]):
    @classmethod
    @cache
    def answer_decoder(cls: Any) -> Decoder[R]:
        return decoder(get_args(cls.__orig_bases__[0])[0])

    @property
    def waits_for(self) -> Durability:
        return Durability.EVERYTHING


class Request(Tagged, Answerable[R]):
    open_to: ClassVar[Literal["anyone", "agents", "the operator"]] = "anyone"
    weight: ClassVar[float] = 1.0
    """How many requests it counts for. A reply with values may take megabytes, and an idle watch next to nothing."""

    @property
    def unticketed_writes(self) -> int:
        """How many writes it makes that need no ticket, as a repeat of them does nothing."""
        return 0

    def touches(self) -> Touches | None:
        """Each kind that an agent may send says so itself. With None, an agent that has a scope is refused."""
        return None


class AskAgain(NamedTuple):
    """In place of a reply that has nothing for the agent yet, not even where to go on."""

    request: Request[object]


class AgentRequest(Request[R]):
    open_to = "agents"


class OperatorRequest(Request[R]):
    open_to = "the operator"


class Reply(NamedTuple):
    number: int
    failure: Failure | None
    body: object
    """Only the asker knows its type."""


def decode_request(raw: object) -> Request[object]:
    try:
        request: Request[object] = checked(Request.decoded, raw, "request")
    except (UnknownTag, ProtocolError) as error:
        raise InvalidInput(f"{error} Use this swarm's version, or upgrade the swarm with `swarmctl up`.") from None
    return request


# Writes


@frozen
class MakeWrite(AgentRequest[Outcome]):
    waits_for = Durability.OWN_WRITES
    ticket: Ticket
    write: Write

    def touches(self) -> Touches | None:
        return touched_by([self.write])


class Attempted(NamedTuple):
    outcome: Outcome | None
    """None if a check did not hold."""
    changed: str = ""
    """Then, its key."""
    slots: dict[str, list[tuple[bytes, Slot]]] | None = None
    """And the checked keys as they are now, but for large ones."""
    preview: int | None = None
    """Set if those slots are not decided yet. A transaction that goes on from them must carry it."""
    is_line_long: bool = False
    """So many wait for the keys that an attempt out of turn has no chance."""


@frozen
class TryTransaction(AgentRequest[Attempted]):
    """One attempt at a transaction."""

    waits_for = Durability.OWN_WRITES
    ticket: Ticket
    transaction: TransactionSpec
    turn: Annotated[bytes, check_id] | None
    """The same for all attempts, if a refused one is to be followed by another."""
    patience: Annotated[float, check_wait]

    def touches(self) -> Touches | None:
        checks, writes, tasks, leases, *_ = self.transaction
        if (touches := touched_by(writes)) is None:
            return None
        others = [*(put.queue for put in tasks), *(use.resource.name for use in leases)]
        awaited = other_queues(each for put in tasks for each in put.task.after)
        return Touches([*touches.reads, *(check.key for check in checks), *awaited], [*touches.writes, *others])


class BatchOutcome(NamedTuple):
    runs: list[tuple[int, Outcome]]
    """Each outcome, after the number of writes in a row that share it."""
    refusal: Failure | None
    """Of the first write that was not made."""

    @property
    def outcomes(self) -> list[Outcome]:
        return [outcome for count, outcome in self.runs for _ in range(count)]


@frozen
class DeletesOf(Sequence[Write]):
    """Writes that differ only in their keys. As such they take a tenth of the time to pack and to check."""

    keys: Sequence[Key]
    w: QuorumSize | None

    def __len__(self) -> int:
        return len(self.keys)

    @overload
    def __getitem__(self, at: int) -> Write: ...
    @overload
    def __getitem__(self, at: slice) -> DeletesOf: ...
    def __getitem__(self, at: int | slice) -> Write | DeletesOf:
        return DeletesOf(self.keys[at], self.w) if isinstance(at, slice) else Write("delete", self.keys[at], self.w)


@frozen
class MakeBatch(AgentRequest[BatchOutcome]):
    waits_for = Durability.OWN_WRITES
    ticket: Ticket
    writes: DeletesOf | Sequence[Write]

    def touches(self) -> Touches | None:
        return Touches(writes=self.writes.keys) if isinstance(self.writes, DeletesOf) else touched_by(self.writes)


Ticketed = MakeWrite | TryTransaction | MakeBatch


def writes_in(request: Request[object]) -> int:
    if type(request) is MakeBatch:
        return len(request.writes)
    if type(request) is TryTransaction:
        return max(1, len(request.transaction.writes))
    return (type(request) is MakeWrite) + request.unticketed_writes


@frozen
class Confirm(Request[Outcome]):
    """How many hold an earlier write by now?"""

    actor: str
    counter: CheckedCounter
    w: QuorumSize | None
    of_deciders: bool = False
    """In place of `w`: have it copied to a majority of the deciders."""

    def touches(self) -> Touches:
        return Touches()


# Leases


LeaseId = Annotated[bytes, check_id]
"""Drawn by the client, so that a resend finds its own lease."""


class Granted(NamedTuple):
    token: int
    waited: float
    """From the request's arrival to the start of the lease."""
    place: int | None = None


@frozen
class Claim(AgentRequest[Granted | None]):
    waits_for = Durability.OWN_WRITES
    key: Key
    lease_id: LeaseId
    ttl: Annotated[float, check_ttl]
    wait: Annotated[float, check_wait]
    size: Annotated[int, check_size] | None = None
    """With one, it is for a place of the semaphore that `key` names."""

    def touches(self) -> Touches:
        return Touches(writes=[self.key])


@frozen
class Renew(AgentRequest[None]):
    waits_for = Durability.OWN_WRITES
    resource: Resource
    lease_id: LeaseId
    ttl: Annotated[float, check_ttl]

    def touches(self) -> Touches:
        return Touches(writes=[self.resource.name])


@frozen
class Release(AgentRequest[None]):
    waits_for = Durability.OWN_WRITES
    resource: Resource
    """With no part, the request for the lease is given up, perhaps before it was answered."""
    lease_id: LeaseId

    def touches(self) -> Touches:
        return Touches(writes=[self.resource.name], is_counted=self.resource.part is not None)


@frozen
class ListClaims(OperatorRequest[list[Claimed]]):
    prefix: str


@frozen
class ListWaiting(OperatorRequest[list[Waiting]]):
    prefix: str


@frozen
class Revoke(OperatorRequest[Claimed | None]):
    """Let the lease on a key, or on a place of a semaphore, be renewed no more."""

    key: Key
    place: int | None = None


@frozen
class RaiseTokens(OperatorRequest[None]):
    """To the time in microseconds, and so past all that a backup does not know of."""


# Following


class Position(NamedTuple):
    """A place in a replica's list of changed keys."""

    series: int
    changes: int


class Changed(NamedTuple):
    keys: list[str] | None
    """None if the watcher must scan."""
    position: Position


@frozen
class AwaitChanges(Request[Changed]):
    waits_for = Durability.OWN_WRITES
    weight = 1 / 16
    prefix: str
    position: Position | None
    wait: float = math.inf
    """At most. The replica has a limit of its own."""

    def touches(self) -> Touches:
        return Touches(narrowing=self._narrowed)

    def _narrowed(self, scope: Scope, reply: object) -> Changed:
        changed = cast(Changed, reply)
        return changed._replace(keys=changed.keys and [key for key in changed.keys if scope.may_read(key)])


@frozen
class ListMembers(Request[list[MemberState]]):
    waits_for = Durability.OWN_WRITES

    def touches(self) -> Touches:
        return Touches()


# The operator's, which the node answers


@frozen
class CheckAlive(OperatorRequest[None]):
    pass


class LogMark(NamedTuple):
    """Stands for one actor's entries before this counter."""

    actor: str
    counter: int
    shown: int
    """How many of them are not deleted."""
    digest: bytes


class KeyDigest(NamedTuple):
    digest: str
    marks: list[LogMark]
    """For a long log, a few near the end of each actor's entries."""
    actor: str | None = None
    """Who the replica writes as."""


@frozen
class DigestKey(OperatorRequest[KeyDigest]):
    key: Key


@frozen
class ListPending(OperatorRequest[list[PendingWrites]]):
    pass


@frozen
class Reconcile(OperatorRequest[int]):
    """Hold all that `peer` holds. The reply is how many slots that changed."""

    peer: str
    dry_run: bool


@frozen
class RollUp(OperatorRequest[list[str]]):
    """One log, or all. The reply is their keys."""

    key: Key | None


@frozen
class Drain(OperatorRequest[None]):
    on: bool


@frozen
class Load(OperatorRequest[int]):
    """Take slots from outside the swarm. Give `progress` with the last of them, once all under it are in."""

    bundle: Bundle
    progress: CheckedClock
    life: int | None = None
    """From a `Dump`. If the replica has restarted since, it may have lost earlier rows, and so refuses these."""
    blocks: Sequence[Bundle] = ()
    """More slots, each a packed `Block`."""


# The operator's, which the process answers


@frozen
class GetStatus(OperatorRequest[ReplicaStatus]):
    pass


@frozen
class GetServerReport(OperatorRequest[ServerReport]):
    pass


@frozen
class GetMetrics(OperatorRequest[list[Sample]]):
    pass


@frozen
class Verify(OperatorRequest[int]):
    """Set damaged rows aside. The reply is how many were, since the last time."""

    deep: bool


@frozen
class ListMixedKeys(OperatorRequest[list[str]]):
    """Some of the keys that were made as several kinds at once."""


@frozen
class Reload(OperatorRequest[None]):
    pass


@frozen
class RankContention(OperatorRequest[Ranking]):
    question: RankingQuestion


@frozen
class TallyContention(OperatorRequest[Tallies]):
    question: TalliesQuestion
