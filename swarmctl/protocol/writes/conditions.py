"""Whether a key is still as a client read it: the one test behind `update`, `if_match` and `if_absent`.

A key is unchanged if it shows the very versions that the read did. Tombstones don't count, since they come and go
with no write of a user's: an expired value may get one from each replica, and collection takes them away. So the test
has two halves. Each value that is here must have been seen, and as many must be here as were seen.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from swarmctl.model.keys.context import UNSEEN, Context, Seen, context_of
from swarmctl.model.keys.write import Write
from swarmctl.model.slots import kinds
from swarmctl.model.slots.cleared import masked
from swarmctl.model.slots.slot import Slot, as_of
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.keyspace.deletes import spelt_out
from swarmctl.protocol.keyspace.generations import with_retired
from swarmctl.protocol.runtime.storage import Storage

_PLAIN_REGISTER = {kinds.REGISTER, kinds.LEASE}


def holds(store: Storage, write: Write, writer: str) -> Iterator[bool]:
    """Yields whether the write's condition holds so far, after each few members. It holds if all are True."""
    assert write.context is not None
    key, context = write.key, with_retired(store, write.context)
    if write.is_patch and not key_view.takes_patch(store, key, context.folded or "map"):
        yield False
    elif (slot_ids := checked_slots(store, write, writer)) is not None:
        yield all(_is_unchanged(store, key, slot_id, context) for slot_id in slot_ids)
    else:
        yield from _is_as_read(store, key, context)


def checked_slots(store: Storage, write: Write, writer: str) -> list[bytes] | None:
    """Those that the condition is about, or None if it is about all of the key.

    Writers of different fields of a map must not turn each other back. `update` can allow that, because it reads a map
    fresh: what it did not see was written while it ran. With `if_match` it takes a key that was sharded for this.
    """
    if write.op == "put_own":
        return [kinds.named(kinds.ROW, writer)]
    fields = write.change.fields if write.change else ()
    is_sharded = write.context is not None and write.context.folded == "map"
    if write.is_patch or (fields and is_sharded and key_view.takes_patch(store, write.key, "map")):
        return [kinds.REGISTER, *(kinds.named(kinds.FIELD, name) for name in fields)]  # fields are read on top of it
    return None


def _is_as_read(store: Storage, key: str, context: Context) -> Iterator[bool]:
    if store.tags(key) <= _PLAIN_REGISTER and context.slots.keys() <= _PLAIN_REGISTER and not any(context[1:]):
        yield _is_unchanged(store, key, kinds.REGISTER, context)
        return
    context, are_retired_same = spelt_out(store, key, context)
    tallies = context_of(dict(key_view.counter_slots(store, key))).tallies
    yield are_retired_same and (tallies, key_view.last_entries(store, key)) == (context.tallies, context.tails)
    listed = iter(context.slots)
    while page := list(islice(listed, key_view.FEW_MEMBERS)):
        yield all(_is_unchanged(store, key, slot_id, context) for slot_id in page)
    unlisted = 0
    for members in key_view.in_pages(store, key, kinds.REPLACEABLE):
        others = [(at, _shown(store, key, at, slot)) for at, slot in members if at not in context.slots]
        unlisted += sum(len(slot.live) for _, slot in others)
        yield all(_were_all_seen(slot, context.of_slot(at, slot)) for at, slot in others)
    yield unlisted == (context.others.values if context.others else 0)


def _is_unchanged(store: Storage, key: str, slot_id: bytes, context: Context) -> bool:
    slot = _shown(store, key, slot_id, store.get(key, slot_id))
    seen = context.of_slot(slot_id, slot) if context.others else context.slots.get(slot_id, UNSEEN)
    if not _were_all_seen(slot, seen):
        return False
    if len(slot.live) >= seen.values:
        return True
    # A value is missing. That is no change only if it is yet to arrive, and no delete is here that the read missed.
    is_behind = any(n > max(slot.clock.get(actor, 0), store.progress.get(actor, 0)) for actor, n in seen.clock.items())
    return is_behind and all(version.is_covered_by(seen.clock) for version in slot.versions)


def _were_all_seen(slot: Slot, seen: Seen) -> bool:
    return all(version.is_covered_by(seen.clock) for version in slot.live)


def _shown(store: Storage, key: str, slot_id: bytes, slot: Slot) -> Slot:
    return masked(as_of(slot, store.now), key_view.cleared(store, key, slot_id[:1]))
