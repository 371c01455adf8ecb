"""Claims at the agent's own replica: what they add to a lease is a place in the contention log, and a listing."""

from __future__ import annotations

from swarmctl.model.recording.attempt import Attempt
from swarmctl.model.slots.leases import Resource
from swarmctl.model.swarm.status import Claimed
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.decided.leases.claim_slots import stored_claims
from swarmctl.protocol.decided.leases.proposer import as_listed
from swarmctl.protocol.decided.leases.replica import LeaseService
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.requests import Requests
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.lease_commands import AcquireLease, RevokeLease
from swarmctl.protocol.wire.requests import Claim, Granted, ListClaims, Revoke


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
        on(Revoke, lambda _, it: spawn(self._revoke(it.key)))

    async def _claim(self, agent: str, claim: Claim) -> Granted | None:
        env, arrived = self._env, self._env.scheduler.now
        command = AcquireLease(agent, Resource("claim", claim.key), claim.lease_id, claim.ttl, claim.wait)
        lease = await self._leases.acquire(command)
        env.counters["claims" if lease else "refused_claims"] += 1
        seconds = env.scheduler.now - arrived
        waited = seconds if claim.wait and (not lease or lease.had_to_wait) else 0.0
        attempt = Attempt(env.time.now, claim.key, agent, "claim", "lease", seconds=seconds - waited, waited=waited)
        env.observe(
            attempt._replace(outcome="claim" if lease else "refused-claim", disturbed=self._membership.disturbed)
        )
        return lease and Granted(lease.token, lease.lasts - claim.ttl)

    async def _running(self, prefix: str) -> list[Claimed]:
        era, clock = await self._deciders.settle()
        listed = [as_listed(key, grant.on_clock(era), clock) async for key, grant in stored_claims(self._env, prefix)]
        return [each for each in listed if each.remaining_seconds]

    async def _revoke(self, key: str) -> Claimed | None:
        return (await self._deciders.decide(RevokeLease(Resource("claim", key, ""))))[0]
