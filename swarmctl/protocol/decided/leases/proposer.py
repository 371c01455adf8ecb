"""Leases at the proposer: run each command's rule as a job, and expire leases on time.

No safety rests on this module. Every decision is a rule of `table.py`, which reads the lease and the clock for itself,
so a deadline that is missed here only delays the next holder. What this module sees to:

- A renewal or an ending reads one slot, and waits for no index. So a new proposer serves them at once, however much it
  has yet to read.
- Leases that run out together are expired a few at a time, behind the renewals of those that are still held.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import islice, takewhile

from swarmctl.model import limits
from swarmctl.model.errors import Unavailable
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.leases import Grant, Resource, ResourceKind
from swarmctl.model.slots.slot import Record
from swarmctl.model.swarm.status import Claimed, Waiting
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.consensus.proposer import Deposed, Proposer, Term
from swarmctl.protocol.decided.leases.lines import LeaseWaiter, Lines
from swarmctl.protocol.decided.leases.table import Leasable, LeaseTable
from swarmctl.protocol.decided.ordering import Alarm, SortedEntries
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise, Scheduler
from swarmctl.protocol.wire.lease_commands import Acquired, AcquireLease, EndLease, ListLines, RenewLease, RevokeLease

_TRY_AGAIN_AFTER = 1.0
_FIND_LEASES_EVERY = 60.0
"""A restore brings leases that no term has granted."""
_EXPIRED_AT_ONCE = 200


def as_listed(resource: Resource, grant: Grant, clock: float) -> Claimed:
    held_for = max(0.0, clock - grant.granted_at)
    return Claimed(
        resource.name, grant.holder, grant.token, held_for, grant.remaining(clock), grant.revoked, resource.place
    )


class _TermLeases:
    """All that the proposer knows of leases besides their slots. The next term starts without it."""

    def __init__(
        self, scheduler: Scheduler, proposer: Proposer, term: Term, kinds: dict[ResourceKind, Leasable]
    ) -> None:
        self._proposer = proposer
        self.term = term
        self.table = LeaseTable(term, kinds, self.watch)
        self.acquiring: dict[tuple[str, bytes], Promise[Acquired | None]] = {}
        """By agent and lease id, so that a request which comes twice keeps its one place in line."""
        self.lines = Lines(scheduler, term.ended)
        self._ends_at: dict[Resource, float] = {}
        self._by_end: SortedEntries[tuple[float, Resource]] = SortedEntries()
        self._alarm = Alarm(scheduler, self.expire_some)
        self._expiring: Promise[None] | None = None

    def watch(self, resource: Resource, grant: Grant | None) -> None:
        ends_at = grant.on_clock(self.term.era).ends_at if grant and not grant.released else None
        if (before := self._ends_at.get(resource)) is not None:
            if before == ends_at:
                return
            del self._ends_at[resource]
            self._by_end.remove((before, resource))
        if ends_at is not None:
            self._ends_at[resource] = ends_at
            self._by_end.add((ends_at, resource))
            self._alarm.ring_within(ends_at - self.term.clock)
        else:
            self.lines.call_first(resource)

    def expire_some(self) -> Promise[None] | None:
        """None if nothing has run out."""
        if (self._expiring is None or self._expiring.done) and (first := self._by_end.first):
            if first[0] > self.term.clock:
                self._alarm.ring_within(first[0] - self.term.clock)
            else:
                self._expiring = self._proposer.submit(self.term, self._expire)
                self._expiring.then(lambda job: self._alarm.ring_within(0.0) if job.succeeded else None)
        return self._expiring if self._expiring and not self._expiring.done else None

    def _expire(self) -> None:
        due = takewhile(lambda entry: entry[0] <= self.term.clock, self._by_end.after())
        for _, resource in list(islice(due, _EXPIRED_AT_ONCE)):
            if self._proposer.draft.size < limits.MIB:
                self.table.expire(resource)


class LeaseProposer:
    def __init__(self, env: Environment, proposer: Proposer, deciders: ConsensusClient) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._proposer = proposer
        self._deciders = deciders
        self._kinds: dict[ResourceKind, Leasable] = {}
        self._current: _TermLeases | None = None
        self._find_at = 0.0
        deciders.serve(AcquireLease, self._on_acquire)
        deciders.serve(RenewLease, self._on_renew)
        deciders.serve(EndLease, self._on_end)
        deciders.serve(RevokeLease, self._on_revoke)
        deciders.serve(ListLines, self._on_list_lines)

    def serve(self, name: ResourceKind, kind: Leasable) -> None:
        self._kinds[name] = kind

    def table(self, term: Term) -> LeaseTable:
        """For a job of another feature that depends on a lease, or ends one."""
        return self._during(term).table

    def watch(self, term: Term, resource: Resource, grant: Grant) -> None:
        """Have a lease that was found in the store expired once it has run out."""
        self._during(term).watch(resource, grant)

    def tick(self) -> None:
        if (term := self._proposer.term) is None:
            self._current = None
            return
        self._during(term).table.tick()
        if self._scheduler.now >= self._find_at:
            self._find_at = self._scheduler.now + _FIND_LEASES_EVERY
            for kind in self._kinds.values():
                self._scheduler.spawn(kind.find_leases(term))

    def _during(self, term: Term) -> _TermLeases:
        if term is not self._proposer.term:
            raise Deposed(f"{self._env.name} no longer proposes.")
        if self._current is None or self._current.term is not term:
            self._current, self._find_at = _TermLeases(self._scheduler, self._proposer, term, self._kinds), 0.0
        return self._current

    async def _on_acquire(
        self, term: Term, replica: str, asked: AcquireLease, dots: dict[str, Clock]
    ) -> Acquired | None:
        leases, arrived, who = self._during(term), term.clock, (asked.agent, asked.id)
        if (acquiring := leases.acquiring.get(who)) is None:
            acquiring = leases.acquiring[who] = self._scheduler.spawn(self._acquire(leases, replica, asked, dots))
            acquiring.then(lambda _: leases.acquiring.pop(who))
        acquired = await acquiring
        return acquired and acquired._replace(lasts=acquired.lasts - arrived)

    async def _acquire(
        self, leases: _TermLeases, replica: str, asked: AcquireLease, dots: dict[str, Clock]
    ) -> Acquired | None:
        """Its `lasts` counts from the start of the deciders' clock, since copies of a request arrive at other times."""
        scheduler, lines, kind = self._scheduler, leases.lines, self._kinds[asked.resource.kind]
        waiter = LeaseWaiter(asked, scheduler.now, scheduler.promise())

        def grant() -> Acquired | str:
            if (granted := leases.table.grant(asked, replica, lines.is_next(asked))) == "busy" and asked.wait:
                waiter.called = scheduler.promise()
                lines.join(waiter)
            else:
                lines.leave(asked.resource, asked.agent, asked.id)
            if isinstance(granted, str):
                return granted
            resource, lease, inputs = granted
            return Acquired(lease.token, lease.ends_at, lease.replicas, inputs, kind.record(resource))

        is_caught_up = await self._deciders.get_first(dots)
        await kind.prepare(leases.term, asked.resource.name)
        attempt = partial(self._proposer.submit, leases.term, grant, is_urgent=kind.is_urgent)
        try:
            if (result := await attempt()) == "busy" and (expiring := leases.expire_some()):
                await expiring
                result = await attempt()
            # Only the first in line tries, each time that something is freed. One whose time is up has a last try.
            while result == "busy" and (left := waiter.since + asked.wait - scheduler.now) > 0:
                pause = _TRY_AGAIN_AFTER if lines.is_next(asked) else math.inf
                await scheduler.first([waiter.called], min(left, pause) + 1e-4)
                if isinstance(result := await attempt(), Acquired):
                    result = result._replace(had_to_wait=True)
        finally:
            lines.leave(asked.resource, asked.agent, asked.id)
        if isinstance(result, Acquired):
            return result
        leases.table.refuse(asked.agent, asked.id)
        if not is_caught_up:
            raise Unavailable(f"{self._env.name} could not get the latest writes to {asked.resource}. Try again.")
        return None

    async def _on_renew(self, term: Term, replica: str, renew: RenewLease, _: dict[str, Clock]) -> Record | None:
        return await self._change(term, renew.resource, partial(self.table(term).renew, renew, replica))

    async def _on_end(self, term: Term, replica: str, end: EndLease, dots: dict[str, Clock]) -> Record | None:
        table, kind = self.table(term), self._kinds[end.resource.kind]
        if end.resource.part is None:
            lines = self._during(term).lines

            def give_up() -> None:
                table.give_up(end)
                lines.leave(end.resource, end.agent, end.id)

            await kind.prepare(term, end.resource.name)
            await self._proposer.submit(term, give_up, is_urgent=True)
            return None
        # The tasks that a worker put come first, or its queue could look empty in between. But nobody renews the lease
        # any longer, so waiting must not use it up.
        if not (catching_up := self._scheduler.spawn(self._deciders.get_first(dots))).done:
            last = kind.read(end.resource)
            await self._scheduler.first([catching_up], last.on_clock(term.era).remaining(term.clock) / 2 if last else 0)
        return await self._change(term, end.resource, partial(table.end, end, replica))

    async def _on_revoke(self, term: Term, _: str, revoke: RevokeLease, __: dict[str, Clock]) -> Claimed | None:
        grant = await self._proposer.submit(term, partial(self.table(term).revoke, revoke.resource), is_urgent=True)
        return grant and as_listed(revoke.resource, grant, term.clock)

    async def _on_list_lines(self, term: Term, _: str, asked: ListLines, __: dict[str, Clock]) -> list[Waiting]:
        return list(self._during(term).lines.listed(asked.prefix))

    def _change(self, term: Term, resource: Resource, rule: Callable[[], None]) -> Promise[Record | None]:
        """Gives the lease's slot, so that reads at the holder's replica show the change at once."""

        def run() -> Record | None:
            rule()
            record = self._kinds[resource.kind].record(resource)
            return record if record.slot.versions else None

        return self._proposer.submit(term, run, is_urgent=True)
