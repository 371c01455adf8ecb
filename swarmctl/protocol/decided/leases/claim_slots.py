"""Claims at the proposer. A key is a resource of one part, whose lease is all that the key's lease slot holds."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable
from itertools import islice, takewhile

from swarmctl.model.encoding.packing import pack
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import replica_of
from swarmctl.model.slots.leases import Grant, Resource, grants_in, lease_key, resource_at
from swarmctl.model.slots.slot import Record, Slot
from swarmctl.protocol.consensus.proposer import Proposer, Term
from swarmctl.protocol.decided.leases.proposer import LeaseProposer
from swarmctl.protocol.decided.leases.table import Leasable
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.lease_commands import AcquireLease

_KEYS_AT_ONCE = 500


def latest_grant(slot: Slot) -> Grant | None:
    if not slot.live:
        return None
    grant = max(grants_in(slot), key=lambda each: (each.token, each.released, each.renewed_at))
    # One from a store of format 1 names no replicas. There, the holder's own replica wrote it.
    return grant if grant.replicas else grant._replace(replicas=tuple(replica_of(each.actor) for each in slot.live))


async def stored_claims(env: Environment, prefix: str) -> AsyncIterator[tuple[Resource, Grant]]:
    """In steps, each claim or place under `prefix` whose lease has not ended, though it may have run out."""
    store, low = env.store, prefix
    while keys := list(islice(takewhile(lambda key: key.startswith(prefix), store.leased_keys(low)), _KEYS_AT_ONCE)):
        for key in keys:
            if (grant := latest_grant(store.get(key, kinds.LEASE))) and not grant.released:
                yield resource_at(key), grant
        low = keys[-1] + "\0"
        await env.scheduler.sleep()


class ClaimSlots(Leasable):
    is_urgent = True

    def __init__(self, env: Environment, proposer: Proposer, leases: LeaseProposer) -> None:
        self._env = env
        self._proposer = proposer
        self._leases = leases

    async def find_leases(self, term: Term) -> None:
        async for resource, grant in stored_claims(self._env, ""):
            self._leases.watch(term, resource, grant)

    def candidates(self, asked: AcquireLease) -> Iterable[str]:
        return ("",)

    def part_held_by(self, name: str, lease_id: bytes) -> str | None:
        return ""

    def read(self, resource: Resource) -> Grant | None:
        return latest_grant(self.record(resource).slot)

    def write(self, resource: Resource, grant: Grant) -> None:
        self._proposer.author.write(*self.record(resource), pack(grant), grant.holder)

    def record(self, resource: Resource) -> Record:
        return Record(key := lease_key(resource), kinds.LEASE, self._proposer.draft.get(key, kinds.LEASE))
