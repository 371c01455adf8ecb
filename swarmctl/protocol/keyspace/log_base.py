"""The items that a list held when it was sharded as a log. They stay in its register, and read as its first entries."""

from __future__ import annotations

from collections.abc import Iterator

from swarmctl.model.encoding.values import decode, encode
from swarmctl.model.keys.rollup import BASE
from swarmctl.model.keys.sharding import base_of
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import Marker
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot, Version
from swarmctl.protocol.keyspace.key_view import marker_of
from swarmctl.protocol.runtime.storage import Storage

ACTOR = BASE
"""In a cursor, it counts the items that were passed. A cursor that names any other actor has passed them all."""


def is_sharded(store: Storage, key: str) -> bool:
    return marker_of(store, key) == Marker("log", active=True)


def items_after(store: Storage, key: str, cursor: Clock) -> list[Version]:
    """Each has the time and the writer of the register's last write."""
    if cursor.keys() - {ACTOR} or not is_sharded(store, key):
        return []
    return list(items_in(store.get(key, kinds.REGISTER), cursor.get(ACTOR, 0)))


def items_in(register: Slot, passed: int = 0) -> Iterator[Version]:
    versions = register.live
    items = base_of("log", [decode(each.value or b"") for each in versions])[passed:]
    for number, item in enumerate(items, passed + 1):
        yield Version(ACTOR, number, versions[-1].time, versions[-1].writer, 0, encode(item))
