"""Claims and semaphores at the agent's own replica. They add to a lease a line in the contention log, and a listing."""

from __future__ import annotations

from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.slots.leases import PLACE_PREFIX, Resource, claimed, resource_at
from swarmctl.model.swarm.status import Claimed, Waiting
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.decided.leases.claim_slots import stored_claims
from swarmctl.protocol.decided.leases.proposer import as_listed
from swarmctl.protocol.decided.leases.replica import LeaseService
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.requests import Requests
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.lease_commands import AcquireLease, ListLines, RevokeLease
from swarmctl.protocol.wire.requests import Claim, Granted, ListClaims, ListWaiting, Revoke


class ClaimService:
    def __init__(
        self, env: Environment, membership: Membership, deciders: ConsensusClient, leases: LeaseService
    ) -> None:
        self._env = env
        self._membership = membership
        self._deciders = deciders
        self._leases = leases

    def serve(self, requests: Requests) -> None:
        on, spawn = requests.on, self._env.scheduler.spawn
        on(Claim, lambda agent, it: spawn(self._claim(agent, it)))
        on(ListClaims, lambda _, it: spawn(self._running(it.prefix)))
        on(ListWaiting, lambda _, it: spawn(self._waiting(it.prefix)))
        on(Revoke, lambda _, it: spawn(self._revoke(claimed(it.key, it.place))))

    async def _claim(self, agent: str, claim: Claim) -> Granted | None:
        env, arrived = self._env, self._env.scheduler.now
        resource = Resource("semaphore" if claim.size else "claim", claim.key)
        command = AcquireLease(agent, resource, claim.lease_id, claim.ttl, claim.wait, claim.size)
        lease = await self._leases.acquire(command)
        env.counters["claims" if lease else "refused_claims"] += 1
        seconds = env.scheduler.now - arrived
        waited = seconds if claim.wait and (not lease or lease.had_to_wait) else 0.0
        attempt = Attempt(env.time.now, claim.key, agent, "claim", "lease", seconds=seconds - waited, waited=waited)
        env.observe(
            attempt._replace(outcome="claim" if lease else "refused-claim", disturbed=self._membership.disturbed)
        )
        if not lease:
            return None
        place = resource_at(lease.record.key).place if claim.size else None
        return Granted(lease.token, lease.lasts - claim.ttl, place)

    async def _running(self, prefix: str) -> list[Claimed]:
        era, clock = await self._deciders.settle()
        found = {
            resource: as_listed(resource, grant.on_clock(era), clock)
            for under in (prefix, PLACE_PREFIX + prefix)
            async for resource, grant in stored_claims(self._env, under)
        }
        running = [each for each in found.values() if each.remaining_seconds and each.key.startswith(prefix)]
        return sorted(running, key=lambda each: (each.key, each.place or 0))

    async def _waiting(self, prefix: str) -> list[Waiting]:
        return (await self._deciders.decide(ListLines(prefix)))[0]

    async def _revoke(self, resource: Resource) -> Claimed | None:
        return (await self._deciders.decide(RevokeLease(resource)))[0]
