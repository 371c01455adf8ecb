"""What the store has to say to each read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from swarmctl.model.encoding.values import PAST_EVERY_KEY
from swarmctl.model.errors import Unavailable, WrongKind
from swarmctl.model.keys import context
from swarmctl.model.limits import KEY_BYTES
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import join
from swarmctl.model.slots.slot import Slot, as_of
from swarmctl.model.swarm.config import HOURLY_COUNT
from swarmctl.protocol.keyspace import counters, key_view, log_base, logs
from swarmctl.protocol.keyspace.generations import stand_in_for
from swarmctl.protocol.keyspace.sharded_slots import both_halves, has_marker
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.storage import Storage
from swarmctl.protocol.wire.queries import (
    KEYS_PER_PAGE,
    NAMES_PER_PAGE,
    AwaitQuorum,
    EntryPage,
    KeyPage,
    ListHeld,
    ListKeys,
    LogTail,
    ReadEntries,
    ReadKey,
    ReadKeys,
    ReadLastEntries,
    ReadLogTail,
    ReadSlots,
    ReadSummaries,
    ScanKeys,
    ScanPage,
    SlotPage,
    Summaries,
)

_LOOKED_UP_AT_ONCE = 256
_NO_SLOTS = SlotPage([], None)
_ONLY_A_REGISTER = {kinds.REGISTER}
_READ_WITH_PROGRESS = (kinds.ENTRY, *kinds.MEMBERS)


def shows_only_slots(env: Environment, query: ReadKey) -> bool:
    """The others depend on the store's progress too."""
    return query.bookmark is None and env.store.tags(query.key).isdisjoint(_READ_WITH_PROGRESS)


def read_key(env: Environment, query: ReadKey) -> SlotPage:
    store, low = env.store, _place_of(env, query.key, query.bookmark)
    env.counters["reads"] += not low
    if not low and store.tags(query.key) == _ONLY_A_REGISTER:  # most keys
        return SlotPage([(kinds.REGISTER, as_of(store.get(query.key, kinds.REGISTER), store.now))], None)
    page, more = _readable_page(store, query.key, low)
    if low and not more and has_marker(store, query.key):
        page += both_halves(store, query.key)  # again, for an undo may have come between the pages
    found = _bookmarked(store, page, more)
    if low:
        return found
    stand_in = logs.stand_in_for_tails(store, query.key)
    is_large = (more or len(page) > context.MOST_LISTED) and not store.tags(query.key).isdisjoint(kinds.MEMBERS)
    if is_large and not store.state.mending:
        actors = store.progress if more else {actor: None for _, slot in page for actor in slot.clock}
        found = found._replace(progress={actor: store.progress.get(actor, 0) for actor in actors})
        stand_in = stand_in or stand_in_for(store, actors)
    return found._replace(slots=[stand_in, *page]) if stand_in else found


def read_keys(env: Environment, query: ReadKeys) -> list[SlotPage | bytes]:
    pages, room = list[SlotPage | bytes](), key_view.PAGE_BYTES
    store, keys = env.store, query.keys[:KEYS_PER_PAGE]
    for start in range(0, len(keys), _LOOKED_UP_AT_ONCE):
        lone = store.small_lone_registers(some := keys[start : start + _LOOKED_UP_AT_ONCE])
        if len(lone) == len(some) and (size := sum(map(len, lone.values()))) < room:
            pages += map(lone.__getitem__, some)
            env.counters["reads"] += len(some)
            room -= size
            continue
        unknown = store.unknown_among([key for key in some if key not in lone])
        for key in some:
            page = _NO_SLOTS if key in unknown else lone.get(key) or store.lone_register(key)
            env.counters["reads"] += page is not None
            pages.append(page := page or read_key(env, ReadKey(query.r, key)))
            if (room := room - _size_of(page)) <= 0:
                return pages
    return pages


def list_held(env: Environment, query: ListHeld) -> list[str]:
    unknown = env.store.unknown_among(query.keys)
    return [key for key in query.keys if key not in unknown]


def read_slots(env: Environment, query: ReadSlots) -> SlotPage:
    store, low = env.store, _place_of(env, query.key, query.bookmark)
    gaps = sorted((kinds.entry_id(actor, 0), kinds.entry_id(actor, n)) for actor, n in query.entries_from.items())
    ranges = zip([b"", *(end for _, end in gaps)], [*(start for start, _ in gaps), kinds.END], strict=True)
    scans = (store.scan(query.key, max(low, start), end) for start, end in ranges if low < end)
    return _bookmarked(store, *key_view.page_of(chain.from_iterable(scans)))


def list_keys(env: Environment, query: ListKeys) -> KeyPage:
    found, key, limit, room = dict[str, str](), query.after, min(query.limit, NAMES_PER_PAGE), key_view.PAGE_BYTES
    plain = env.store.plain_names(*_range_of(query, key), query.reverse)
    while names := list(islice(plain, min(limit - len(found), room // KEY_BYTES))):  # as many as are sure to fit
        found.update(dict.fromkeys(names, "register"))
        key, room = names[-1], room - len("".join(names).encode())
    others = env.store.listing(*_range_of(query, key), query.reverse, False)
    count = len(found)
    for count, (key, is_lone) in enumerate(islice(others, limit - len(found)), len(found) + 1):
        if kind := "register" if is_lone else key_view.kind_of(env.store, key):
            found[key] = kind
        room -= len(key.encode())
        if room <= 0 or (not is_lone and (count >= KEYS_PER_PAGE or env.store.is_step_full)):
            return KeyPage(found, key)
    return KeyPage(found, key if count == limit > 0 else None)


def scan_keys(env: Environment, query: ScanKeys) -> ScanPage:
    room, lone, rest = key_view.PAGE_BYTES, 0, None
    found: dict[str, SlotPage | bytes] = {}
    for number, (key, packed) in enumerate(env.store.listing(*_range_of(query, query.after), query.reverse), 1):
        if packed:
            found[key] = packed
            room, lone = room - len(packed), lone + 1
        elif key_view.kind_of(env.store, key):
            found[key] = page = read_key(env, ReadKey(query.r, key))
            room -= _size_of(page)
        if number == KEYS_PER_PAGE or room <= 0 or (not packed and env.store.is_step_full):
            rest = key
            break
    env.counters["reads"] += lone
    return ScanPage(found, rest)


def read_entries(env: Environment, query: ReadEntries) -> EntryPage:
    store, key, start = env.store, query.key, query.after
    _check_is_log(store, key)
    items = log_base.items_after(store, key, start)
    if items and items[0].time < (query.since or 0):
        start = {log_base.ACTOR: items[-1].counter}
    elif items:
        page = list(islice(items, query.limit))
        more = len(items) > len(page) or bool(logs.end_of(store, key))
        return EntryPage(page, more, {log_base.ACTOR: page[-1].counter} if page else start)
    if query.since is not None:
        start = logs.abridged(store, key, join(start, logs.position_at(store, key, query.since)))
    entries, more = logs.entries_after(store, key, start, query.limit)
    return EntryPage(entries, more, logs.abridged(store, key, start | {it.actor: it.counter for it in entries}))


def read_last_entries(env: Environment, query: ReadLastEntries) -> EntryPage:
    store, key, through = env.store, query.key, query.through
    _check_is_log(store, key)
    if through is None:
        through = logs.abridged(store, key, join(query.after, logs.end_of(store, key)))
    entries, more = logs.last_entries(store, key, query.after, through, query.since, query.limit)
    if not more and (items := log_base.items_after(store, key, query.after)):
        through = {log_base.ACTOR: items[-1].counter} | through
        if items[0].time >= (query.since or 0):
            shown = range(min(len(items), through[log_base.ACTOR] + 1 - items[0].counter))
            entries += [items[index] for index in shown[::-1][: query.limit + 1]]
    return EntryPage(entries[: query.limit], more or len(entries) > query.limit, through)


def read_log_tail(env: Environment, query: ReadLogTail) -> LogTail | None:
    store, key = env.store, query.key
    others, more = key_view.page_of(key_view.readable(store, key, without=[kinds.ENTRY]))
    if more:
        return None
    return LogTail(others, logs.heads_of(store, key), *logs.entries_after(store, key, query.after, KEYS_PER_PAGE))


def read_summaries(env: Environment, query: ReadSummaries) -> Summaries:
    _check_is_log(env.store, query.key)
    rules = [rule.id for rule in env.config.rules_for(query.key) or [HOURLY_COUNT]]
    return Summaries(rules, _stored(env.store, query.key, kinds.SUMMARY))


ANSWERS: dict[type, Callable[[Environment, Any], object]] = {
    AwaitQuorum: lambda env, query: None,
    ReadKey: read_key,
    ReadKeys: read_keys,
    ListHeld: list_held,
    ReadSlots: read_slots,
    ListKeys: list_keys,
    ScanKeys: scan_keys,
    ReadEntries: read_entries,
    ReadLastEntries: read_last_entries,
    ReadLogTail: read_log_tail,
    ReadSummaries: read_summaries,
}


def _range_of(query: ListKeys | ScanKeys, after: str) -> tuple[str, str]:
    low, high = max(query.prefix, kinds.NO_KEY + "\0"), query.prefix + PAST_EVERY_KEY
    return (low, min(after or high, high)) if query.reverse else (max(low, after + "\0"), high)


def _size_of(page: SlotPage | bytes) -> int:
    return len(page) if isinstance(page, bytes) else sum(slot.size for _, slot in page.slots)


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
