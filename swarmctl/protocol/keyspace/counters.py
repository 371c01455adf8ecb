"""A counter without its retired actors: reads get their sum, and a delete with such a context gets them back.

- The sum is only how the key is shown. Each retired shard stays stored, and merges as ever.
- A shard is in the sum only if its last write is under the generation's clock. One that a restored store has added to
  since is sent by itself, so no count rests on an actor having stopped.
- A delete must remove just what its read saw. The context has a digest of the shards that were summed, by which the
  replica knows that they are still the same, or refuses to guess.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, cast

from swarmctl.model.errors import Unavailable
from swarmctl.model.slots import kinds, retirement
from swarmctl.model.slots.bookkeeping import NO_TALLY, ShardTotal, deleted_tally, shard_gain, shard_tally
from swarmctl.model.slots.slot import Slot, Version, age_order
from swarmctl.protocol.keyspace.generations import Generation, generation_named, newest_generation
from swarmctl.protocol.keyspace.key_view import tagged
from swarmctl.protocol.runtime.memos import Memo
from swarmctl.protocol.runtime.storage import SlotStore


class _Shard(NamedTuple):
    actor: str
    tally: ShardTotal
    deleted: ShardTotal
    gain: int | float
    version: Version

    @property
    def is_live(self) -> bool:
        return self.tally.counter > self.deleted.counter

    def is_in(self, generation: Generation) -> bool:
        return self.tally.counter <= generation.clock.get(self.actor, 0)


class _Sum(NamedTuple):
    generation: Generation
    stand_ins: dict[bytes, Slot] | None
    """None if too few of the shards are retired."""
    others: list[bytes]
    """The ids of the other actors' shards and zeros."""


def summed_up_shards(store: SlotStore, key: str) -> list[tuple[bytes, Slot]] | None:
    """In place of all its shards and zeros, for a key that is read in one step. None if that would save nothing."""
    if (
        kinds.SHARD not in (tags := store.tags(key)) or kinds.ENTRY in tags
    ):  # a key has one memo, and that of its entries comes first
        return None
    if not (generation := newest_generation(store)):
        return None
    known = cast("_Sum | None", memo.value if (memo := store.memos.get(key)) else None)
    if type(known) is not _Sum or known.generation is not generation:
        known = _add_up(store, key, generation)
    if known.stand_ins is None:
        return None
    others = [(slot_id, slot) for slot_id in known.others if (slot := store.get(key, slot_id)).versions]
    return [*known.stand_ins.items(), *others]


def spelt_out_tallies(store: SlotStore, key: str, tallies: dict[str, ShardTotal]) -> tuple[dict[str, ShardTotal], bool]:
    """With the retired shards in place of their stand-ins; and whether those are just as the read found them."""
    listed = {actor: tally for actor, tally in tallies.items() if not retirement.is_generation(actor)}
    if len(listed) == len(tallies):
        return tallies, True
    name = retirement.generation_in(stand_in := min(tallies.keys() - listed))
    generation = generation_named(store, name)
    retired = [each for each in _shards(store, key) if each.actor in generation.clock and each.actor not in listed]
    live = [each for each in retired if each.is_live and each.is_in(generation)]
    if _digest_of(live) == tallies[stand_in].counter:
        return listed | {each.actor: each.tally for each in live}, True
    if not all(each.is_in(generation) for each in retired):  # one has moved on, and its total as read is gone
        raise Unavailable(
            f"A store that was put back has added to {key!r} since it was read, and the context can't tell that from "
            "what it saw. Nothing was written. Read the key again."
        )
    return listed | {each.actor: each.tally for each in retired}, False


def _add_up(store: SlotStore, key: str, generation: Generation) -> _Sum:
    shards = list(_shards(store, key))
    retired = [each for each in shards if each.is_in(generation)]
    others = [kinds.named(tag, it.actor) for tag in kinds.TAGS["counter"] for it in shards if not it.is_in(generation)]
    if len(retired) < retirement.WORTH_NAMING:
        known = _Sum(generation, None, [])
    else:
        live = [each for each in retired if each.is_live]
        gains = [each.gain for each in live]
        last = max([each.version for each in live or retired], key=age_order)
        known = _Sum(generation, retirement.shards_standing_for(generation.name, gains, _digest_of(live), last), others)
    despite = (*others, kinds.REGISTER, kinds.MARKER, kinds.LEASE)
    store.memos.keep(key, Memo(known, despite, 2 + len(others) // 2))
    return known


def _shards(store: SlotStore, key: str) -> Iterator[_Shard]:
    zeros = {slot_id[1:]: deleted_tally(slot) for slot_id, slot in tagged(store, key, kinds.ZERO)}
    for slot_id, slot in tagged(store, key, kinds.SHARD):
        deleted = zeros.get(slot_id[1:], NO_TALLY)
        yield _Shard(kinds.name_of(slot_id), shard_tally(slot), deleted, shard_gain(slot, deleted), slot.versions[-1])


def _digest_of(shards: list[_Shard]) -> int:
    return retirement.digest_of([(each.actor, each.tally.counter, each.deleted.counter) for each in shards])
