"""Blind puts and deletes of registers, which most writes are. A run of them is looked up and stored together."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter

from swarmctl.model.encoding.values import check_encoded, decode
from swarmctl.model.errors import SwarmError
from swarmctl.model.keys import sharding
from swarmctl.model.keys.sharding import CREATE, DELETE, Change
from swarmctl.model.keys.write import Write
from swarmctl.model.slots.slot import EMPTY, Slot, as_of, unpacked
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.keyspace.key_view import PAGE_BYTES
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.requests import DeletesOf
from swarmctl.protocol.writes.edit import Observer

_AT_ONCE = 256
"""A run may end at any key, and what was looked up beyond that is wasted."""
_FEWEST_IN_BLOCK = 1500
"""A block goes straight into the tables. Fewer rows are cheaper in the journal, where they wait for others."""
_LARGEST_COMPARED = 4096
"""A value is compared with the one that it replaces, for the advice, only when that is cheap."""
_options = itemgetter(*[n for n, name in enumerate(Write._fields) if name not in ("key", "w", "value", "seconds")])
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
        self._until_next_block = 0
        """After keys that made no block, so many writes go without trying, since a try costs a look at each key."""

    def make(self, agent: str, writes: Sequence[Write]) -> int:
        """As many of the first as are such writes, with one `w`. `Edits` makes or refuses the one that ends the run."""
        may_be_block = len(writes) >= _FEWEST_IN_BLOCK and self._until_next_block <= 0
        keys, values = self._run_of(writes if may_be_block else writes[:_AT_ONCE])
        if not keys:
            return 0
        if may_be_block and (count := self._make_block(agent, writes, keys, values)):
            return count
        store = self._env.store
        made = self._author.replace_registers(store, keys[:_AT_ONCE], values, agent)
        changes = [
            DELETE if value is None else blind_change(before, value, store.now)
            for (_, before), value in zip(made, values, strict=False)
        ]
        self._observer.blind_writes(agent, writes, keys, changes, [row.depth for row, _ in made])
        self._until_next_block -= len(made)
        return len(made)

    def _run_of(self, writes: Sequence[Write]) -> tuple[list[str], list[bytes | None]]:
        if type(writes) is DeletesOf:  # a rule to shard a key bears only on its puts
            return list(writes.keys), [None] * len(writes)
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
        return keys, values

    def _make_block(self, agent: str, writes: Sequence[Write], keys: list[str], values: list[bytes | None]) -> int:
        """Of as many of the first as are fit for one. Returns 0 if those are too few, or if a key comes twice."""
        store, can_be_one = self._env.store, len(keys) >= _FEWEST_IN_BLOCK and len(set(keys)) == len(keys)
        before = store.registers_for_block(keys, _FEWEST_IN_BLOCK) if can_be_one else None
        if before is None:
            self._until_next_block = len(keys)
            return 0
        count = len(before.ids)
        depths = self._author.replace_in_block(store, keys[:count], values[:count], agent, before)
        changes = [
            DELETE if value is None else blind_change(unpacked(body) if number else EMPTY, value, store.now)
            for number, body, value in zip(before.ids, before.bodies, values, strict=False)
        ]
        self._observer.blind_writes(agent, writes, keys, changes, depths)
        return count
