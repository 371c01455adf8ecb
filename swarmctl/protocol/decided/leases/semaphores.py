"""Semaphores at the proposer. Each place is stored as a claim on a key of its own, and is collected as one is.

The size is stored nowhere: a place is granted only while fewer leases are unended than its caller gave as the size. One
that has run out counts until it is expired, since a repeat of its request would renew it.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count, takewhile

from swarmctl.model.slots.leases import Grant, Resource, lease_key, resource_at
from swarmctl.protocol.consensus.proposer import Term
from swarmctl.protocol.decided.leases.claim_slots import ClaimSlots
from swarmctl.protocol.wire.lease_commands import AcquireLease


class SemaphoreSlots(ClaimSlots):
    _term: Term | None = None
    _taken: dict[str, dict[str, bytes]]
    """By name and place, the id of each lease that has not ended. A name is here whole, or is read from the store."""

    async def find_leases(self, term: Term) -> None:
        """The search for claims finds places too."""

    def candidates(self, asked: AcquireLease) -> Iterable[str]:
        name, size = asked.resource.name, asked.size or 1
        if len(taken := self._taken_of(name)) >= size:
            return ()
        return (place for place in map(str, count(1)) if place not in taken)

    def part_held_by(self, name: str, lease_id: bytes) -> str | None:
        return next((place for place, each in self._taken_of(name).items() if each == lease_id), None)

    def write(self, resource: Resource, grant: Grant) -> None:
        name, place, taken = resource.name, resource.part or "", self._taken_of(resource.name)
        super().write(resource, grant)
        if grant.released:
            taken.pop(place, None)
        else:
            taken[place] = grant.id
        self._keep(name, taken)

    def _taken_of(self, name: str) -> dict[str, bytes]:
        """Only in a job. Every grant of this term was made through it, so the store shows all others."""
        term = self._proposer.term
        if term is None or term is not self._term:
            self._term, self._taken = term, {}
        if (taken := self._taken.get(name)) is None:
            taken, prefix = {}, lease_key(Resource("semaphore", name))
            for key in list(takewhile(lambda key: key.startswith(prefix), self._env.store.leased_keys(prefix))):
                if (place := resource_at(key)).name == name and (grant := self.read(place)) and not grant.released:
                    taken[place.part or ""] = grant.id
                    if term:
                        self._leases.watch(term, place, grant)
            self._keep(name, taken)
        return taken

    def _keep(self, name: str, taken: dict[str, bytes]) -> None:
        if taken:
            self._taken[name] = taken
        else:
            self._taken.pop(name, None)
