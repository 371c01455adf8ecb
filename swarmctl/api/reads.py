"""The reads. Each takes `r`, the number of replicas to ask, or `fresh`, to ask a majority of the deciders.

A `model` describes a read's `.value`, or in `entries` one entry's.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from swarmctl.api import searches
from swarmctl.api.log_copy import LogCopy
from swarmctl.api.models import Model, check_model, from_stored, typed_read
from swarmctl.api.plan import Agent, Apply, Call, Emit, Pause, Plan, ask, operation, stream
from swarmctl.api.searches import Match
from swarmctl.api.watching import Follower, countdown, follow
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import Malformed
from swarmctl.model.encoding.values import check_text, decode, shown
from swarmctl.model.errors import InvalidInput, LimitExceeded, SwarmError, Unavailable
from swarmctl.model.keys.context import seal, unseal
from swarmctl.model.keys.read import KeyInfo, Read, fold, fold_packed
from swarmctl.model.keys.rollup import SummaryRow, summary_rows
from swarmctl.model.keys.write import check_quorum
from swarmctl.model.slots.clock import Clock, checked_clock
from swarmctl.model.slots.slot import Slot, Version
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.model.swarm.status import MemberState
from swarmctl.protocol.wire import queries
from swarmctl.protocol.wire.queries import AS_IT_IS, FRESH, KEYS_PER_PAGE, KeyPage, SlotPage
from swarmctl.protocol.wire.requests import ListMembers

_ENTRIES_PER_PAGE = 10_000
_MOST_LOGS = 256
"""That one watch keeps copies of."""


@frozen
class Entry:
    value: Any
    time: float
    writer: str


@frozen
class Entries:
    entries: list[Entry]
    cursor: str
    """Pass it to `entries` to get the rest, and any that arrive late with an earlier time."""
    more: bool

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


class Reads(Agent):
    @operation
    def get(self, key: str, *, model: Model = None, r: QuorumSize | None = None, fresh: bool = False) -> Plan[Read]:
        read = yield from read_key(check_text(key), whom_to_ask(r, fresh), self._largest_key)
        self._note_get(read)
        return read if model is None else typed_read(model, read)

    @operation
    def get_many(
        self, keys: Iterable[str], *, model: Model = None, r: QuorumSize | None = None, fresh: bool = False
    ) -> Plan[list[Read]]:
        """A read of each key, in order. Those that fit in a page come in one request."""
        r, wanted, reads = whom_to_ask(r, fresh), checked_keys(keys), list[Read]()
        while len(reads) < len(wanted):
            reads += yield from read_keys(wanted[len(reads) : len(reads) + KEYS_PER_PAGE], r)
        for read in reads:
            self._note_get(read)
        return reads if model is None else [typed_read(model, read) for read in reads]

    @operation
    def keys(
        self,
        prefix: str = "",
        *,
        after: str = "",
        limit: int | None = None,
        reverse: bool = False,
        r: QuorumSize | None = None,
        fresh: bool = False,
    ) -> Plan[list[KeyInfo]]:
        """The keys past `after`, in order or in `reverse`: all of them, or the first `limit`."""
        r, most = whom_to_ask(r, fresh), sys.maxsize if limit is None else limit
        page = yield from key_page(prefix, after, most, r, reverse)
        found = key_infos(page.keys)
        while page.rest is not None and len(found) < most:
            page = yield from key_page(prefix, page.rest, most - len(found), r, reverse)
            found += key_infos(page.keys)
        return found

    @stream[Read]()
    def scan(
        self,
        prefix: str = "",
        *,
        reverse: bool = False,
        model: Model = None,
        r: QuorumSize | None = None,
        fresh: bool = False,
    ) -> Plan[None]:
        """Every key with this prefix, in order. It holds no snapshot: each is as it was when its page was read."""
        r, prefix = whom_to_ask(r, fresh), check_text(prefix, "prefix", may_be_empty=True)
        after: str | None = ""
        while after is not None:
            pages, after = yield from ask(queries.ScanKeys(r, prefix, after, bool(reverse)))
            small: list[tuple[str, SlotPage | bytes]] = []
            for item in pages.items():
                if isinstance(page := item[1], bytes) or page.bookmark is None:
                    small.append(item)
                else:
                    yield _shown(self, _folded(small), model)
                    yield _shown(self, filter(None, [(yield from read_on(item[0], page))]), model)
                    small = []
            yield _shown(self, _folded(small), model)

    @operation
    def query(
        self,
        sql: str,
        parameters: searches.Parameters = (),
        *,
        timeout: float = searches.DEFAULT_TIMEOUT,
        r: QuorumSize | None = None,
        fresh: bool = False,
    ) -> Plan[list[dict[str, Any]]]:
        """The rows of one SELECT over the tables keys, entries, claims and tasks. It runs on the agent's server.

        `parameters` is a list for each `?`, or a dict for each `:name`. It is stopped after `timeout` seconds.
        """
        return searches.query(searches.sql_request(sql, parameters, "", timeout, whom_to_ask(r, fresh)), self._timeout)

    @operation
    def find(
        self,
        prefix: str = "",
        *,
        where: Mapping[str, Any] | None = None,
        text: str | None = None,
        near: Iterable[float] | None = None,
        vector_field: str = "embedding",
        order_by: str | None = None,
        limit: int = 10,
        model: Model = None,
        timeout: float = searches.DEFAULT_TIMEOUT,
        r: QuorumSize | None = None,
        fresh: bool = False,
    ) -> Plan[list[Match]]:
        """Reads of the keys whose values fit `where` and have every word of `text`, best first, each with a `.score`.

        With `near`, the best are those whose `vector_field` is closest to it, by cosine. With neither, the order is by
        the field `order_by`, from the greatest if that starts with "-", and then by key.
        """
        r = whom_to_ask(r, fresh)
        request = searches.find_request(prefix, where, text, near, vector_field, limit, timeout, r, order_by)
        found = yield from searches.find(request, self._timeout)
        for read in found:
            self._note_get(read)
        return [typed_read(model, read) for read in found]

    @stream[Read]()
    def watch(
        self,
        prefix: str = "",
        *,
        model: Model = None,
        timeout: float | None = None,
        on_absence: Callable[[Unavailable], None] | None = None,
    ) -> Plan[None]:
        """The keys as they are, then each again when it changes or is deleted. It may skip overwritten versions.

        It ends `timeout` seconds after it began. If the replica is away then, or for a minute, it raises Unavailable;
        or tells `on_absence` of that, and waits on.
        """
        news, left = _News(self, check_model(model)), countdown(self._now, timeout)
        while True:
            try:
                return (yield from follow(prefix, news, left))
            except SwarmError as error:
                if self._is_closed:
                    return
                if on_absence is None or not isinstance(error, Unavailable):
                    raise
                yield Apply(on_absence, error)
                if not left():
                    return
                yield Pause(1.0)

    @operation
    def entries(
        self,
        key: str,
        *,
        cursor: str | None = None,
        limit: int = 1000,
        last: int | None = None,
        since: float | None = None,
        model: Model = None,
        r: QuorumSize | None = None,
        fresh: bool = False,
    ) -> Plan[Entries]:
        """A log's entries with their times and writers. Following the cursor gives each entry once.

        `since`, in seconds since the epoch, leaves out earlier ones. `last` gives the latest so many, oldest first.
        """
        r = whom_to_ask(r, fresh)
        if last is not None:
            return _typed_entries(model, key, (yield from last_entries(key, cursor, last, since, r, self._largest_key)))
        page = yield from entry_page(key, cursor, limit, since, r)
        found = page.entries
        while page.more and len(found) < limit:
            page = yield from entry_page(key, page.cursor, limit - len(found), since, r)
            found += page.entries
        return _typed_entries(model, key, replace(page, entries=found))

    @operation
    def summary(
        self, key: str, *, all_rules: bool = False, r: QuorumSize | None = None, fresh: bool = False
    ) -> Plan[list[SummaryRow]]:
        """A log's rollup so far. `all_rules` adds the rows of rules that no longer apply."""
        return read_summary(key, all_rules, whom_to_ask(r, fresh), self._largest_key)

    @operation
    def members(self) -> Plan[list[MemberState]]:
        """The replicas, as this agent's own sees them."""
        return ask(ListMembers())


def read_key(key: str, r: QuorumSize | None, largest: float = math.inf) -> Plan[Read]:
    page: SlotPage = yield Call(queries.ReadKey(r, key))
    if page.bookmark is None:
        return fold(key, dict(page.slots), page.progress)
    return (yield from read_on(key, page, largest))


def read_on(key: str, page: SlotPage, largest: float = math.inf) -> Plan[Read]:
    """From a key's first page."""
    return fold(key, (yield from all_slots(queries.ReadKey, key, page, largest)), page.progress)


def read_keys(keys: Sequence[str], r: QuorumSize | None) -> Plan[list[Read]]:
    """As many of the first keys as fit in one reply."""
    reads = []
    for key, page in zip(keys, (yield from ask(queries.ReadKeys(r, keys[:KEYS_PER_PAGE]))), strict=False):
        reads.append(fold_packed(key, page, Read) if isinstance(page, bytes) else (yield from read_on(key, page)))
    return reads


def first_pages(keys: Sequence[str], r: QuorumSize | None) -> Plan[list[tuple[str, SlotPage]]]:
    """Of as many of the first keys as fit in one reply."""
    pages = yield from ask(queries.ReadKeys(r, keys[:KEYS_PER_PAGE]))
    return list(zip(keys, [SlotPage.decoded(it) if isinstance(it, bytes) else it for it in pages], strict=False))


def slots_of_keys(keys: Sequence[str], r: QuorumSize | None) -> Plan[dict[str, dict[bytes, Slot]]]:
    found = {}
    for key, page in (yield from first_pages(keys, r)):
        found[key] = yield from all_slots(queries.ReadKey, key, page)
    return found


def all_slots(
    query: Callable[[int, str, bytes], queries.Query[SlotPage]], key: str, page: SlotPage, largest: float = math.inf
) -> Plan[dict[bytes, Slot]]:
    """Goes on from a first page."""
    slots, size = dict(page.slots), 0
    while page.bookmark is not None:
        size += sum(slot.size for _, slot in page.slots)
        if size > largest:
            raise LimitExceeded(
                f"{key!r} takes over {largest:,} bytes, which is too much for one reply. "
                "Page through a log with `entries`, or use the Python client."
            )
        page = yield from ask(query(AS_IT_IS, key, page.bookmark))
        slots.update(page.slots)
    return slots


def key_page(prefix: str, after: str, limit: int, r: QuorumSize | None, reverse: bool) -> Plan[KeyPage]:
    """At most `limit` keys, and none only at the end."""
    check_text(prefix, "prefix", may_be_empty=True)
    page, limit = KeyPage({}, check_text(after, "key", may_be_empty=True)), _checked_limit(limit)
    while not page.keys and page.rest is not None:
        asked = min(max(limit, 100), queries.NAMES_PER_PAGE)
        page = yield from ask(queries.ListKeys(r, prefix, page.rest, asked, bool(reverse)))
    if len(page.keys) <= limit:
        return page
    first = list(page.keys.items())[:limit]
    return KeyPage(dict(first), first[-1][0])


def key_infos(kinds: dict[str, str]) -> list[KeyInfo]:
    return list(map(KeyInfo, kinds, kinds.values()))


def checked_keys(keys: Iterable[str]) -> list[str]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise InvalidInput(f'`keys` is a list of keys, such as ["a", "b"], not {shown(keys)}.')
    return list(map(check_text, keys))


def entry_page(key: str, cursor: str | None, limit: int, since: float | None, r: QuorumSize | None) -> Plan[Entries]:
    position, limit = _position(check_text(key), cursor), min(_checked_limit(limit), _ENTRIES_PER_PAGE)
    page = yield from ask(queries.ReadEntries(r, key, position, limit, _checked_time(since)))
    return _entries(key, page.entries, page.passed, page.more)


def last_entries(
    key: str, cursor: str | None, last: int, since: float | None, r: QuorumSize | None, largest: float
) -> Plan[Entries]:
    """The cursor that it gives is at the log's end."""
    position, left = _position(check_text(key), cursor), _checked_limit(last, "`last`")
    request = queries.ReadLastEntries(r, key, position, min(left, _ENTRIES_PER_PAGE), _checked_time(since), None)
    page = yield from ask(request)
    found, end = list(page.entries), page.passed
    while page.more and (left := last - len(found)):
        if (largest := largest - sum(100 + len(each.value or b"") for each in page.entries)) < 0:
            raise LimitExceeded(f"The last {last:,} entries of {key!r} are too much for one reply. Ask for fewer.")
        through = page.passed | {each.actor: each.counter - 1 for each in page.entries}
        page = yield from ask(replace(request, limit=min(left, _ENTRIES_PER_PAGE), through=through))
        found += page.entries
    return _entries(key, found[::-1], end, more=False)


def _entries(key: str, found: list[Version], position: Clock, more: bool) -> Entries:
    entries = [Entry(decode(each.value or b""), each.time, each.writer) for each in found]
    return Entries(entries, seal(key, position), more)


def _typed_entries(model: Model, key: str, page: Entries) -> Entries:
    if check_model(model) is None:
        return page
    what = f"An entry of {key!r}"
    return replace(page, entries=[Entry(from_stored(model, it.value, what), it.time, it.writer) for it in page])


def read_summary(key: str, all_rules: bool, r: QuorumSize | None, largest: float = math.inf) -> Plan[list[SummaryRow]]:
    current, page = yield from ask(queries.ReadSummaries(r, check_text(key)))
    slots = yield from all_slots(queries.ReadSlots, key, page, largest)
    return [row for row in summary_rows(slots.items()) if all_rules or row.rule in current]


class _News(Follower):
    """Emits each key that differs from when it was last emitted, and finds those deleted during a gap."""

    def __init__(self, client: Agent, model: Model) -> None:
        self._client, self._model = client, model
        self._given: dict[str, int] = {}  # a fingerprint for each key that exists
        self._not_scanned: set[str] = set()
        self._logs: dict[str, LogCopy] = {}  # of those that have changed, the latest last
        self._is_scanning = False

    def scanning(self) -> Plan[None]:
        self._not_scanned, self._logs, self._is_scanning = set(self._given), {}, True
        yield from ()

    def scanned(self) -> Plan[None]:
        yield from self.changed(sorted(self._not_scanned))
        self._is_scanning = False

    def changed(self, keys: list[str]) -> Plan[None]:
        self._not_scanned.difference_update(keys)
        while keys:
            if (log := self._logs.pop(keys[0], None)) and (grown := (yield from log.refreshed())):
                self._logs[keys.pop(0)] = log
                yield Emit([typed_read(self._model, grown)] if self._is_news(grown, log.fingerprint) else [])
                continue
            # This replica has the changes that it told of.
            reads = yield from read_keys(list(takewhile(lambda key: key not in self._logs, keys)), r=1)
            for read in () if self._is_scanning else filter(LogCopy.is_for, reads):
                self._logs[read.key] = LogCopy(read)
                if len(self._logs) > _MOST_LOGS:
                    del self._logs[next(iter(self._logs))]
            yield _shown(self._client, [read for read in reads if self._is_news(read, read.fingerprint())], self._model)
            del keys[: len(reads)]

    def _is_news(self, read: Read, fingerprint: int) -> bool:
        if not read.exists:
            return self._given.pop(read.key, None) is not None
        before, self._given[read.key] = self._given.get(read.key), fingerprint
        return before != fingerprint


def _shown(client: Agent, reads: Iterable[Read], model: Model) -> Emit:
    """Each is noted as it is handed over, since a page can hold more keys than the client remembers."""

    def noted(read: Read) -> Read:
        client._note_get(read)
        return read if model is None else typed_read(model, read)

    return Emit(map(noted, reads))


def _folded(pages: Iterable[tuple[str, SlotPage | bytes]]) -> Iterator[Read]:
    """One at a time, since a whole page of reads would keep the garbage collector busy."""
    for key, page in pages:
        if isinstance(page, bytes):
            yield fold_packed(key, page, Read)
        elif read := fold(key, dict(page.slots), page.progress):
            yield read


def _position(key: str, cursor: str | None) -> Clock:
    try:
        return checked_clock({} if cursor in (None, "") else unseal(key, cursor, "cursor"))
    except Malformed:
        raise InvalidInput("That is not a cursor. Pass the `cursor` that `entries` gave.") from None


def whom_to_ask(r: QuorumSize | None, fresh: bool) -> QuorumSize | None:
    if fresh and r is not None:
        raise InvalidInput("`fresh` and `r` are two ways to say whom a read asks. Give one of them.")
    return FRESH if fresh else None if r is None else check_quorum(r)


def _checked_time(since: float | None) -> float | None:
    if since is not None and (type(since) not in (int, float) or not abs(since) < 1e11):
        raise InvalidInput(f"`since` is in seconds since the epoch, as from `time.time()`, not {shown(since)}.")
    return since


def _checked_limit(limit: int, what: str = "A limit") -> int:
    if type(limit) is not int or limit < 1:
        raise InvalidInput(f"{what} is a whole number from 1, not {shown(limit)}.")
    return limit
