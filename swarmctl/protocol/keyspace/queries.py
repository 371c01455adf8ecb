"""The reads of the store: each is a request, with the code that answers it.

They come a page at a time, and clients fold the slots themselves, so a key may be of any size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from hashlib import blake2b
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from swarmctl.model import limits
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.packing import pack
from swarmctl.model.encoding.values import Key
from swarmctl.model.errors import Unavailable, WrongKind
from swarmctl.model.keys import context
from swarmctl.model.keys.read import KeyInfo
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import CheckedClock, CheckedCounter, CheckedTime, join
from swarmctl.model.slots.slot import Slot, Version, as_of
from swarmctl.model.swarm.config import HOURLY_COUNT, QuorumSize
from swarmctl.protocol.keyspace import counters, key_view, log_base, logs
from swarmctl.protocol.keyspace.generations import stand_in_for
from swarmctl.protocol.keyspace.sharded_slots import both_halves, has_marker
from swarmctl.protocol.wire.requests import Request

if TYPE_CHECKING:  # every agent loads this module, and needs none of a replica's parts
    from swarmctl.protocol.runtime.environment import Environment
    from swarmctl.protocol.runtime.storage import Storage

KEYS_PER_PAGE = 1000
FRESH = "fresh"
"""For `r`: ask a majority of the deciders."""
_PAST_EVERY_KEY = "\U0010ffff" * limits.KEY_BYTES
AS_IT_IS = 0
"""For `r`: ask no other replica, even if this store is still filling. It is for inspection, and for later pages."""
_ONLY_A_REGISTER = {kinds.REGISTER}
_READ_WITH_PROGRESS = (kinds.ENTRY, *kinds.MEMBERS)

R = TypeVar("R", covariant=True)


@frozen
class Query(Request[R]):
    weight = 4.0
    r: QuorumSize | None

    def answer(self, env: Environment) -> R:
        """Called once the store holds what `r` replicas do. What it shows is committed before the reply leaves."""
        raise WrongKind("That is no read.")


class SlotPage(NamedTuple):
    slots: list[tuple[bytes, Slot]]
    bookmark: bytes | None
    """Where the next page starts, if there is one."""
    progress: CheckedClock | None = None
    """The store's, for the key's actors at least, with the first page of a large set or map."""


@frozen
class ReadKey(Query[SlotPage]):
    """The slots that a read folds."""

    key: Key
    bookmark: bytes | None = None

    def shows_only_slots(self, env: Environment) -> bool:
        """The others depend on the store's progress too."""
        return self.bookmark is None and env.store.tags(self.key).isdisjoint(_READ_WITH_PROGRESS)

    def answer(self, env: Environment) -> SlotPage:
        store, low = env.store, _place_of(env, self.key, self.bookmark)
        env.counters["reads"] += not low
        if not low and store.tags(self.key) == _ONLY_A_REGISTER:  # most keys
            return SlotPage([(kinds.REGISTER, as_of(store.get(self.key, kinds.REGISTER), store.now))], None)
        page, more = _readable_page(store, self.key, low)
        if low and not more and has_marker(store, self.key):
            page += both_halves(store, self.key)  # again, for an undo may have come between the pages
        found = _bookmarked(store, page, more)
        if low:
            return found
        stand_in = logs.stand_in_for_tails(store, self.key)
        is_large = (more or len(page) > context.MOST_LISTED) and not store.tags(self.key).isdisjoint(kinds.MEMBERS)
        if is_large and not store.state.mending:
            actors = store.progress if more else {actor: None for _, slot in page for actor in slot.clock}
            found = found._replace(progress={actor: store.progress.get(actor, 0) for actor in actors})
            stand_in = stand_in or stand_in_for(store, actors)
        return found._replace(slots=[stand_in, *page]) if stand_in else found


@frozen
class ReadKeys(Query[list[SlotPage]]):
    """The first page of as many of the keys as fit."""

    keys: Sequence[Key]

    def answer(self, env: Environment) -> list[SlotPage]:
        pages, room = [], key_view.PAGE_BYTES
        for key in self.keys[:KEYS_PER_PAGE]:
            pages.append(page := ReadKey(self.r, key).answer(env))
            if (room := room - sum(slot.size for _, slot in page.slots)) <= 0:
                break
        return pages


@frozen
class ReadSlots(Query[SlotPage]):
    """All that is stored of a key, hidden entries and summaries too."""

    key: Key
    bookmark: bytes | None = None

    def answer(self, env: Environment) -> SlotPage:
        return _stored(env.store, self.key, _place_of(env, self.key, self.bookmark))


class KeyPage(NamedTuple):
    keys: list[KeyInfo]
    rest: str | None
    """The key to go on after. Keys deleted lately take room, so a page may be empty."""


@frozen
class ListKeys(Query[KeyPage]):
    weight = 1.0
    prefix: str
    after: str
    limit: CheckedCounter
    reverse: bool = False

    def answer(self, env: Environment) -> KeyPage:
        limit = min(self.limit, KEYS_PER_PAGE)
        if self.reverse:
            end = self.prefix + _PAST_EVERY_KEY
            stored = env.store.live_keys_before(min(self.after or end, end))
        else:
            stored = env.store.live_keys(max(self.prefix, self.after + "\0"))
        examined = list(islice(takewhile(lambda key: key and key.startswith(self.prefix), stored), limit))
        live = [KeyInfo(key, kind) for key in examined if (kind := key_view.kind_of(env.store, key))]
        return KeyPage(live, examined[-1] if examined and len(examined) == limit else None)


class EntryPage(NamedTuple):
    entries: list[Version]
    more: bool
    passed: CheckedClock
    """The cursor after these entries, or for the last ones, at the log's end."""


@frozen
class ReadEntries(Query[EntryPage]):
    key: Key
    after: CheckedClock
    limit: CheckedCounter
    since: CheckedTime | None = None

    def answer(self, env: Environment) -> EntryPage:
        store, key, start = env.store, self.key, self.after
        _check_is_log(store, key)
        items = log_base.items_after(store, key, start)
        if items and items[0].time < (self.since or 0):
            start = {log_base.ACTOR: items[-1].counter}
        elif items:
            page = items[: self.limit]
            more = len(items) > len(page) or bool(logs.end_of(store, key))
            return EntryPage(page, more, {log_base.ACTOR: page[-1].counter} if page else start)
        if self.since is not None:
            start = logs.abridged(store, key, join(start, logs.position_at(store, key, self.since)))
        entries, more = logs.entries_after(store, key, start, self.limit)
        return EntryPage(entries, more, logs.abridged(store, key, start | {it.actor: it.counter for it in entries}))


@frozen
class ReadLastEntries(Query[EntryPage]):
    """Newest first."""

    key: Key
    after: CheckedClock
    limit: CheckedCounter
    since: CheckedTime | None
    through: CheckedClock | None
    """None for the log's end."""

    def answer(self, env: Environment) -> EntryPage:
        store, key, through = env.store, self.key, self.through
        _check_is_log(store, key)
        if through is None:
            through = logs.abridged(store, key, join(self.after, logs.end_of(store, key)))
        entries, more = logs.last_entries(store, key, self.after, through, self.since, self.limit)
        if not more and (items := log_base.items_after(store, key, self.after)):
            through = {log_base.ACTOR: items[-1].counter} | through
            if items[0].time >= (self.since or 0):
                entries += [item for item in reversed(items) if item.is_covered_by(through)]
        return EntryPage(entries[: self.limit], more or len(entries) > self.limit, through)


class LogTail(NamedTuple):
    bookkeeping: list[tuple[bytes, Slot]]
    """The key's other slots."""
    heads: CheckedClock
    """Each actor's first entry."""
    entries: list[Version]
    more: bool


@frozen
class ReadLogTail(Query[LogTail | None]):
    """What one who has read a log needs to bring that up to date. None if it is no cheaper than the whole."""

    key: Key
    after: CheckedClock

    def answer(self, env: Environment) -> LogTail | None:
        store, key = env.store, self.key
        others, more = key_view.page_of(key_view.readable(store, key, without=[kinds.ENTRY]))
        if more:
            return None
        return LogTail(others, logs.heads_of(store, key), *logs.entries_after(store, key, self.after, KEYS_PER_PAGE))


class Summaries(NamedTuple):
    rules: list[str]
    """Those that apply now."""
    page: SlotPage
    """Of the summaries of all rules. `ReadSlots` goes on from it."""


@frozen
class ReadSummaries(Query[Summaries]):
    key: Key

    def answer(self, env: Environment) -> Summaries:
        _check_is_log(env.store, self.key)
        rules = [rule.id for rule in env.config.rules_for(self.key) or [HOURLY_COUNT]]
        return Summaries(rules, _stored(env.store, self.key, kinds.SUMMARY))


async def digest_of(env: Environment, key: str) -> str:
    digest, bookmark = blake2b(digest_size=12), None
    while True:
        slots, bookmark, _ = ReadSlots(AS_IT_IS, key, bookmark).answer(env)
        for slot in slots:
            digest.update(pack(slot))
        if bookmark is None:
            return digest.hexdigest()
        await env.scheduler.sleep()


def _stored(store: Storage, key: str, low: bytes) -> SlotPage:
    return _bookmarked(store, *key_view.page_of(store.scan(key, low, kinds.END)))


def _readable_page(store: Storage, key: str, low: bytes) -> tuple[list[tuple[bytes, Slot]], bool]:
    # A sum can't go with later pages: they may bring a register that has taken some of its shards in.
    if not low and (shards := counters.summed_up_shards(store, key)) is not None:
        page, more = _full_page(chain(shards, key_view.readable(store, key, without=kinds.TAGS["counter"])))
        if not more:
            return page, False
    return _full_page(key_view.readable(store, key, low))


def _full_page(slots: Iterator[tuple[bytes, Slot]]) -> tuple[list[tuple[bytes, Slot]], bool]:
    page, more = key_view.page_of(slots)
    return page, more and any(slots)  # or each reader of one large value would hold it through a second request


def _check_is_log(store: Storage, key: str) -> None:
    if store.tags(key).isdisjoint(kinds.TAGS["log"]) and (kind := key_view.kind_of(store, key)) not in (None, "log"):
        raise WrongKind(f"{key!r} is a {kind}, not a log. Read it with `get`.")


def _bookmarked(store: Storage, slots: list[tuple[bytes, Slot]], more: bool) -> SlotPage:
    return SlotPage(slots, key_view.just_after(slots[-1][0]) + store.state.lineage if more else None)


def _place_of(env: Environment, key: str, bookmark: bytes | None) -> bytes:
    """Only the store that gave the first page can give the others: its successor may have lost them."""
    if bookmark is None:
        return b""
    if not bookmark.endswith(lineage := env.store.state.lineage):
        raise Unavailable(f"{env.name} was rebooted or lost its store while {key!r} was read. Read it again.")
    return bookmark[: -len(lineage)]
