"""Leases at the agent's own replica: have the deciders grant one, and get the earlier holders' writes."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice, takewhile

from swarmctl.model.attempt import Attempt
from swarmctl.model.errors import Unavailable
from swarmctl.model.slot import Record
from swarmctl.model.status import Claimed
from swarmctl.protocol.consensus.deciders import IN_DOUBT_FOR, Deciders
from swarmctl.protocol.keyspace.merge import Merger
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.operations.grants import claimed, last_grant
from swarmctl.protocol.operations.quorum_reads import QuorumReads
from swarmctl.protocol.operations.writes import Writer
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire.messages import EndLease, RenewLease, RevokeLease, TakeLease
from swarmctl.protocol.wire.requests import Claim, Granted, Release, Renew

_GET_WRITES_WITHIN = 5.0
_KEYS_AT_ONCE = 500


class Claims:
    def __init__(
        self,
        env: Environment,
        membership: Membership,
        merger: Merger,
        deciders: Deciders,
        quorum_reads: QuorumReads,
        writer: Writer,
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._membership = membership
        self._merger = merger
        self._deciders = deciders
        self._quorum_reads = quorum_reads
        self._writer = writer
        self._under_way: dict[bytes, Promise[tuple[int, float] | None]] = {}

    async def claim(self, agent: str, claim: Claim) -> Granted | None:
        arrived = self._scheduler.now
        if (taking := self._under_way.get(claim.claim)) is None:
            self._writer.check_open()
            taking = self._under_way[claim.claim] = self._scheduler.spawn(self._take(agent, claim))
            taking.then(lambda _: self._under_way.pop(claim.claim))
        taken = await taking
        return taken and Granted(taken[0], taken[1] - claim.ttl - arrived)

    async def renew(self, agent: str, renew: Renew) -> None:
        """The caller must check that its lease had not run out when the answer came."""
        self._keep((await self._deciders.decide(RenewLease(agent, renew.key, renew.claim, renew.ttl)))[0])

    async def release(self, agent: str, release: Release) -> None:
        """If this does not get through, the lease just runs out."""
        end = EndLease(agent, release.key, release.claim, release.was_used)
        if release.was_used:
            self._keep((await self._deciders.decide(end))[0])
        else:
            self._scheduler.spawn(self._give_back(end))

    async def revoke(self, key: str) -> Claimed | None:
        return (await self._deciders.decide(RevokeLease(key)))[0]

    async def running(self, prefix: str) -> list[Claimed]:
        store, (era, clock), found = self._env.store, await self._deciders.settle(), list[Claimed]()
        low = prefix
        while keys := list(
            islice(takewhile(lambda key: key.startswith(prefix), store.leased_keys(low)), _KEYS_AT_ONCE)
        ):
            found += [each for key in keys if (each := claimed(key, last_grant(store, key, era), clock))]
            low = keys[-1] + "\0"
            await self._scheduler.sleep()
        return found

    async def _take(self, agent: str, claim: Claim) -> tuple[int, float] | None:
        """The token, and until when the lease lasts."""
        env, asked = self._env, self._scheduler.now
        lease, sent = await self._deciders.decide(TakeLease(agent, claim.key, claim.claim, claim.ttl, claim.wait))
        if lease and not await self._quorum_reads.writes_of(lease.earlier, _GET_WRITES_WITHIN):
            raise Unavailable(
                f"{env.name} can't get the writes of the last holder of {claim.key!r}, so the claim was given up. "
                "`swarmctl status` shows which replicas are away."
            )
        self._keep(lease and lease.record)
        env.store.require_commit()  # the next holder counts on us for the last one's writes too
        env.counters["claims" if lease else "refused_claims"] += 1
        seconds = self._scheduler.now - asked
        waited = seconds if claim.wait and (not lease or lease.was_held) else 0.0
        attempt = Attempt(
            self._env.time.now, claim.key, agent, "claim", "lease", seconds=seconds - waited, waited=waited
        )
        env.observe(
            attempt._replace(outcome="claim" if lease else "refused-claim", disturbed=self._membership.disturbed)
        )
        return lease and (lease.token, sent.sent_at + lease.lasts)

    def _keep(self, record: Record | None) -> None:
        if record and not self._env.store.error:
            self._merger.take([record])

    async def _give_back(self, end: EndLease) -> None:
        """A claim that was given up may have been granted, or may yet be.

        Only its client can give it up: one that missed our answer sends the claim again, and may then hold the lease.
        """
        deadline = self._scheduler.now + IN_DOUBT_FOR
        taking = self._under_way.get(end.claim)
        while self._scheduler.now < deadline:
            with suppress(Unavailable):
                await self._deciders.decide(end)
                if taking is None or taking.done:
                    return
                await self._scheduler.first([taking], IN_DOUBT_FOR / 2)
            await self._scheduler.sleep(0.2)
