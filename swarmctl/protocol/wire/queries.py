"""The reads of the store, as requests. `reads/answers.py` answers them.

They come a page at a time, and clients fold the slots themselves, so a key may be of any size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import Malformed, decoder
from swarmctl.model.encoding.values import Key
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import CheckedClock, CheckedCounter, CheckedTime
from swarmctl.model.slots.slot import Slot, Version, unpacked
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.model.swarm.scopes import Scope
from swarmctl.protocol.wire.access import Touches
from swarmctl.protocol.wire.requests import AskAgain, Request

KEYS_PER_PAGE = 1000
NAMES_PER_PAGE = 10_000
"""A listing passes `KEYS_PER_PAGE` only with small registers, whose names are all that it reads."""
FRESH = "fresh"
"""For `r`: ask a majority of the deciders."""
AS_IT_IS = 0
"""For `r`: ask no other replica, even if this store is still filling. It is for inspection, and for later pages."""

R = TypeVar("R", covariant=True)


@frozen
class Query(Request[R]):
    weight = 4.0
    r: QuorumSize | None


@frozen
class AwaitQuorum(Query[None]):
    """Reads nothing. Once it is answered, the store holds what a read with this `r` would show."""

    def touches(self) -> Touches:
        return Touches()


class SlotPage(NamedTuple):
    slots: list[tuple[bytes, Slot]]
    bookmark: bytes | None
    """Where the next page starts, if there is one."""
    progress: CheckedClock | None = None
    """The store's, for the key's actors at least, with the first page of a large set or map."""

    @staticmethod
    def decoded(raw: Any) -> SlotPage:
        """In a reply with many keys, a lone register comes as the store has packed it."""
        if type(raw) is bytes:
            return _new(SlotPage, ([(kinds.REGISTER, unpacked(raw))], None, None))
        return _new(SlotPage, _page_fields(raw))


_new = tuple.__new__
_page_fields = decoder(tuple[list[tuple[bytes, Slot]], bytes | None, CheckedClock | None])


@frozen
class ReadKey(Query[SlotPage]):
    """The slots that a read folds."""

    key: Key
    bookmark: bytes | None = None

    def touches(self) -> Touches:
        return Touches(reads=[self.key])


@frozen
class ReadKeys(Query[list[bytes | SlotPage]]):
    """The first page of as many of the keys as fit; or, for one that is only a register, that slot as it is stored."""

    keys: Sequence[Key]

    def touches(self) -> Touches:
        return Touches(reads=self.keys)


@frozen
class ListHeld(Query[list[str]]):
    """Those of the keys that have any slot, if only a tombstone."""

    open_to = "the operator"
    keys: Sequence[str]


@frozen
class ReadSlots(Query[SlotPage]):
    """All that is stored of a key, hidden entries and summaries too."""

    key: Key
    bookmark: bytes | None = None
    entries_from: CheckedClock = field(default_factory=dict)
    """These actors' entries before these counters are left out."""

    def touches(self) -> Touches:
        return Touches(reads=[self.key])


class KeyPage(NamedTuple):
    keys: dict[str, str]
    """In order, each with its kind."""
    rest: str | None
    """The key to go on after. Keys deleted lately take room, so a page may be empty."""

    @staticmethod
    def decoded(raw: Any) -> KeyPage:
        keys, rest = _listing_fields(raw)
        if type(keys) is not dict or not {*map(type, keys), *map(type, keys.values())} <= {str}:
            raise Malformed("not a page of keys")
        return KeyPage(keys, rest)


_listing_fields = decoder(tuple[object, str | None])


@frozen
class ListKeys(Query[KeyPage]):
    weight = 1.0
    prefix: str
    after: str
    limit: CheckedCounter
    reverse: bool = False

    def touches(self) -> Touches:
        return Touches(narrowing=partial(_narrowed, self))


class ScanPage(NamedTuple):
    keys: dict[str, SlotPage | bytes]
    """In order, each with its first page; or, if it is only a register, with that slot as it is stored."""
    rest: str | None

    @staticmethod
    def decoded(raw: Any) -> ScanPage:
        keys, rest = _listing_fields(raw)
        if type(keys) is not dict or not set(map(type, keys)) <= {str}:
            raise Malformed("not a page of keys")
        pages = {key: SlotPage.decoded(page) for key, page in keys.items() if type(page) is not bytes}
        return ScanPage(keys | pages if pages else keys, rest)


@frozen
class ScanKeys(Query[ScanPage]):
    prefix: str
    after: str
    reverse: bool = False

    def touches(self) -> Touches:
        return Touches(narrowing=partial(_narrowed, self))


def _narrowed(request: ListKeys | ScanKeys, scope: Scope, reply: object) -> object:
    page = cast(KeyPage, reply)
    keys = {key: found for key, found in page.keys.items() if scope.may_read(key)}
    if page.rest is None or scope.may_read(page.rest):
        return page._replace(keys=keys)
    # Where to go on is a key's name too.
    return page._replace(keys=keys, rest=[*keys][-1]) if keys else AskAgain(replace(request, after=page.rest))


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

    def touches(self) -> Touches:
        return Touches(reads=[self.key])


@frozen
class ReadLastEntries(Query[EntryPage]):
    """Newest first."""

    key: Key
    after: CheckedClock
    limit: CheckedCounter
    since: CheckedTime | None
    through: CheckedClock | None
    """None for the log's end."""

    def touches(self) -> Touches:
        return Touches(reads=[self.key])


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

    def touches(self) -> Touches:
        return Touches(reads=[self.key])


class Summaries(NamedTuple):
    rules: list[str]
    """Those that apply now."""
    page: SlotPage
    """Of the summaries of all rules. `ReadSlots` goes on from it."""


@frozen
class ReadSummaries(Query[Summaries]):
    key: Key

    def touches(self) -> Touches:
        return Touches(reads=[self.key])
