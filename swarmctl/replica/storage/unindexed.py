"""The rows that have changed since the tables were last brought up to date."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter

from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.rows import Replaced, Row
from swarmctl.model.slots.slot import EMPTY, Place
from swarmctl.replica.storage.slot_queries import Indexed

BYTES_PER_SLOT = 300
"""What one takes in memory, besides its values."""

_what_it_takes = itemgetter(*map(Row._fields.index, ("key", "slot_id", "body", "expires", "clock")))


class Unindexed:
    def __init__(self) -> None:
        self.by_key: dict[str, dict[bytes, Row]] = {}
        self.replaced: dict[Place, Indexed] = {}
        """What the tables hold in the places that are not new."""
        self.size = 0
        """In bytes, of all that was added, also if it was replaced since. The journal still has that."""
        self.first_expiry = math.inf
        self._dots: defaultdict[str, list[tuple[int, str, bytes]]] = defaultdict(list)

    def add(self, changes: Sequence[tuple[Row, Replaced]]) -> None:
        by_key, dots_by_actor, size = self.by_key, self._dots, BYTES_PER_SLOT * len(changes)
        for row, before in changes:
            key, slot_id, body, expires, clock = _what_it_takes(row)
            if key in by_key:
                by_key[key][slot_id] = row
            else:
                by_key[key] = {slot_id: row}
            for actor, counter in clock.items():
                if before is EMPTY or before.clock.get(actor) != counter:
                    dots = dots_by_actor[actor]
                    if dots and dots[-1][0] > counter:
                        insort(dots, (counter, key, slot_id))
                    else:
                        dots.append((counter, key, slot_id))
            if expires is not None and expires < self.first_expiry:
                self.first_expiry = expires
            size += len(body)
        self.size += size

    def rows(self) -> list[Row]:
        return [row for rows in self.by_key.values() for row in rows.values()]

    def since(self, actor: str, after: int) -> Iterator[tuple[int, Row]]:
        """By the dots that the tables lack."""
        dots, by_key = self._dots.get(actor, []), self.by_key
        for counter, key, slot_id in dots[bisect_left(dots, (after + 1,)) :]:
            row = by_key[key][slot_id]
            if row.clock.get(actor) == counter:
                yield counter, row

    def tops(self) -> Clock:
        return {actor: dots[-1][0] for actor, dots in self._dots.items()}
