"""A write as a client asks for it, and the answer that it gets."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, NamedTuple

from swarmctl.model import limits
from swarmctl.model.encoding.records import Malformed
from swarmctl.model.encoding.values import Key, check_text, encode, is_countable, shown
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys.context import NOTHING, UNSEEN, Context, Extent, from_token
from swarmctl.model.keys.sharding import Change, change_from
from swarmctl.model.recording.usage import Usage
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import CheckedClock, CheckedCounter, Clock
from swarmctl.model.swarm.config import QuorumSize


def check_lifetime(ttl: object) -> float:
    if isinstance(ttl, bool) or not isinstance(ttl, int | float) or not 0 < ttl <= limits.TTL_SECONDS:
        raise InvalidInput(
            f"A value's `ttl` is a number of seconds, more than 0 and up to ten years, not {shown(ttl)}. "
            "Leave it out for a value that stays."
        )
    return float(ttl)


OpId = Annotated[str, partial(check_text, what="op_id")]
Results = tuple[int | float | None, ...]
"""What the proposer worked out for a client: one for each `adjust`, or a rate limit's delay."""


def _check_bound(bound: object) -> int | float:
    if not isinstance(bound, int | float) or not is_countable(bound):
        raise InvalidInput(f"A bound or a default is a number, not {shown(bound)}.")
    return bound


def _check_positive(number: object) -> int | float:
    if not isinstance(number, int | float) or not is_countable(number) or number <= 0:
        raise InvalidInput(f"A rate's `limit`, `per` and `amount` are numbers above 0, not {shown(number)}.")
    return number


def _check_period(per: object) -> int | float:
    if not 0.001 <= (per := _check_positive(per)) <= limits.TTL_SECONDS:
        raise InvalidInput(f"A rate's `per` is a number of seconds, from 0.001 to ten years, not {shown(per)}.")
    return per


def check_wait(seconds: object, what: str = "A time to wait") -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise InvalidInput(f"{what} is a number of seconds from 0, not {shown(seconds)}.")
    return float(min(seconds, limits.LONGEST_WAIT))


_Bound = Annotated[int | float, _check_bound]
_Positive = Annotated[int | float, _check_positive]


class Bounds(NamedTuple):
    at_least: _Bound | None = None
    at_most: _Bound | None = None
    default: _Bound = 0


class Rate(NamedTuple):
    limit: _Positive
    per: Annotated[int | float, _check_period]
    wait: Annotated[float, check_wait] = 0.0


def checked_rate(limit: object, per: object) -> Rate:
    return Rate(_check_positive(limit), _check_period(per))


def check_amount(amount: object, rate: Rate) -> int | float:
    if (amount := _check_positive(amount)) > rate.limit:
        raise InvalidInput(
            f"An amount of {amount} is more than the limit of {rate.limit}, so it could never be granted."
        )
    return amount


class Write(NamedTuple):
    op: str
    """put, put_own, incr, add, discard, set_field, delete_field, append, delete, shard, unshard, adjust or rate."""
    key: Key
    w: QuorumSize | None = None
    op_id: OpId | None = None
    value: bytes | int | float | str | None = None
    """Encoded, except for a step or an amount, and the kind of a `shard`."""
    field: str = ""
    context: Context | None = None
    conditional: bool = False
    change: Change | None = None
    """How the value differs from the one that was read."""
    seconds: float = 0.0
    """What the client has spent on this attempt, its read and backoff included."""
    if_absent: bool = False
    extent: Extent | None = None
    """Put in by the replica, for a delete without a context that may take several steps."""
    after_get: CheckedClock | None = None
    """In a `put` without a context: what its client's last `get` showed. It changes only the contention log."""
    ttl: Annotated[float, check_lifetime] | None = None
    bounds: Bounds | None = None
    is_patch: bool = False
    """The value is only what an `update` changed of a map or a sharded log, so it suits no other kind of key."""
    rate: Rate | None = None
    usage: tuple[Usage, ...] = ()
    """What the client of an `update` can tell of how it used the value."""

    @property
    def needs_deciders(self) -> bool:
        return self.conditional or self.op in ("shard", "unshard", "adjust", "rate")


def check_id(drawn: bytes) -> bytes:
    if len(drawn) > 16:
        raise Malformed("an id takes at most 16 bytes")
    return drawn


class Ticket(NamedTuple):
    """Tells a resend from a new write. A lane carries one request at a time, so the replica keeps one record for it."""

    lane: Annotated[bytes, check_id]
    sequence: CheckedCounter
    lineage: bytes | None = None
    """In a resend, the store that it was first sent to."""


class Outcome(NamedTuple):
    actor: str
    counter: int
    """The write's last dot."""
    committed: bool
    copies: int
    servers: tuple[str, ...]
    majority: bool = False
    """A majority of the deciders has it."""
    repeated: bool = False
    """Its `op_id` was known, so this call changed nothing."""
    results: Results = ()

    def is_covered_by(self, clock: Clock) -> bool:
        return clock.get(self.actor, 0) >= self.counter


def put(
    key: str,
    value: Any,
    *,
    context: str | None = None,
    if_match: str | None = None,
    if_absent: bool = False,
    own: bool = False,
    ttl: float | None = None,
    w: QuorumSize | None = None,
    op_id: str | None = None,
) -> Write:
    write = plain("put_own" if own else "put", key, w, op_id, encoded := encode(value))
    if ttl is not None:
        write = write._replace(ttl=check_lifetime(ttl))
    token = _one_of(context, if_match)
    if if_absent:
        if token is not None or own:
            raise InvalidInput("`if_absent` goes with none of `context`, `if_match` and `own`. Give one of them.")
        return write._replace(context=NOTHING, conditional=True, if_absent=True, change=Change("create"))
    if token is None:
        return write
    seen, basis = from_token(key, token)
    return write._replace(context=seen, conditional=if_match is not None, change=change_from(basis, encoded))


def set_field(
    key: str, field: str, value: Any, *, context: str | None, w: QuorumSize | None, op_id: str | None
) -> Write:
    write = plain("set_field", key, w, op_id, encode(value), field)
    if context is None:
        return write
    slot_id, seen = kinds.named(kinds.FIELD, field), from_token(key, context)[0]
    if slot_id not in seen.slots and seen.others:
        return write._replace(context=Context({}, {}, {}, others=seen.others))
    return write._replace(context=Context({slot_id: seen.slots.get(slot_id, UNSEEN)}, {}, {}))


def delete(
    key: str,
    *,
    context: str | None = None,
    if_match: str | None = None,
    w: QuorumSize | None = None,
    op_id: str | None = None,
) -> Write:
    write, token = plain("delete", key, w, op_id), _one_of(context, if_match)
    if token is None:
        return write
    return write._replace(context=from_token(key, token)[0], conditional=if_match is not None)


def adjust(key: str, by: float, bounds: Bounds, ttl: float | None, w: QuorumSize | None, op_id: str | None) -> Write:
    for bound in (*filter(lambda each: each is not None, bounds[:2]), bounds.default):
        _check_bound(bound)
    if bounds.at_least is not None and bounds.at_most is not None and bounds.at_least > bounds.at_most:
        raise InvalidInput("`at_least` is more than `at_most`, so no value could be within them.")
    write = plain("adjust", key, w, op_id, check_step(by))
    return write._replace(bounds=bounds, ttl=ttl if ttl is None else check_lifetime(ttl))


def _one_of(context: str | None, if_match: str | None) -> str | None:
    if context is not None and if_match is not None and context != if_match:
        raise InvalidInput("`context` and `if_match` differ. Give only `if_match`: it is the context too.")
    return context if if_match is None else if_match


def plain(
    op: str,
    key: str,
    w: QuorumSize | None,
    op_id: str | None,
    value: bytes | int | float | str | None = None,
    field: str = "",
) -> Write:
    if op_id is not None:
        check_text(op_id, "op_id")
    if field != "":
        check_text(field, "field")
    return Write(op, check_text(key), w if w is None else check_quorum(w), op_id, value, field)


def check_step(by: object) -> int | float:
    if not isinstance(by, int | float) or not is_countable(by):
        raise InvalidInput(
            f"A counter moves by an integer of up to 64 bits, or a float under 1e300, not by {shown(by)}."
        )
    return by


def check_ttl(ttl: object) -> float:
    if isinstance(ttl, bool) or not isinstance(ttl, int | float) or not 0 < ttl <= limits.LEASE_SECONDS:
        raise InvalidInput(
            f"A lease lasts more than 0 and at most {limits.LEASE_SECONDS:.0f} seconds, not {shown(ttl)}. "
            "For longer work, renew it, or hold it in a `with` block."
        )
    return float(ttl)


def check_quorum(size: object) -> QuorumSize:
    if (type(size) is int and 0 < size < 2**31) or (type(size) is str and size in ("majority", "all")):
        return size
    raise InvalidInput(f"A quorum of {shown(size)} is not possible. Give a number from 1, 'majority' or 'all'.")
