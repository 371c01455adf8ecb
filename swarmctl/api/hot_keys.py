"""What a client remembers of keys for which it has just stood in a long line.

A first attempt on such a key will be refused whatever it read, and serves only to name its keys and join their lines.
So it need not read. It runs on the value last seen, as a *guess*, and only its keys are sent.
"""

from __future__ import annotations

from swarmctl.model.slots.slot import Slot

Slots = list[tuple[bytes, Slot]]

_HOT_FOR = 1.0
"""Seconds. If the line has gone by then, one call of the function is wasted."""
_MOST_KEYS, _LARGEST = 100, 4096


class HotKeys:
    def __init__(self) -> None:
        self._last_seen: dict[str, tuple[float, Slots]] = {}

    def guess(self, key: str, now: float) -> Slots | None:
        at, slots = self._last_seen.get(key, (0.0, None))
        return slots if now < at + _HOT_FOR else None

    def note(self, keys: dict[str, Slots], now: float, *, are_hot: bool) -> None:
        if len(self._last_seen) > _MOST_KEYS:
            self._last_seen = {}
        for key, slots in keys.items():
            if are_hot and len(slots) == 1 and slots[0][1].size <= _LARGEST:
                self._last_seen[key] = now, slots
            else:
                self._last_seen.pop(key, None)
