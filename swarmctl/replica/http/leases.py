"""Leases for a caller that keeps no objects. It gets what a client would remember, sealed, and passes that back."""

from __future__ import annotations

from swarmctl.api.leases import HeldLease, Places, Tenure
from swarmctl.api.plan import Agent, Planning
from swarmctl.model.encoding.values import check_text
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys.context import seal, unseal
from swarmctl.replica.http.responses import Fields


class HttpSemaphore(Places[HeldLease], Planning):
    _lease = HeldLease


def lease_fields(lease: HeldLease, lineage: bytes) -> Fields:
    part = lease._resource.place or lease._resource.part
    sealed = seal(lease._resource.name, (*([part] if part else []), *lease._tenure, lineage))
    return {"token": lease.token, "remaining_seconds": int(1000 * lease.remaining) / 1000, "lease": sealed}


def opened_lease(client: Agent, key: str, sealed: str, lineage: bytes) -> HeldLease:
    """A claim, or a place of a semaphore."""
    place, unsealed = None, unseal(check_text(key), sealed, "lease")
    match unsealed:
        case (int(number), *rest):
            place, unsealed = number, rest
    if tenure := tenure_in(unsealed, lineage, client._now()):
        return HeldLease(client, key, tenure, place)
    raise InvalidInput("That is not a lease. Pass the `lease` that `claim`, `acquire` or `renew` gave, unchanged.")


def tenure_in(unsealed: object, lineage: bytes, now: float) -> Tenure | None:
    """Of what follows a task's id or a place's number, or of all that a claim's lease holds. None if it is not that."""
    match unsealed:
        case (bytes(lease_id), int(token), float(ttl), float(ends_at), bytes(sealed_under)):
            # After a reboot, `ends_at` is on a clock that is gone.
            is_running = sealed_under == lineage and ends_at - now <= ttl
            return Tenure(lease_id, token, ttl, ends_at if is_running else -1.0)
    return None
