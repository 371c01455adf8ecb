"""Deleting all of a large set's or map's members with one write.

A tombstone for each would not fit in one decision. So the key gets a slot that holds a clock, and each member's version
under that clock reads as deleted. Tombstones follow in steps, but no read depends on them, or on the order in which
they and the clock arrive.
"""

from __future__ import annotations

from collections.abc import Mapping

from swarmctl.model.encoding.packing import unpack
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock, join
from swarmctl.model.slots.slot import Slot


def cleared_in(slot: Slot) -> Clock:
    """Of a `CLEARED` slot. Its siblings add up."""
    clock: Clock = {}
    for value in slot.values:
        clock = join(clock, unpack(value))
    return clock


def masked(member: Slot, cleared: Clock) -> Slot:
    """With tombstones in place of its values under `cleared`."""
    if not (cleared and any(each.is_covered_by(cleared) for each in member.live)):
        return member
    versions = [each._replace(value=None) if each.is_covered_by(cleared) else each for each in member.versions]
    return Slot(member.clock, tuple(versions))


def without_cleared(slots: Mapping[bytes, Slot]) -> Mapping[bytes, Slot]:
    """A key's slots as they will read once the tombstones have followed."""
    for tag in kinds.MEMBERS:
        if slot := slots.get(kinds.CLEARED + tag):
            clock = cleared_in(slot)
            shown = ((at, masked(it, clock) if at[:1] == tag else it) for at, it in slots.items())
            slots = {at: it for at, it in shown if at[:1] != tag or it.live}
    return slots
