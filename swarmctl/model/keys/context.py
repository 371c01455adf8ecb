"""A context is what a read saw of a key. A write that carries one replaces that, and nothing else."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from swarmctl.model.encoding.packing import UNREADABLE, pack, unpack
from swarmctl.model.encoding.records import Malformed, decode_as, decoder
from swarmctl.model.errors import InvalidInput, NewerFormat
from swarmctl.model.keys.sharding import ABSENT, Basis
from swarmctl.model.release import CONTEXT_FORMAT
from swarmctl.model.slots import kinds, retirement
from swarmctl.model.slots.bookkeeping import ShardTotal, deleted_tally, shard_tally
from swarmctl.model.slots.clock import CheckedClock, CheckedCounter, Clock, checked_clock, covers, join, meet
from swarmctl.model.slots.slot import EMPTY, Slot

MOST_LISTED = 16
"""Past so many fields or elements, a context sums them up."""
MOST_LISTED_IF_SHARDED = 500
"""A summed-up context works only on a replica that has caught up, and a sharded map's are for use in partitions too."""


class Seen(NamedTuple):
    clock: CheckedClock
    depth: CheckedCounter
    values: CheckedCounter = 1
    """How many of its versions were no tombstones."""


UNSEEN = Seen({}, 0, 0)
_SEEN_BY_SLOT, _TALLY_BY_ACTOR = dict[bytes, Seen], dict[str, ShardTotal]


class Others(NamedTuple):
    """Stands for the many fields or elements that a context does not list."""

    clock: CheckedClock
    """The read saw every version under this, or what replaced it."""
    values: CheckedCounter
    generation: str | None = None
    """Its actors belong in `clock` too."""


class Context(NamedTuple):
    slots: dict[bytes, Seen]
    tallies: dict[str, ShardTotal]
    """A counter's shards that were not deleted, by actor. Here and in `tails`, a generation may stand for many."""
    tails: Clock
    """A log's last entry, by actor."""
    folded: str | None = None
    """The kind whose slots the read folded into the register's value."""
    others: Others | None = None

    def of_slot(self, slot_id: bytes, slot: Slot) -> Seen:
        """What it saw of a slot, in a store whose progress covers `others`."""
        if self.others is None or slot_id in self.slots or slot_id[:1] not in kinds.MEMBERS:
            return self.slots.get(slot_id, UNSEEN)
        clock = meet(slot.clock, self.others.clock)
        return Seen(clock, slot.depth, sum(version.is_covered_by(clock) for version in slot.live))

    @staticmethod
    def decoded(raw: Any) -> Context:
        try:
            slots, tallies, tails, folded, *later = raw
            if raw[1:] == _NO_MORE and type(slots) is dict and slots.keys() <= _ONLY_REGISTER:  # most
                return Context(slots and {kinds.REGISTER: _seen_from(slots[kinds.REGISTER])}, {}, {})
            is_listed = all(slot_id[:1] in kinds.REPLACEABLE for slot_id in slots)
            if not is_listed or folded not in (None, *kinds.SHARDED_KINDS):
                raise ValueError("not a context")
            return Context(
                decode_as(_SEEN_BY_SLOT, slots),
                decode_as(_TALLY_BY_ACTOR, tallies),
                checked_clock(tails),
                folded,
                decode_as(Others, later[0]) if later and later[0] else None,
            )
        except (ValueError, TypeError):
            raise InvalidInput("That is not a context. Pass the `context` of a read, unchanged.") from None


NOTHING = Context({}, {}, {})
_NO_MORE, _ONLY_REGISTER, _seen_from = NOTHING[1:], {kinds.REGISTER}, decoder(Seen)


class Extent(NamedTuple):
    """All that a replica held of a collection when its delete began, in a few bytes for each actor."""

    clock: CheckedClock
    """Covers every field, element and row."""
    rest: Context


def context_of(slots: Mapping[bytes, Slot], folded: str | None = None) -> Context:
    if len(slots) == 1 and (only := slots.get(kinds.REGISTER)):  # most keys
        return Context({kinds.REGISTER: Seen(only.clock, only.depth, len(only.live))}, {}, {}, folded)
    context = Context({}, {}, {}, folded)
    for slot_id, slot in slots.items():
        tag = slot_id[:1]
        if tag in kinds.REPLACEABLE:
            context.slots[slot_id] = Seen(slot.clock, slot.depth, len(slot.live))
        elif tag == kinds.SHARD:
            if (tally := shard_tally(slot)).counter > deleted_tally(slots.get(kinds.ZERO + slot_id[1:], EMPTY)).counter:
                context.tallies[kinds.name_of(slot_id)] = tally
        elif tag == kinds.ENTRY:
            actor, counter = slot.versions[0][:2]
            context.tails[actor] = max(counter, context.tails.get(actor, 0))
    stand_in, dots = retirement.dots_in(slots) if context.tails else (None, {})
    retired = [(actor, tail) for actor, tail in context.tails.items() if tail <= dots.get(actor, 0)]
    if stand_in and retired:
        tails = {actor: tail for actor, tail in context.tails.items() if tail > dots.get(actor, 0)}
        return context._replace(tails=tails | {stand_in.actor: retirement.digest_of(sorted(retired))})
    return context


def summed_up(context: Context, progress: Clock, slots: Mapping[bytes, Slot]) -> Context:
    """`progress` is that of the store when the read began."""
    many = {i: seen for i, seen in context.slots.items() if i[:1] in kinds.MEMBERS and covers(progress, seen.clock)}
    if len(many) <= (MOST_LISTED_IF_SHARDED if context.folded == "map" else MOST_LISTED):
        return context
    clock: Clock = {}
    stand_in, retired = retirement.dots_in(slots)
    for seen in many.values():
        if not covers(retired, seen.clock):
            clock = join(clock, {actor: n for actor, n in seen.clock.items() if n > retired.get(actor, 0)})
    others = Others(clock, sum(seen.values for seen in many.values()), stand_in.actor if stand_in else None)
    return context._replace(slots={i: seen for i, seen in context.slots.items() if i not in many}, others=others)


def to_token(key: str, context: Context, basis: Basis) -> str:
    return seal(key, (context, basis))


def from_token(key: str, token: str) -> tuple[Context, Basis]:
    """The empty token is the context of a read that found nothing."""
    if token == "":
        return NOTHING, ABSENT
    try:
        context, basis = decode_as(tuple[Context, Basis], unseal(key, token, "context"))
    except Malformed:
        raise InvalidInput("That is not a context. Pass the `context` of a read, unchanged.") from None
    if basis == ABSENT:  # an older context does not count values
        context = context._replace(slots={i: seen._replace(values=0) for i, seen in context.slots.items()})
    return context, basis


def seal(key: str, contents: object) -> str:
    """Make an opaque string that is good for this key only, and safe in a URL or as a command's argument."""
    body = bytes([CONTEXT_FORMAT]) + _checksum(key.encode()) + pack(contents)
    return base64.urlsafe_b64encode(body + _checksum(body)).rstrip(b"=").decode()


def unseal(key: str, token: object, what: str) -> Any:
    garbled = InvalidInput(f"That is not a {what}, or part of it is missing. Pass the `{what}` of a read, unchanged.")
    if not isinstance(token, str):
        raise garbled
    try:
        sealed = base64.urlsafe_b64decode(token + "==")
    except ValueError:
        raise garbled from None
    body = sealed[:-4]
    if len(body) < 6 or _checksum(body) != sealed[-4:]:
        raise garbled
    if body[0] > CONTEXT_FORMAT:
        raise NewerFormat(
            f"The {what} has format {body[0]}, and this swarmctl reads {CONTEXT_FORMAT}. Upgrade swarmctl."
        )
    if body[1:5] != _checksum(key.encode()):
        raise InvalidInput(f"The {what} comes from another key than {key!r}. Read this key, and use its {what}.")
    try:
        return unpack(body[5:])
    except UNREADABLE:
        raise garbled from None


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")
