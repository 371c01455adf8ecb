"""What was worked out from a key's slots, kept in memory until one that it depends on changes."""

from __future__ import annotations

from typing import NamedTuple

_MOST_WEIGHT = 50_000


class Memo(NamedTuple):
    value: object
    despite: tuple[bytes, ...]
    """It stays true through changes to the slots whose ids start with one of these."""
    weight: int
    """In some hundreds of bytes."""


class Memos(dict[str, Memo]):
    """By key. The store calls `changed` for every slot that it puts, rewrites or drops."""

    _weight = 0

    def keep(self, key: str, memo: Memo) -> None:
        self._forget(key)
        while self and self._weight + memo.weight > _MOST_WEIGHT:
            self._forget(next(iter(self)))
        self[key] = memo
        self._weight += memo.weight

    def changed(self, key: str, slot_id: bytes) -> None:
        if key in self and not slot_id.startswith(self[key].despite):
            self._forget(key)

    def _forget(self, key: str) -> None:
        if key in self:
            self._weight -= self.pop(key).weight
