"""Read, change and write, as one step: if the key changed meanwhile, it is done again in its turn."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from swarmctl.api.plan import Agent, Apply, Call, Plan, ask
from swarmctl.api.reads import read_key, read_on
from swarmctl.api.receipts import send_write
from swarmctl.model.encoding.values import check_size, decode, encode, encode_any_size
from swarmctl.model.errors import Conflict, InvalidInput
from swarmctl.model.keys.read import Read, fold
from swarmctl.model.keys.sharding import ABSENT, COMMUTING, Change, basis_of, change_from
from swarmctl.model.keys.write import Outcome, Write, check_wait
from swarmctl.model.slots import kinds
from swarmctl.model.slots.bookkeeping import marker_in
from swarmctl.model.slots.slot import Slot
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.queries import FRESH, ReadKey
from swarmctl.protocol.wire.requests import Attempted, FindWrite, TryUpdate

Merge = Callable[[list[Any]], Any]


def latest(siblings: list[Any]) -> Any:
    """A `merge` for `update` that goes on from the latest sibling, and discards the others."""
    return siblings[-1]


def update(
    client: Agent,
    request: Write,
    function: Callable[[Any], Any],
    merge: Merge | None,
    default: Any,
    deadline: float,
    r: QuorumSize | None,
) -> Plan[tuple[Outcome, Any]]:
    """Returns what was stored, too."""
    if not callable(function) or not (merge is None or callable(merge)):
        raise InvalidInput(
            "`update` needs a function, and `merge` must be one too, such as `swarmctl.latest` or `max`."
        )
    key, turn, attempts = request.key, client._random_bytes(8), 0
    ends_at = client._now() + check_wait(deadline)
    (read, is_fresh), preview = (yield from _read(key, r)), None
    while True:
        began = client._now()
        try:
            value, change = yield from _next_value(read, function, merge, default)
        except Exception as error:
            if not is_fresh and read.sharded not in COMMUTING:
                stale, read, is_fresh = read, (yield from read_key(key, FRESH)), True
                if preview is not None or read.fingerprint() != stale.fingerprint():
                    preview = None
                    continue
            # The function may be refusing the very result of this update's first try.
            if request.op_id is not None and (outcome := (yield from ask(FindWrite(request)))):
                return outcome, (yield from _stored_earlier(key, outcome))
            raise error
        seconds, patience = client._now() - began, max(0.0, ends_at - client._now())
        write = _write_of(request, read, value, change)._replace(seconds=seconds, preview=preview)
        outcome, slots, preview = yield from _attempt(client, write, read, turn, patience)
        if outcome:
            return outcome, (yield from _stored_earlier(key, outcome)) if outcome.repeated else decode(value)
        attempts += 1
        if client._now() >= ends_at:
            raise Conflict(
                f"{key!r} changed under each of {attempts} attempts in {deadline:g} s. "
                "`swarmctl contention-report` says how to shard it."
            )
        if slots is None:
            read, is_fresh = yield from _read(key, r)
        else:
            read, is_fresh = fold(key, dict(slots)), preview is None


def _read(key: str, r: QuorumSize | None) -> Plan[tuple[Read, bool]]:
    """The key, and whether that is a fresh read.

    The agent's own replica is nearly always right, and the deciders refuse the write where it is not. But of a map they
    check only the field that changes. On a stale one, setting a field back to what it was would look like no change.
    """
    page = yield from ask(ReadKey(r, key))
    if any(at[:1] == kinds.FIELD or (at == kinds.MARKER and _is_of_a_map(slot)) for at, slot in page.slots):
        return (yield from read_key(key, FRESH)), True
    return (yield from read_on(key, page)), False


def _is_of_a_map(slot: Slot) -> bool:
    marker = marker_in(slot)
    return marker is not None and marker.kind == "map"


def _write_of(request: Write, read: Read, value: bytes, change: Change) -> Write:
    """Of a map or a sharded log, which may be of any size, it carries only what changed."""
    write = request._replace(conditional=True, change=change)
    if read.kind == "map" and change.shape in ("fields", "same"):
        whole = decode(value)
        patch: Any = {name: whole[name] for name in change.fields if name in whole}
    elif read.kind == read.sharded == "log" and change.shape in ("append", "same"):
        patch = decode(value)[int(change.number) :] if change.shape == "append" else []
        write = write._replace(change=change._replace(number=0))
    else:
        return write._replace(value=check_size(value), context=read.seen_in_short())
    return write._replace(value=encode(patch), context=read.seen_of_fields(change.fields), is_patch=True)


def _attempt(client: Agent, write: Write, read: Read, turn: bytes, patience: float) -> Plan[Attempted]:
    if read.sharded in COMMUTING and read.exists:  # there is no line to stand in
        try:
            return Attempted((yield from send_write(client, write)))
        except Conflict:
            return Attempted(None)
    client._forget_get(write.key)
    ticket = client._take_ticket()
    attempted: Attempted = yield Call(TryUpdate(ticket, write, turn, patience), patience + client._timeout)
    client._give_back(ticket)
    return attempted


def _next_value(
    read: Read, function: Callable[[Any], Any], merge: Merge | None, default: Any
) -> Plan[tuple[bytes, Change]]:
    current = (yield from _merged(read.key, read.siblings, merge)) if read.exists else deepcopy(default)
    is_a_step = read.exists or (read.sharded in COMMUTING and current in (0, []))
    basis = basis_of(current) if is_a_step else ABSENT  # before the function, which may change it in place
    change = change_from(basis, encoded := (yield from _applied(read.key, function, current)))
    if len(change.fields) == 1 and len(siblings := read.siblings_by_field(change.fields[0])) > 1:
        current = yield from _merged(read.key, siblings, merge)
        change = change_from(basis, encoded := (yield from _applied(read.key, function, current)))
    return encoded, change


def _merged(key: str, siblings: list[Any], merge: Merge | None) -> Plan[Any]:
    if len(siblings) == 1:
        return siblings[0]
    if merge is None:
        raise Conflict(
            f"{key!r} has {len(siblings)} siblings, from plain writes that did not see each other. Give "
            "`update` a `merge`, such as `swarmctl.latest`, or settle them with `swarmctl resolve`."
        )
    return (yield Apply(merge, siblings))


def _applied(key: str, function: Callable[[Any], Any], current: Any) -> Plan[bytes]:
    if (value := (yield Apply(function, current))) is None:
        raise InvalidInput(
            f"The function that updates {key!r} returned None, so nothing was written. Have it return the new "
            "value. To store None, use `put` with `if_match`."
        )
    return encode_any_size(value)


def _stored_earlier(key: str, outcome: Outcome) -> Plan[Any]:
    """What the first `update` with an `op_id` stored in a register; None once that has been overwritten."""
    read = yield from read_key(key, 1)
    dot = (outcome.actor, outcome.counter - 1)  # the last is that of the `op_id`'s record
    versions = read.versions if read.kind == "register" else []
    return next((each.value for each in versions if (each.actor, each.counter) == dot), None)
