"""What a slot holds only for the sake of replicas that have yet to see it, and what is left once all have."""

from __future__ import annotations

from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, covers, replica_of
from swarmctl.model.slots.leases import grants_in
from swarmctl.model.slots.slot import EMPTY, Slot, Version


def lasting(slot_id: bytes, slot: Slot) -> list[Version]:
    """Its versions that are more than history."""
    if slot_id != kinds.LEASE:
        return slot.live
    grants = grants_in(slot)
    if not grants or max(grants).released:
        return []
    return [version for version, grant in zip(slot.live, grants, strict=True) if not grant.released]


def has_history(slot_id: bytes, slot: Slot) -> bool:
    """A tombstone, a released lease, or a finished actor. One actor of each replica may stay, for `inspect` to show."""
    for version in slot.versions:
        if version.value is None:
            return True
    if slot_id == kinds.LEASE and any(grant.released for grant in grants_in(slot)):
        return True
    clock = slot.clock
    if len(clock) == 1 or len(set(map(replica_of, clock))) == len(clock):
        return False
    return len(clock) > len({version.actor for version in slot.versions})


def tidied(slot_id: bytes, slot: Slot, collected: Clock) -> Slot:
    """Without its history, if `collected` covers all of that. Otherwise `slot` itself."""
    if not (covers(collected, slot.clock) and has_history(slot_id, slot)):
        return slot
    live = lasting(slot_id, slot)
    return Slot(dict(sorted(version[:2] for version in live)), tuple(live)) if live else EMPTY


def without_collected(slot: Slot, current: Slot, collected: Clock) -> Slot:
    """Without the values under `collected` that `current`, from a store which covers that point, no longer holds."""
    kept = [v for v in slot.versions if v.value is None or not v.is_covered_by(collected) or v in current.versions]
    if len(kept) == len(slot.versions):
        return slot
    return Slot(slot.clock, tuple(kept)) if kept else EMPTY
