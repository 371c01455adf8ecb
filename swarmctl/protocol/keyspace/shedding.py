"""Taking retired actors out of the clock of a slot that is written too often to be under the collected point.

An actor may leave a clock once every replica has what replaced its version. So a sweep notes the slot's clock, and a
later one, whose point covers that, drops the retired actors that had no version even then.
"""

from __future__ import annotations

from typing import NamedTuple

from swarmctl.model.slots.clock import Clock, covers
from swarmctl.model.slots.slot import Record, Slot

_MOST_SLOTS = 10_000
_SWEEPS_REMEMBERED = 6

_Place = tuple[str, bytes]


class _Note(NamedTuple):
    clock: Clock
    replaced: Clock
    sweep: int


class Shedding:
    def __init__(self) -> None:
        self._noted: dict[_Place, _Note] = {}
        self.shed: dict[_Place, _Note] = {}
        """Kept for a while, or peers and contexts that still have the actors would bring them back."""
        self._sweep = 0

    def start_sweep(self) -> None:
        self._sweep += 1
        oldest = self._sweep - _SWEEPS_REMEMBERED
        self._noted = {place: note for place, note in self._noted.items() if note.sweep > oldest}
        self.shed = {place: note for place, note in self.shed.items() if note.sweep > oldest}

    def swept(self, record: Record, point: Clock, retired: Clock) -> Slot:
        """The slot without the actors that can go now."""
        place, slot = (record.key, record.slot_id), record.slot
        if (note := self._noted.get(place)) and covers(point, note.clock):
            self.shed[place] = self._noted.pop(place)
            return _without(slot, note.replaced)
        if note is None and len(self._noted) < _MOST_SLOTS:
            writers = {version.actor for version in slot.versions}
            replaced = {actor: n for actor, n in slot.clock.items() if actor in retired and actor not in writers}
            if replaced:
                self._noted[place] = _Note(slot.clock, replaced, self._sweep)
        return slot

    def kept_out(self, key: str, slot_id: bytes, before: Slot, after: Slot) -> Slot:
        """`after`, without the actors that were shed from `before`."""
        if (note := self.shed.get((key, slot_id))) is None or after.clock.keys() <= before.clock.keys():
            return after
        return _without(after, {actor: n for actor, n in note.replaced.items() if actor not in before.clock})


def _without(slot: Slot, replaced: Clock) -> Slot:
    writers = {version.actor for version in slot.versions}
    clock = {actor: n for actor, n in slot.clock.items() if n > replaced.get(actor, 0) or actor in writers}
    return slot if len(clock) == len(slot.clock) else Slot(clock, slot.versions)
