"""Blind puts and deletes of registers, which most writes are. A run of them is looked up and stored together."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

from swarmctl.model.encoding.values import check_encoded, decode
from swarmctl.model.errors import SwarmError
from swarmctl.model.keys import sharding
from swarmctl.model.keys.sharding import CREATE, DELETE, Change
from swarmctl.model.keys.write import Write
from swarmctl.model.slots.slot import EMPTY, Slot, as_of
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.key_view import PAGE_BYTES
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.writes.edit import Observer

AT_ONCE = 256
"""A run may end at any key, and what was looked up beyond that is wasted."""
_LARGEST_COMPARED = 4096
"""A value is compared with the one that it replaces, for the advice, only when that is cheap."""
_options = itemgetter(*[n for n, name in enumerate(Write._fields) if name not in ("key", "w", "value", "seconds")])
_row = itemgetter(0)
_BLIND = (_options(Write("put", "")), _options(Write("delete", "")))


def is_blind(write: Write) -> bool:
    """Whether it is a put or a delete with no option but `w`."""
    return _options(write) in _BLIND


def blind_change(slot: Slot, value: bytes, now: float) -> Change:
    if slot is EMPTY or not (held := as_of(slot, now).values):
        return CREATE
    if held[-1] == value:
        return Change("same")
    if len(value) > _LARGEST_COMPARED or len(held[-1]) > _LARGEST_COMPARED:
        return Change("replace")
    return sharding.change_from(sharding.basis_of(decode(held[-1])), value)


class BlindWrites:
    def __init__(self, env: Environment, author: Author, observer: Observer) -> None:
        self._env = env
        self._author = author
        self._observer = observer

    def make(self, agent: str, writes: Sequence[Write]) -> int:
        """As many of the first as are such writes, with one `w`. `Edits` makes or refuses the one that ends the run."""
        config, w, keys, values, room = self._env.config, writes[0].w, [], [], PAGE_BYTES
        for write in writes:
            if _options(write) not in _BLIND or write.w != w or (config.shards and config.shard_kind_for(write.key)):
                break
            try:
                values.append(check_encoded(write.value) if write.op == "put" else None)
            except SwarmError:
                break
            keys.append(write.key)
            if (room := room - len(values[-1] or b"")) <= 0:
                break
        if not keys:
            return 0
        now, made = self._env.store.now, self._author.replace_registers(self._env.store, keys, values, agent)
        changes = [
            DELETE if value is None else blind_change(before, value, now)
            for (_, before), value in zip(made, values, strict=False)
        ]
        self._observer.blind_writes(agent, zip(changes, writes, map(_row, made), strict=False))
        return len(made)
