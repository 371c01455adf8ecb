"""Leases for a caller that keeps no objects. It gets what a client would remember, sealed, and passes that back."""

from __future__ import annotations

from swarmctl.api.leases import HeldLease, Tenure
from swarmctl.model.keys.context import seal
from swarmctl.replica.http.responses import Fields


def lease_fields(lease: HeldLease, lineage: bytes) -> Fields:
    _, name, part = lease._resource
    sealed = seal(name, (*([part] if part else []), *lease._tenure, lineage))
    return {"token": lease.token, "remaining_seconds": int(1000 * lease.remaining) / 1000, "lease": sealed}


def tenure_in(unsealed: object, lineage: bytes, now: float) -> Tenure | None:
    """Of what follows a task's id, or of all that a claim's lease holds. None if it is not that."""
    match unsealed:
        case (bytes(lease_id), int(token), float(ttl), float(ends_at), bytes(sealed_under)):
            # After a reboot, `ends_at` is on a clock that is gone.
            is_running = sealed_under == lineage and ends_at - now <= ttl
            return Tenure(lease_id, token, ttl, ends_at if is_running else -1.0)
    return None
