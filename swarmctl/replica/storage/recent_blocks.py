"""The last few blocks, kept a moment for spans to carry. That only saves work: the tables have their rows too."""

from __future__ import annotations

from operator import attrgetter

from swarmctl.model.slots.blocks import Block

_MOST = 4
_KEPT_FOR = 1.0
"""Seconds. A hub relays several times within that."""


class RecentBlocks:
    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._drop_at: float | None = None

    def add(self, block: Block) -> None:
        self._blocks, self._drop_at = [*self._blocks, block][-_MOST:], None

    def between(self, actor: str, after: int, through: int) -> list[Block]:
        found = [it for it in self._blocks if it.actor == actor and after < it.first and it.last <= through]
        return sorted(found, key=attrgetter("first")) if found else found

    def tick(self, now: float) -> None:
        if self._drop_at is None:
            self._drop_at = now + _KEPT_FOR
        elif now >= self._drop_at:
            self._blocks = []
