"""Leases at the holder's own replica: have them granted, renewed and ended, and fetch what a new holder must see.

Invariants, and why they hold:

1. A client hears of a lease only once this store has what the earlier holders committed. If that can't be had in time,
   the request fails, and the lease goes back without having been used, still naming their replicas.
2. Only its client gives a lease up. This replica can't know that the client heard of a failure: one that did not sends
   the request again, and may then hold the very lease that we would be giving back.
3. A client never counts on more time than the proposer gave. `lasts` counts from when the command was sent, which is
   before the proposer got it.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace

from swarmctl.model.errors import InvalidInput, LeaseLost, OutcomeUnknown, Unavailable
from swarmctl.model.slots.clock import covers
from swarmctl.model.slots.leases import RELEASED
from swarmctl.model.slots.slot import Record
from swarmctl.protocol.consensus.client import IN_DOUBT_FOR, ConsensusClient
from swarmctl.protocol.consensus.finder import Route
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.reads.quorum_reads import QuorumReads
from swarmctl.protocol.requests import Requests
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire.consensus import Ballot
from swarmctl.protocol.wire.durability import Durability
from swarmctl.protocol.wire.lease_commands import Acquired, AcquireLease, EndLease, RenewLease
from swarmctl.protocol.wire.requests import Release, Renew
from swarmctl.protocol.writes.admission import WriteAdmission

_FETCH_WITHIN = 5.0
_SET_ASIDE_FOR = 15.0
"""A task whose last holder's writes can't be had waits this long, so that those behind it are taken meanwhile."""
_TRY_AGAIN_AFTER = 0.2


@dataclass
class _Acquisition:
    """What this replica remembers of one lease id."""

    was_sent: bool = False
    is_given_up: bool = False
    lacks_writes: bool = False
    ballot: Ballot | None = None
    """Under which it was last granted or renewed."""


class LeaseService:
    def __init__(
        self,
        env: Environment,
        merger: Merger,
        deciders: ConsensusClient,
        quorum_reads: QuorumReads,
        admission: WriteAdmission,
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._merger = merger
        self._deciders = deciders
        self._quorum_reads = quorum_reads
        self._admission = admission
        self._acquisitions: Recent[tuple[str, bytes], _Acquisition] = Recent()
        self._under_way: dict[tuple[str, bytes], Promise[Acquired | None]] = {}
        """Both are by agent and lease id."""

    def serve(self, requests: Requests) -> None:
        requests.on(Renew, lambda agent, it: self._scheduler.spawn(self._renew(agent, it)))
        requests.on(Release, lambda agent, it: self._scheduler.spawn(self._release(agent, it)))

    def tick(self) -> None:
        self._acquisitions.tick()

    async def acquire(self, command: AcquireLease, key: str | None = None) -> Acquired | None:
        """Its `lasts` counts from this call. The proposer first gets the writes to `key` that a majority holds."""
        arrived, who = self._scheduler.now, (command.agent, command.id)
        if (acquiring := self._under_way.get(who)) is None:
            self._admission.check_open()
            self._acquisitions.put(who, known := self._acquisitions.get(who) or _Acquisition())
            acquiring = self._under_way[who] = self._scheduler.spawn(self._acquire(command, key, known))
            acquiring.then(lambda _: self._under_way.pop(who))
        lease = await acquiring
        return lease and lease._replace(lasts=lease.lasts - arrived)

    async def end(self, command: EndLease, key: str | None = None) -> None:
        """The proposer first gets this replica's writes to `key`. With no majority it raises, and goes on trying."""
        found = None
        if (known := self._acquisitions.get((command.agent, command.id))) and known.ballot:
            # That proposer knows of the lease, so we can save the round trip that finds it. Only once, though: if it
            # has been deposed unawares, it may not know what an earlier try did.
            found, known.ballot = self._deciders.route_again(known.ballot, key), None
        try:
            self._store((await self._deciders.decide(command, key, route=found))[0])
        except (Unavailable, OutcomeUnknown):
            self._scheduler.spawn(self._end_eventually(command, key))
            raise Unavailable(
                f"{self._env.name} reaches no majority of the deciders, so the lease on {command.resource} may run out "
                f"instead. It goes on trying for {IN_DOUBT_FOR:.0f} s. `swarmctl status` shows which are away."
            ) from None

    async def _acquire(self, command: AcquireLease, key: str | None, known: _Acquisition) -> Acquired | None:
        """Its `lasts` counts from the start of our monotonic clock, since copies of a request arrive at other times."""
        found = self._deciders.route_by_own_vote(key) or await self._deciders.find(key)
        if known.is_given_up:
            return None
        known.was_sent = True
        lease, sent = await self._deciders.decide(command, key, route=found)
        if not lease:
            return None
        fetching = self._scheduler.spawn(self._fetch_writes(lease, sent.route))
        with suppress(LeaseLost):  # then its client finds that no time is left, and asks anew
            while not await self._scheduler.until(lambda: fetching.done, [fetching], command.ttl / 3):
                # Asked again, the proposer renews it. Running out would cost a task an attempt.
                renewed, sent_again = await self._deciders.decide(replace(command, wait=0.0), key)
                if not renewed:
                    return None
                lease, sent = renewed, sent_again
        known.ballot, known.lacks_writes = sent.route.ballot, not await fetching
        if known.lacks_writes:
            raise Unavailable(
                f"{self._env.name} can't get the writes of the last holder of {command.resource}, or those that led to "
                "it, so the lease was given up. `swarmctl status` shows which replicas are away."
            )
        self._store(lease.record)
        return lease._replace(lasts=sent.sent_at + lease.lasts)

    async def _fetch_writes(self, lease: Acquired, found: Route) -> bool:
        store, scheduler = self._env.store, self._scheduler
        if not covers(store.progress, lease.inputs):
            pull = scheduler.spawn(self._deciders.catch_up_with(found))
            await scheduler.until(lambda: covers(store.progress, lease.inputs), [pull], _FETCH_WITHIN)
            if not (pull.succeeded or covers(store.progress, lease.inputs)):
                return False
        has_them = await self._quorum_reads.writes_of(lease.replicas, _FETCH_WITHIN)
        if len(lease.replicas) > 1:  # the next holder will ask only us for them
            self._env.outbox.require(Durability.EVERYTHING)
        return has_them

    async def _renew(self, agent: str, renew: Renew) -> None:
        """The client must check that its lease had not run out when the answer came."""
        if renew.resource.part is None:
            raise InvalidInput(f"A renewal must say which lease under {renew.resource} it is for.")
        record, sent = await self._deciders.decide(RenewLease(agent, renew.resource, renew.lease_id, renew.ttl))
        self._acquisitions.put((agent, renew.lease_id), _Acquisition(was_sent=True, ballot=sent.route.ballot))
        self._store(record)

    async def _release(self, agent: str, release: Release) -> None:
        command, who = EndLease(agent, release.resource, release.lease_id, RELEASED), (agent, release.lease_id)
        if release.resource.part is not None:
            with suppress(LeaseLost):  # it is over either way
                await self.end(command)
            return
        known = self._acquisitions.get(who) or _Acquisition(was_sent=True)  # perhaps before this replica restarted
        known.is_given_up = True
        self._acquisitions.put(who, known)
        if known.lacks_writes:
            command = replace(command, ending=RELEASED._replace(delay=_SET_ASIDE_FOR))
        if known.was_sent:
            self._scheduler.spawn(self._end_eventually(command, None))

    async def _end_eventually(self, command: EndLease, key: str | None) -> None:
        """If this does not get through, the lease just runs out."""
        deadline = self._scheduler.now + IN_DOUBT_FOR
        while self._scheduler.now < deadline:
            acquiring = self._under_way.get((command.agent, command.id))
            with suppress(Unavailable, OutcomeUnknown):
                await self._deciders.decide(command, key)
                if acquiring is None:
                    return
                # A later proposer, which has not heard that it was given up, may yet grant it.
                await self._scheduler.first([acquiring], IN_DOUBT_FOR / 2)
            await self._scheduler.sleep(_TRY_AGAIN_AFTER)

    def _store(self, record: Record | None) -> None:
        if record and not self._env.store.error:
            self._merger.take([record])
