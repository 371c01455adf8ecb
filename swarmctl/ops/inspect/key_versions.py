"""Sorts replicas by what they hold of one key, and says how those versions are related."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import floor_in
from swarmctl.model.slots.clock import Clock, covers
from swarmctl.model.slots.slot import EMPTY, Slot, merge

Slots = Mapping[bytes, Slot]
SAMPLE = 5


@dataclass
class KeyCopy:
    replicas: list[str]
    slots: Slots | None
    """None if the key is too large to have been fetched from these replicas too."""


@frozen
class KeyVersion:
    label: str
    replicas: list[str]
    state: str
    """latest; behind another version; concurrent with others; damaged; or not-compared."""
    clock: Clock
    """Over all the key's slots."""
    slots: int | None
    lacks: int | None
    """How many slots are missing or out of date."""
    lacks_sample: list[str]
    behind: list[str]
    """The labels of the versions that hold all that this one does, and more."""
    concurrent_with: list[str]


def merged(copies: Sequence[KeyCopy]) -> dict[bytes, Slot]:
    """What every replica will hold once they have talked. Of equal clocks, the earlier copy's content stands."""
    slots: dict[bytes, Slot] = {}
    for copy in copies:
        for slot_id, slot in (copy.slots or {}).items():
            held = slots.setdefault(slot_id, slot)
            if held.clock != slot.clock or len(held.versions) != len(slot.versions):
                slots[slot_id] = merge(held, slot)
    pruned = {kinds.name_of(i): floor_in(slot).pruned for i, slot in slots.items() if i[:1] == kinds.FLOOR}
    # A replica that has dropped these entries is not behind one that has yet to.
    return {i: slot for i, slot in slots.items() if i[:1] != kinds.ENTRY or not covers(pruned, slot.clock)}


def compare(copies: Sequence[KeyCopy], whole: Slots) -> list[KeyVersion]:
    fetched = {_label(number): copy.slots for number, copy in enumerate(copies) if copy.slots is not None}
    stale = {label: [i for i, slot in whole.items() if slots.get(i) != slot] for label, slots in fetched.items()}

    def includes(label: str, other: str) -> bool:
        return all(covers(fetched[label].get(i, EMPTY).clock, fetched[other].get(i, EMPTY).clock) for i in stale[label])

    versions = []
    for number, copy in enumerate(copies):
        label = _label(number)
        if copy.slots is None:
            versions.append(KeyVersion(label, copy.replicas, "not-compared", {}, None, None, [], [], []))
            continue
        others = [other for other in fetched if not includes(label, other)]
        behind = [other for other in others if includes(other, label)]
        concurrent = [other for other in others if other not in behind]
        if any(copy.slots.get(i, EMPTY).clock == whole[i].clock for i in stale[label]):
            state = "damaged"
        else:
            state = "behind" if behind else "concurrent" if concurrent else "latest"
        sample = [kinds.describe_slot(slot_id) for slot_id in stale[label][:SAMPLE]]
        clock, lacks = clock_of(copy.slots), len(stale[label])
        versions.append(
            KeyVersion(label, copy.replicas, state, clock, len(copy.slots), lacks, sample, behind, concurrent)
        )
    return versions


def clock_of(slots: Slots) -> Clock:
    clock: Clock = {}
    for slot in slots.values():
        for actor, counter in slot.clock.items():
            if counter > clock.get(actor, 0):
                clock[actor] = counter
    return clock


def _label(number: int) -> str:
    """A to Z, then A2."""
    lap, letter = divmod(number, 26)
    return chr(ord("A") + letter) + (str(lap + 1) if lap else "")
