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
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import CheckedClock, CheckedCounter
from swarmctl.model.swarm.config import QuorumSize


def check_lifetime(ttl: object) -> float:
    if isinstance(ttl, bool) or not isinstance(ttl, int | float) or not 0 < ttl <= limits.TTL_SECONDS:
        raise InvalidInput(
            f"A value's `ttl` is a number of seconds, more than 0 and up to ten years, not {shown(ttl)}. "
            "Leave it out for a value that stays."
        )
    return float(ttl)


class Write(NamedTuple):
    op: str
    """put, put_own, incr, add, discard, set_field, delete_field, append, delete, shard or unshard."""
    key: Key
    w: QuorumSize | None = None
    op_id: Annotated[str, partial(check_text, what="op_id")] | None = None
    value: bytes | int | float | str | None = None
    """Encoded, except for the step of an `incr` and the kind of a `shard`."""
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
    preview: int | None = None
    """In an `update` that went on from a write that was not yet decided: the id of that `Preview`."""
    is_patch: bool = False
    """The value is only what an `update` changed of a map or a sharded log, so it suits no other kind of key."""

    @property
    def needs_deciders(self) -> bool:
        return self.conditional or self.op in ("shard", "unshard")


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


def check_wait(seconds: object, what: str = "A time to wait") -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise InvalidInput(f"{what} is a number of seconds from 0, not {shown(seconds)}.")
    return float(min(seconds, limits.LONGEST_WAIT))


def check_quorum(size: object) -> QuorumSize:
    if (type(size) is int and 0 < size < 2**31) or (type(size) is str and size in ("majority", "all")):
        return size
    raise InvalidInput(f"A quorum of {shown(size)} is not possible. Give a number from 1, 'majority' or 'all'.")
