"""The items that a list held when it was sharded as a log. They stay in its register, and read as its first entries."""

from __future__ import annotations

from typing import TYPE_CHECKING

from swarmctl.model import kinds
from swarmctl.model.bookkeeping import Marker
from swarmctl.model.clock import Clock
from swarmctl.model.sharding import base_of
from swarmctl.model.slot import Version
from swarmctl.model.values import decode, encode
from swarmctl.protocol.keyspace.key_view import marker_of

if TYPE_CHECKING:  # every agent loads this module, and needs none of a replica's parts
    from swarmctl.protocol.runtime.storage import Storage

ACTOR = "(base)"
"""In a cursor, it counts the items that were passed. A cursor that names any other actor has passed them all."""


def items_after(store: Storage, key: str, cursor: Clock) -> list[Version]:
    """Each has the time and the writer of the register's last write."""
    if cursor.keys() - {ACTOR} or marker_of(store, key) != Marker("log", active=True):
        return []
    versions = store.get(key, kinds.REGISTER).live
    if not versions:
        return []
    last, passed = versions[-1], cursor.get(ACTOR, 0)
    items = base_of("log", [decode(each.value or b"") for each in versions])[passed:]
    return [Version(ACTOR, n, last.time, last.writer, 0, encode(item)) for n, item in enumerate(items, passed + 1)]
