"""The items that a list held when it was sharded as a log. They stay in its register, and read as its first entries."""

from __future__ import annotations

from collections.abc import Iterator

from swarmctl.model.encoding.values import decode, encode
from swarmctl.model.keys.rollup import BASE
from swarmctl.model.keys.sharding import base_of
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import Marker
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import EMPTY, Slot, Version
from swarmctl.protocol.keyspace.key_view import marker_of
from swarmctl.protocol.runtime.storage import SlotStore

ACTOR = BASE
"""In a cursor, it counts the items that were passed. A cursor that names any other actor has passed them all."""


def is_sharded(store: SlotStore, key: str) -> bool:
    return marker_of(store, key) == Marker("log", active=True)


def items_after(store: SlotStore, key: str, cursor: Clock) -> Items:
    is_shown = not cursor.keys() - {ACTOR} and is_sharded(store, key)
    return Items(store.get(key, kinds.REGISTER) if is_shown else EMPTY, cursor.get(ACTOR, 0))


class Items:
    """Each has the time and the writer of the register's last write. There may be a million, so each is made late."""

    def __init__(self, register: Slot, passed: int = 0) -> None:
        self._versions = register.live
        self._items = base_of("log", [decode(each.value or b"") for each in self._versions]) if self._versions else []
        self._numbers = range(passed + 1, len(self._items) + 1)

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator[Version]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Version:
        number, last = self._numbers[index], self._versions[-1]
        return Version(ACTOR, number, last.time, last.writer, 0, encode(self._items[number - 1]))
