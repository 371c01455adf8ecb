"""Which keys of a store have changed, for whoever keeps a copy of it up to date."""

from __future__ import annotations

from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock

MOST_KEYS = 200_000


class TouchedKeys:
    """Unlike the watchers' feed it is told by the store itself, and so misses no way in which a slot can change."""

    def __init__(self) -> None:
        self.keys: set[str] = set()
        self.first_entries: dict[str, Clock] = {}
        """For a log, the counter of each actor's earliest entry that changed."""
        self.is_overrun = False
        """There were too many to remember, so the copy must be made afresh."""

    def note(self, key: str, slot_id: bytes = b"") -> None:
        if len(self.keys) >= MOST_KEYS:
            self.keys, self.first_entries, self.is_overrun = set(), {}, True
        if not self.is_overrun:
            self.keys.add(key)
            if slot_id[:1] == kinds.ENTRY:
                actor, counter = kinds.dot_of_entry(slot_id)
                firsts = self.first_entries.setdefault(key, {})
                firsts[actor] = min(counter, firsts.get(actor, counter))

    def take(self) -> tuple[set[str], dict[str, Clock]]:
        taken, self.keys, self.first_entries = (self.keys, self.first_entries), set(), {}
        return taken
