"""Issuing dots. Every slot that this replica writes goes through here, and gets a dot of its own.

- No dot is issued twice, since two values under one dot would never converge. The counter is the store's own progress,
  which is committed with the slot. A store that may be an old copy can't know its last counter, and takes a new actor.
- An actor's counters have no gaps, so one number says which of its writes a replica holds.
- An actor's times never decrease, so a log's entries are in the same order by counter and by time.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from swarmctl.model import limits
from swarmctl.model.errors import InvalidInput, LimitExceeded
from swarmctl.model.keys.context import Seen
from swarmctl.model.slots import kinds
from swarmctl.model.slots.blocks import StoredRegisters, block_of
from swarmctl.model.slots.clock import Clock, actor_name, is_provisional
from swarmctl.model.slots.rows import Row, row_of
from swarmctl.model.slots.slot import EMPTY, Slot, Version, survivors, written
from swarmctl.model.swarm.status import CLOCK_TOLERANCE
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.keyspace.collected import Collected
from swarmctl.protocol.keyspace.pruning import Pruner
from swarmctl.protocol.keyspace.sharded_slots import note_marker
from swarmctl.protocol.runtime.environment import EditEnvironment
from swarmctl.protocol.runtime.storage import Storage


class Author:
    def __init__(
        self,
        env: EditEnvironment,
        pruner: Pruner | None,
        collected: Collected,
        feed: ChangeFeed | None,
        between_steps: Callable[[], Awaitable[None]],
    ) -> None:
        """A draft has no pruner and no feed. They hear of its slots when those are decided, and merged."""
        self._env = env
        self._store = env.store
        self._pruner = pruner
        self._collected = collected
        self._feed = feed
        self.issued = 0
        """Dots, since the node started."""
        self.between_steps = between_steps
        """Work that writes very many slots awaits this, in place of a bare `sleep`."""
        if env.store.provenance != "unbroken":
            self.end_actor()

    def actor(self) -> str:
        """Who the next write is by. Its `progress` is its last counter."""
        state, time = self._store.state, self._env.time
        actor = state.actor
        # An actor's times never decrease. After a step back, a new one keeps our writes out of the future.
        if actor is None or state.last_time > time.now + CLOCK_TOLERANCE or is_provisional(actor) == time.is_sure:
            actor = actor_name(self._env.name, self._env.random.getrandbits(48), provisional=not time.is_sure)
            state.actor, state.last_time = actor, 0.0
        return actor

    def end_actor(self) -> None:
        self._store.state.actor = None

    def replace(
        self,
        key: str,
        slot_id: bytes,
        value: bytes | None,
        writer: str,
        seen: Seen | None = None,
        expires: float | None = None,
    ) -> Version:
        """Replace what `seen` covers; without it, all that the slot holds."""
        slot = self._store.get(key, slot_id)
        if seen is None:
            depth = slot.depth + 1 if slot.versions else self._first_depth(slot_id)
            return self.write(key, slot_id, slot, value, writer, depth, expires=expires)
        self.check(key, slot, value, seen)
        depth = seen.depth + 1 if seen.depth else min(self._first_depth(slot_id), slot.depth or 2**62)
        return self.write(key, slot_id, slot, value, writer, depth, seen.clock, survivors(slot, seen.clock), expires)

    def replace_registers(
        self, store: Storage, keys: Sequence[str], values: Sequence[bytes | None], writer: str
    ) -> list[tuple[Row, Slot]]:
        """As `replace` with nothing `seen`, for as many of the first keys as are plain registers or new.

        Returns their rows, each with the slot that it replaced. Only the `store` itself takes rows, and no draft.
        """
        if not (slots := store.registers_to_replace(keys)):
            return []
        actor, time, collected = self.actor(), self._stamp(), self._collected
        counter, first_depth, changes = store.progress.get(actor, 0), self._first_depth(kinds.REGISTER), []
        for key, value, before in zip(keys, values, slots, strict=False):
            counter += 1
            depth = first_depth if before is EMPTY else before.depth + 1
            slot = written(before, tuple.__new__(Version, (actor, counter, time, writer, depth, value, None)))
            if collected.shed:
                slot = collected.without_shed(key, kinds.REGISTER, before, slot)
            changes.append((row_of(key, kinds.REGISTER, slot), before))
        store.issue_rows(changes, actor, counter)
        self._note_replaced(keys[: len(changes)])
        return changes

    def replace_in_block(
        self, store: Storage, keys: Sequence[str], values: Sequence[bytes | None], writer: str, before: StoredRegisters
    ) -> list[int]:
        """The same for all of these keys, as the store has just given them. Returns the depth of each write."""
        actor = self.actor()
        counter, depth = store.progress.get(actor, 0) + 1, self._first_depth(kinds.REGISTER)
        block, depths = block_of(Version(actor, counter, self._stamp(), writer, depth, None), keys, values, before)
        store.issue_block(block, before.ids)
        self._note_replaced(keys)
        return depths

    def _note_replaced(self, keys: Sequence[str]) -> None:
        self.issued += len(keys)
        self._env.counters["chained_writes"] += len(keys)
        self._env.counters["depth_gained"] += len(keys)
        if self._feed and self._feed.is_watched:
            for key in keys:
                self._feed.note(key)

    def _first_depth(self, slot_id: bytes) -> int:
        """An empty slot may be a collected one, so its depth goes on from past any that it can have had.

        Conflicts are counted as writes less the depth gained. From 1 again, every write would seem to be a conflict.
        """
        return self._collected.total + 1 if slot_id[:1] in kinds.CHAINED else 1

    def check(self, key: str, slot: Slot, value: bytes | None, seen: Seen) -> None:
        actor = self.actor()
        if seen.clock.get(actor, 0) > self._store.progress.get(actor, 0):
            raise InvalidInput(f"The context names a write to {key!r} that was never made. Read the key again.")
        siblings = survivors(slot, seen.clock)
        if value is not None and siblings and len(siblings) == len(slot.live):
            size = len(value) + sum(len(sibling.value or b"") for sibling in siblings)
            if len(siblings) >= limits.SIBLINGS or size > limits.SIBLING_BYTES:
                raise LimitExceeded(
                    f"{key!r} has {len(siblings)} siblings and no room for another: the limit is {limits.SIBLINGS}, "
                    f"or {limits.SIBLING_BYTES:,} bytes. Write with a fresh read's context, or `swarmctl resolve`."
                )

    def append(self, key: str, value: bytes, writer: str) -> None:
        actor = self.actor()
        slot_id = kinds.entry_id(actor, self._store.progress.get(actor, 0) + 1)
        self.write(key, slot_id, self._store.get(key, slot_id), value, writer)

    def write(
        self,
        key: str,
        slot_id: bytes,
        slot: Slot,
        value: bytes | None,
        writer: str,
        depth: int = 0,
        seen: Clock | None = None,
        siblings: Sequence[Version] = (),
        expires: float | None = None,
    ) -> Version:
        """Replace everything in `slot`, as the store has it now, but `siblings`."""
        store, actor = self._store, self.actor()
        counter = store.progress.get(actor, 0) + 1
        version = tuple.__new__(Version, (actor, counter, self._stamp(), writer, depth, value, expires))
        before, slot = slot, written(slot, version, seen, siblings)
        if self._collected.shed:
            slot = self._collected.without_shed(key, slot_id, before, slot)
        store.issue(key, slot_id, slot, actor, counter)
        self.issued += 1
        self._env.outbox.note_dot(slot_id)
        if (tag := slot_id[:1]) in kinds.CHAINED:
            self._env.counters["chained_writes"] += 1
            self._env.counters["depth_gained"] += self._collected.depth_gained(before, slot)
        elif tag == kinds.FLOOR and self._pruner:
            self._pruner.floor_changed(key, slot_id, slot)
        elif tag == kinds.TASK and self._feed:
            self._feed.note_task(key, slot_id, slot)
        elif tag == kinds.MARKER:
            note_marker(store, key)
        if self._feed and self._feed.is_watched:
            self._feed.note(key)
        return version

    def _stamp(self) -> float:
        state, time = self._store.state, self._env.time.next_stamp()
        if time > state.last_time:
            state.last_time = time
        return state.last_time
