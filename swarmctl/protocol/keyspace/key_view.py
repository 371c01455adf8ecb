"""Looking at one key in the store: what kinds it is, and what a reader may see of it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from swarmctl.model.keys.sharding import fits
from swarmctl.model.limits import KIB
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import Marker, deleted_tally, floor_in, marker_in, shard_tally
from swarmctl.model.slots.cleared import cleared_in, masked
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot, as_of
from swarmctl.protocol.runtime.storage import SlotStore

PAGE_BYTES = 512 * KIB
"""Filling a page takes some tens of milliseconds, during which the replica does nothing else."""
PAGE_SLOTS = 1000
"""Between replicas. Storing a slot takes some 60 microseconds, however small it is."""
FEW_MEMBERS = 500
"""As many as one step may check or erase. Each costs far more than sending one does."""

T = TypeVar("T")


def page_of(items: Iterable[tuple[T, Slot]]) -> tuple[list[tuple[T, Slot]], bool]:
    """The first of them that fill a page, and whether there may be more."""
    page, room = [], PAGE_BYTES
    for item in items:
        page.append(item)
        room -= item[1].size
        if room <= 0:
            return page, True
    return page, False


def marker_of(store: SlotStore, key: str) -> Marker | None:
    return marker_in(store.get(key, kinds.MARKER)) if kinds.MARKER in store.tags(key) else None


def tagged(store: SlotStore, key: str, tag: bytes) -> Iterator[tuple[bytes, Slot]]:
    return store.scan(key, tag, kinds.after_tag(tag))


def holds(store: SlotStore, key: str, kind: str) -> bool:
    """Whether the key has anything of this kind that is not deleted."""
    tag = kinds.TAGS[kind][0]
    if tag not in store.tags(key):
        return False
    if kind == "register":
        return bool(as_of(store.get(key, tag), store.now).live)
    if kind == "log":
        return any(_all_shown(store, key, tag))
    if kind == "counter":
        return any(
            shard_tally(shard).counter > deleted_tally(store.get(key, kinds.ZERO + slot_id[1:])).counter
            for slot_id, shard in store.live(key, tag)
        )
    clock = cleared(store, key, tag)
    # Proving that every member of a large key is cleared would take too long. So it counts as held until its tombstones
    # are written, just as it would if the delete had not arrived yet.
    members = enumerate(_unexpired(store, key, tag))
    return any(number >= FEW_MEMBERS or masked(slot, clock).live for number, (_, slot) in members)


def cleared(store: SlotStore, key: str, tag: bytes) -> Clock:
    """The key's members with this tag are deleted under this clock."""
    return cleared_in(store.get(key, kinds.CLEARED + tag)) if kinds.CLEARED in store.tags(key) else {}


def takes_patch(store: SlotStore, key: str, kind: str) -> bool:
    """Whether the key is sharded as this kind, or is a map that never was a register."""
    marker = marker_of(store, key)
    return marker.kind == kind if marker and marker.active else kind == "map" == kind_of(store, key)


def kind_of(store: SlotStore, key: str) -> str | None:
    """As a read would give it."""
    marker = marker_of(store, key)
    if marker and (holds(store, key, "register") or holds(store, key, marker.kind)):
        return marker.kind if marker.active else "register"
    return next((kind for kind in kinds.KINDS if holds(store, key, kind)), None)


def is_mixed(store: SlotStore, key: str) -> bool:
    """Whether a read would have `other_kinds`."""
    held = {kind for kind in kinds.KINDS if holds(store, key, kind)}
    if (marker := marker_of(store, key)) and {"register", marker.kind} <= held:
        return len(held) > 2 or not all(fits(marker.kind, each) for each in store.get(key, kinds.REGISTER).live)
    return len(held) > 1


def log_actors(store: SlotStore, key: str) -> Iterator[str]:
    low = kinds.ENTRY
    while first := next(store.scan(key, low, kinds.after_tag(kinds.ENTRY)), None):
        actor = first[1].versions[0].actor
        yield actor
        low = kinds.after_entries(actor)


def log_tails(store: SlotStore, key: str) -> Clock:
    """For each actor with entries to show, a counter at or past the last of them and before any to come."""
    shown = [actor for actor in log_actors(store, key) if any(shown_entries(store, key, actor, 0))]
    return {actor: store.progress[actor] for actor in shown}


def last_entries(store: SlotStore, key: str) -> Clock:
    """For each actor with entries to show, the counter of its last."""
    tails = log_tails(store, key) if kinds.ENTRY in store.tags(key) else {}
    backwards = [store.entries_before(key, kinds.entry_id(it, 0), kinds.entry_id(it, tails[it] + 1)) for it in tails]
    return dict(next(entries)[1].versions[0][:2] for entries in backwards)


def counter_slots(store: SlotStore, key: str) -> list[tuple[bytes, Slot]]:
    return [item for tag in kinds.TAGS["counter"] if tag in store.tags(key) for item in tagged(store, key, tag)]


def entries_of(store: SlotStore, key: str, actor: str, after: int) -> Iterator[tuple[bytes, Slot]]:
    """An entry counts only once progress reaches it, for only then are all those before it here."""
    end = store.progress.get(actor, 0) + 1
    return store.scan(key, kinds.entry_id(actor, after + 1), kinds.entry_id(actor, end))


def shown_entries(store: SlotStore, key: str, actor: str, after: int) -> Iterator[tuple[bytes, Slot]]:
    return entries_of(store, key, actor, max(after, hidden_through(store, key, actor)))


def hidden_through(store: SlotStore, key: str, actor: str) -> int:
    if kinds.FLOOR not in store.tags(key):
        return 0
    return floor_in(store.get(key, kinds.named(kinds.FLOOR, actor))).hidden


def readable(
    store: SlotStore, key: str, low: bytes = b"", without: Collection[bytes] = ()
) -> Iterator[tuple[bytes, Slot]]:
    """The slots from `low` on that a read folds, except tags in `without`. Floors are applied here, and not sent."""
    for tag in sorted(store.tags(key)):
        if tag < low[:1] or tag in (kinds.SUMMARY, kinds.FLOOR) or tag in without:
            continue
        if tag in _SINGLE_SLOTS:
            if tag >= low:
                yield tag, as_of(store.get(key, tag), store.now)
        elif tag in kinds.REPLACEABLE:
            yield from _unexpired(store, key, tag, low)
        elif tag == kinds.ENTRY:
            yield from _all_shown(store, key, max(low, tag))
        else:
            yield from store.scan(key, max(low, tag), kinds.after_tag(tag))


def in_pages(store: SlotStore, key: str, tags: Collection[bytes]) -> Iterator[list[tuple[bytes, Slot]]]:
    """The readable slots with these tags, a few at a time. Other work may come in between two pages."""
    low = b""
    while page := page_of(islice(readable(store, key, low, store.tags(key).difference(tags)), FEW_MEMBERS))[0]:
        yield page
        low = just_after(page[-1][0])


def just_after(slot_id: bytes) -> bytes:
    return slot_id + b"\0"


_SINGLE_SLOTS = {kinds.MARKER, kinds.REGISTER, kinds.LEASE}


def _unexpired(store: SlotStore, key: str, tag: bytes, low: bytes = b"") -> Iterator[tuple[bytes, Slot]]:
    for slot_id, slot in store.live(key, tag, low):
        if (shown := as_of(slot, store.now)) is slot or shown.live:
            yield slot_id, shown


def _all_shown(store: SlotStore, key: str, low: bytes) -> Iterator[tuple[bytes, Slot]]:
    """In one scan, which starts afresh only to skip what is not to be shown."""
    actor, hidden, last = "", 0, 0
    while True:
        for slot_id, slot in store.scan(key, low, kinds.after_tag(kinds.ENTRY)):
            entry = slot.versions[0]
            if entry.actor != actor:
                actor = entry.actor
                hidden, last = hidden_through(store, key, actor), store.progress.get(actor, 0)
            if not hidden < entry.counter <= last:
                low = kinds.entry_id(actor, hidden + 1) if entry.counter <= hidden else kinds.after_entries(actor)
                break
            yield slot_id, slot
        else:
            return


def dots_of(store: SlotStore, key: str) -> Clock:
    """Covers the plain writes to the key that the store holds. For a key of many slots, it is simply all progress."""
    if not (tags := store.tags(key) - {kinds.LEASE}) <= {kinds.MARKER, kinds.REGISTER}:
        return store.progress
    dots: Clock = {}
    for tag in sorted(tags):
        for each in store.get(key, tag).versions:
            dots[each.actor] = max(each.counter, dots.get(each.actor, 0))
    return dots
