"""The rules of a lease. Each runs at the proposer, inside a job: it reads the draft, and counts once that is decided.

Invariants, and why they hold:

1. A resource has at most one holder who believes that it holds it. A lease is granted only once the last has ended,
   by its holder's word or on the deciders' clock, which never runs ahead. The holder counts from before it asked, and
   counts 1% less, so it stops believing first. A revoked lease is only refused renewal, and ends in the same ways.
2. Tokens grow. They come from one counter, which is part of the deciders' register.
3. A lease ends once. An ended lease is never written again, and an id that has ended or was refused gets no new one.
   Memory of one term is enough for those ids, because a command is void under any ballot but the one that it names.
4. A lease names every replica that may hold writes which the next holder must get. The earlier holders' replicas are
   dropped only when this holder renews or ends its lease by name, for by then its own replica has fetched their writes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, Literal

from swarmctl.model.errors import LeaseLost
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.leases import EXPIRED, Ending, Grant, Resource, ResourceKind
from swarmctl.model.slots.slot import Record
from swarmctl.protocol.consensus.proposer import Term
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire.lease_commands import AcquireLease, EndLease, RenewLease


class Leasable(ABC):
    """A kind of resource, at the proposer. Under one name it has one part, or many, and each has a lease of its own."""

    is_urgent: ClassVar[bool]
    """Whether its grants go ahead of other jobs, as renewals and endings always do."""

    @abstractmethod
    async def find_leases(self, term: Term) -> None:
        """In steps, have the proposer `watch` each lease in the store that has not ended."""

    async def prepare(self, term: Term, name: str) -> None:
        """Wait until `candidates` and `part_held_by` can answer. A lease whose part is known never waits for this."""
        return

    @abstractmethod
    def candidates(self, asked: AcquireLease) -> Iterable[str]:
        """The parts that may be free, the best first."""

    @abstractmethod
    def part_held_by(self, name: str, lease_id: bytes) -> str | None:
        """Where a lease with this id is, if it was granted in an earlier batch and has not ended."""

    @abstractmethod
    def read(self, resource: Resource) -> Grant | None:
        """Its latest lease."""

    @abstractmethod
    def write(self, resource: Resource, grant: Grant) -> None: ...

    @abstractmethod
    def record(self, resource: Resource) -> Record:
        """The slot that its lease is in."""

    def begin(self, resource: Resource, grant: Grant) -> None:
        self.write(resource, grant)

    def end(self, resource: Resource, grant: Grant, ending: Ending) -> None:
        self.write(resource, grant)

    def inputs(self, resource: Resource) -> Clock:
        """Writes that a holder must see, besides those of earlier holders."""
        return {}


class LeaseTable:
    """It lasts as long as its term."""

    def __init__(
        self, term: Term, kinds: Mapping[ResourceKind, Leasable], on_change: Callable[[Resource, Grant | None], None]
    ) -> None:
        self._term = term
        self._kinds = kinds
        self._on_change = on_change
        self._parts: Recent[bytes, str] = Recent()
        """By lease id, what was granted lately. The kinds know only of decided batches."""
        self._closed: Recent[tuple[str, bytes], str] = Recent()
        """By agent and lease id, how it ended, or "refused". A late copy of its request would else get a lease that
        no client is waiting for, and which blocks the resource until it runs out."""

    def tick(self) -> None:
        self._parts.tick()
        self._closed.tick()

    def held(self, agent: str, resource: Resource, lease_id: bytes, *, even_if_revoked: bool = False) -> Grant:
        """The lease, if this agent holds it now. What the same job goes on to write is written under it."""
        grant = self._own(agent, resource, lease_id)
        if grant is None or not grant.remaining(self._term.clock):
            raise lost(resource)
        if grant.revoked and not even_if_revoked:
            why = "a cancellation, its timeout or the operator" if resource.kind == "task" else "the operator"
            raise LeaseLost(f"The lease on {resource} was taken away by {why}. Stop the work that it guarded.")
        return grant

    def grant(
        self, asked: AcquireLease, replica: str, is_next: bool
    ) -> tuple[Resource, Grant, Clock] | Literal["busy", "refused"]:
        """Gives what it is on, the lease and its inputs. A repeat renews its own lease, or raises if that has ended.

        Only one that `is_next`, with nobody in line before it, gets a new lease.
        """
        term, kind, closed = self._term, self._kinds[asked.resource.kind], self._closed.get((asked.agent, asked.id))
        if closed == "refused":
            return "refused"
        if closed:
            raise lost(asked.resource)
        resource = self._locate(asked.resource, asked.id)
        if resource and (last := self._read(resource)) and last.id == asked.id:
            if last.holder != asked.agent or last.revoked:
                return "refused"
            if last.released:
                raise lost(resource)
            return resource, self._write(resource, last._replace(renewed_at=term.clock)), kind.inputs(resource)
        for part in kind.candidates(asked) if is_next else ():
            last = self._read(resource := asked.resource._replace(part=part))
            if last and last.remaining(term.clock):
                self._on_change(resource, last)  # so that it is expired on time, even if an earlier term granted it
                continue
            term.token = max(term.token, last.token if last else 0) + 1
            replicas = (*[name for name in (last.replicas if last else ()) if name != replica], replica)
            times = (term.era, term.clock, term.clock)
            grant = Grant(term.token, asked.id, asked.agent, asked.ttl, False, *times, False, replicas)
            inputs = kind.inputs(resource)
            kind.begin(resource, grant)
            self._parts.put(asked.id, part)
            self._on_change(resource, grant)
            return resource, grant, inputs
        return "busy"

    def refuse(self, agent: str, lease_id: bytes) -> None:
        """Its client is told that it got no lease, or has given up on it."""
        if not self._closed.get((agent, lease_id)):
            self._closed.put((agent, lease_id), "refused")

    def renew(self, renew: RenewLease, replica: str) -> None:
        last = self.held(renew.agent, renew.resource, renew.id)
        ttl = max(renew.ttl, last.ttl)  # never shorter, for the holder may still go by an earlier renewal
        self._write(renew.resource, last._replace(ttl=ttl, renewed_at=self._term.clock, replicas=_used(last, replica)))

    def end(self, end: EndLease, replica: str) -> None:
        """A repeat does nothing. Raises LeaseLost if the lease has ended in another way."""
        how, last = end.ending.how, self._read(end.resource)
        if self._closed.get((end.agent, end.id)) == how or (last and (last.id, last.ending) == (end.id, how)):
            return
        last = self.held(end.agent, end.resource, end.id, even_if_revoked=how == "released")
        self._end(end.resource, last._replace(replicas=_used(last, replica)), end.ending)

    def give_up(self, end: EndLease) -> None:
        """For a lease that its client never got. It may have been granted, or its request may be yet to come."""
        self.refuse(end.agent, end.id)
        resource = self._locate(end.resource, end.id)
        if resource and (last := self._own(end.agent, resource, end.id)) and not last.released:
            self._end(resource, last, end.ending)

    def revoke(self, resource: Resource) -> Grant | None:
        """None if nobody holds it."""
        if (last := self._read(resource)) and last.remaining(self._term.clock):
            return self._write(resource, last._replace(revoked=True))
        return None

    def expire(self, resource: Resource) -> None:
        """End its lease if that has run out, so that a task is offered again and a claim can be forgotten."""
        if (last := self._read(resource)) and not last.released and not last.remaining(self._term.clock):
            self._end(resource, last, EXPIRED)
        else:
            self._on_change(resource, last)

    def _locate(self, resource: Resource, lease_id: bytes) -> Resource | None:
        if (part := self._parts.get(lease_id)) is None:
            part = self._kinds[resource.kind].part_held_by(resource.name, lease_id)
        return None if part is None else resource._replace(part=part)

    def _read(self, resource: Resource) -> Grant | None:
        grant = self._kinds[resource.kind].read(resource)
        return grant and grant.on_clock(self._term.era)

    def _own(self, agent: str, resource: Resource, lease_id: bytes) -> Grant | None:
        grant = self._read(resource)
        return grant if grant and (grant.id, grant.holder) == (lease_id, agent) else None

    def _write(self, resource: Resource, grant: Grant) -> Grant:
        self._kinds[resource.kind].write(resource, grant)
        self._on_change(resource, grant)
        return grant

    def _end(self, resource: Resource, grant: Grant, ending: Ending) -> None:
        grant = grant._replace(released=True, ending=ending.how)
        self._kinds[resource.kind].end(resource, grant, ending)
        self._closed.put((grant.holder, grant.id), ending.how)
        self._on_change(resource, grant)


def lost(resource: Resource) -> LeaseLost:
    return LeaseLost(f"The lease on {resource} is over, and another agent may hold it. Stop the work that it guarded.")


def _used(grant: Grant, replica: str) -> tuple[str, ...]:
    """The replica that it was granted through, and the one that its holder uses now: an agent may have moved."""
    return tuple(dict.fromkeys((*grant.replicas[-1:], replica)))
