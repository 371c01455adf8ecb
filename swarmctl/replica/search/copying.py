"""Reading a store for its mirror, a page at a time. The replica goes on with its own work between two pages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from swarmctl.model.encoding.values import PAST_EVERY_KEY
from swarmctl.model.keys import tasks
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import as_of
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.keyspace.sharded_slots import both_halves, has_marker
from swarmctl.replica.search.jobs import CopyKeys, KeyPart
from swarmctl.replica.storage.store import Store
from swarmctl.replica.storage.touched import TouchedKeys

_LISTED_AT_ONCE = 500
_BYTES_PER_REGISTER, _BYTES_PER_PART = 300, 4000
"""What looking a key up counts for toward a page, so that a page of small keys takes no longer than others."""

Piece = tuple[str, bytes] | KeyPart | None
"""None for a key that is passed over, which takes time too."""


class Copier:
    """It keeps no iterator of the store's across a `yield`. What changes meanwhile is noted in `touched`."""

    def __init__(self, store: Store, may_read: Callable[[str], bool]) -> None:
        self._store = store
        self._may_read = may_read
        self.touched = TouchedKeys()
        self.stale_queues: set[str] = set()
        """Tasks are copied only for a statement that reads them."""

    def everything(self) -> Iterator[CopyKeys]:
        low = kinds.NO_KEY + "\0"
        while listed := self._listed_from(low):
            low = listed[-1][0] + "\0"
            yield from self._pages(piece for key, packed in listed for piece in self._pieces(key, packed, None))

    def changes(self) -> Iterator[CopyKeys]:
        keys, firsts = self.touched.take()
        found = ((key, self._store.lone_register(key) if self._may_read(key) else None) for key in sorted(keys))
        return self._pages(piece for key, packed in found for piece in self._pieces(key, packed, firsts.get(key, {})))

    def _listed_from(self, low: str) -> list[tuple[str, bytes | None]]:
        listed, room = [], key_view.PAGE_BYTES
        for row in islice(self._store.listing(low, PAST_EVERY_KEY), _LISTED_AT_ONCE):
            listed.append(row)
            if (room := room - len(row[1] or b"")) <= 0:
                break
        return listed

    def _pieces(self, key: str, packed: bytes | None, first_entries: Clock | None) -> Iterable[Piece]:
        if tasks.is_queue(key):
            if self._may_read(queue := tasks.queue_of(key)):
                self.stale_queues.add(queue)
        elif key != kinds.NO_KEY and self._may_read(key):
            return [(key, packed)] if packed else self._parts(key, first_entries)
        return [None]

    def _parts(self, key: str, first_entries: Clock | None) -> Iterator[KeyPart]:
        """All of its slots, but of a log's entries only those from `first_entries` on, if that is given."""
        store = self._store
        if first_entries is None:
            first_entries = dict.fromkeys(self._actors(key), 1)
        for actor, first in first_entries.items():
            yield from self._entries(key, actor, first)

        kind, low = key_view.kind_of(store, key), b""
        without = [kinds.ENTRY] if kind == "log" else []
        while True:
            slots, more = key_view.page_of(key_view.readable(store, key, low, without))
            if not more:
                break
            yield KeyPart(key, slots)
            low = key_view.just_after(slots[-1][0])
        if low and has_marker(store, key):
            slots += both_halves(store, key)  # again, for an undo may have come between the pages
        shown = {actor: next(key_view.shown_entries(store, key, actor, 0), None) for actor in self._actors(key)}
        heads = {actor: first[1].versions[0].counter for actor, first in shown.items() if first}
        yield KeyPart(key, [(at, as_of(slot, store.now)) for at, slot in slots], (), heads, kind)

    def _actors(self, key: str) -> Iterable[str]:
        return key_view.log_actors(self._store, key) if kinds.ENTRY in self._store.tags(key) else ()

    def _entries(self, key: str, actor: str, first: int) -> Iterator[KeyPart]:
        store, more = self._store, True
        while more:
            page, more = key_view.page_of(key_view.shown_entries(store, key, actor, first - 1))
            # Entries beyond a gap will show once progress reaches them, and no slot of this key need change for that.
            beyond = kinds.entry_id(actor, store.progress.get(actor, 0) + 1)
            if not more and any(store.scan(key, beyond, kinds.after_entries(actor))):
                self.touched.note(key, beyond)
            entries = [(*v[:4], v.value or b"", slot.size) for _, slot in page for v in slot.versions[:1]]
            if entries:
                first = entries[-1][1] + 1
                yield KeyPart(key, (), entries)

    def _pages(self, pieces: Iterable[Piece]) -> Iterator[CopyKeys]:
        registers, parts, size = list[Piece](), list[KeyPart](), 0
        for piece in pieces:
            if isinstance(piece, KeyPart):
                parts.append(piece)
                size += _BYTES_PER_PART + sum(slot.size for _, slot in piece.slots) + sum(it[5] for it in piece.entries)
            else:
                registers += [piece] if piece else []
                size += _BYTES_PER_REGISTER + len(piece[1] if piece else b"")
            if size >= key_view.PAGE_BYTES or (parts and self._store.is_step_full):
                yield CopyKeys(registers, parts)
                registers, parts, size = [], [], 0
        if size:
            yield CopyKeys(registers, parts)
