"""The operations of `api/`, for a caller that keeps no objects: it gets pages, and sealed receipts and leases."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import cast

from swarmctl.api import deletion, leases, reads
from swarmctl.api.leases import HeldLease
from swarmctl.api.plan import Emit, Plan, Planning, ask
from swarmctl.api.rates import RateLimiter
from swarmctl.api.reads import Entries, Reads
from swarmctl.api.receipts import Written, send_batch, send_write
from swarmctl.api.watching import Follower, countdown, follow
from swarmctl.api.writes import Writes
from swarmctl.model import limits
from swarmctl.model.encoding.values import check_text
from swarmctl.model.errors import InvalidInput, LimitExceeded, SwarmError
from swarmctl.model.keys.context import seal, unseal
from swarmctl.model.keys.read import Read, fold
from swarmctl.model.keys.write import Outcome, Write, check_quorum
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.queries import KEYS_PER_PAGE, ReadKey
from swarmctl.protocol.wire.requests import Release
from swarmctl.replica.http.arguments import checked
from swarmctl.replica.http.leases import HttpSemaphore, lease_fields, opened_lease
from swarmctl.replica.http.responses import (
    Fields,
    Response,
    answer,
    error_fields,
    json_line,
    read_json,
    reads_answer,
    refusal,
)
from swarmctl.replica.sharing import PIECE_BYTES

LARGEST_KEY_BYTES = 20 * limits.MIB
"""A register with all the siblings that it may have fits."""
LONGEST_WAIT = 300


class _Builder(Writes[Write]):
    def _write(self, write: Write) -> Write:
        return write


class _Receipt(Written, Planning):
    pass


class _RateLimit(RateLimiter, Planning):
    pass


class _AsInPython(Reads, Planning):
    _largest_key = LARGEST_KEY_BYTES


def public_names(kind: type) -> list[str]:
    return [name for name in vars(kind) if not name.startswith("_")]


READS, WRITES = public_names(Reads), public_names(Writes)


class HttpOperations(Writes[Plan[Response]]):
    """A read that is not written again here is served as the Python client has it."""

    def __init__(self, agent: str, lineage: Callable[[], bytes]) -> None:
        self._client = _AsInPython(agent, timeout=30.0)
        self._lineage = lineage

    def named(self, name: str) -> Callable[..., Plan[object]]:
        return cast("Callable[..., Plan[object]]", getattr(self, name, None) or getattr(self._client, name))

    def keys(
        self,
        prefix: str = "",
        after: str = "",
        limit: int = 1000,
        reverse: bool = False,
        r: QuorumSize | None = None,
        fresh: bool = False,
    ) -> Plan[Fields]:
        page = yield from reads.key_page(prefix, after, _one_page(limit), reads.whom_to_ask(r, fresh), reverse)
        return {"keys": reads.key_infos(page.keys), "next": page.rest}

    def scan(
        self,
        prefix: str = "",
        after: str = "",
        limit: int = 100,
        reverse: bool = False,
        r: QuorumSize | None = None,
        fresh: bool = False,
    ) -> Plan[Response]:
        r = reads.whom_to_ask(r, fresh)
        listed, rest = yield from reads.key_page(prefix, after, _one_page(limit), r, reverse)
        found = yield from _read_some(list(listed), r)
        return reads_answer(found, next=list(listed)[len(found) - 1] if len(found) < len(listed) else rest)

    def get_many(self, keys: list[str], r: QuorumSize | None = None, fresh: bool = False) -> Plan[Response]:
        wanted, r = reads.checked_keys(keys), reads.whom_to_ask(r, fresh)
        found, room = list[bytes](), LARGEST_KEY_BYTES
        while some := wanted[len(found) : len(found) + KEYS_PER_PAGE]:
            for key, page in (yield from reads.first_pages(some, r)):
                slots = yield from reads.all_slots(ReadKey, key, page, LARGEST_KEY_BYTES)
                if (room := room - 200 - sum(slot.size for slot in slots.values())) < 0:
                    raise LimitExceeded(f"These {len(wanted):,} keys are too much for one reply. Ask for fewer.")
                found.append(read_json(fold(key, slots, page.progress)))
        return reads_answer(found)

    def entries(
        self,
        key: str,
        cursor: str | None = None,
        limit: int = 1000,
        last: int | None = None,
        since: float | None = None,
        r: QuorumSize | None = None,
        fresh: bool = False,
    ) -> Plan[Entries]:
        r = reads.whom_to_ask(r, fresh)
        if last is not None:
            return reads.last_entries(key, cursor, last, since, r, LARGEST_KEY_BYTES)
        return reads.entry_page(key, cursor, _one_page(limit), since, r)

    def watch(self, prefix: str = "", timeout: float | None = None) -> Plan[None]:
        return follow(prefix, _Events(), countdown(self._client._now, timeout))

    def delete_prefix(
        self, prefix: str, w: QuorumSize | None = None, r: QuorumSize | None = None, fresh: bool = False
    ) -> Plan[Response]:
        return receipted(
            vars((yield from deletion.delete_prefix(self._client, prefix, w, reads.whom_to_ask(r, fresh))))
        )

    def batch(self, writes: object) -> Plan[Response]:
        if type(writes) is not list:
            raise InvalidInput('`writes` must be a list, such as [{"op": "incr", "key": "a"}].')
        if len(writes) > limits.BATCH_WRITES:
            raise LimitExceeded(f"A batch holds at most {limits.BATCH_WRITES:,} writes. Send several.")
        built = [write_in(fields, f"Write {number} of the batch") for number, fields in enumerate(writes, 1)]
        outcomes, refused = yield from send_batch(self._client, built)
        receipts = [receipt_fields(each.key, each.w, got) for each, got in zip(built, outcomes, strict=False)]
        if refused:
            return refusal(refused, receipts=receipts)
        return receipted({"committed": all(each.committed for each in outcomes), "receipts": receipts})

    def wait(self, key: str, receipt: str, timeout: float = 30) -> Plan[Response]:
        if type(timeout) not in (int, float) or not 0 <= timeout <= LONGEST_WAIT:
            raise InvalidInput(f"`timeout` is a number of seconds, from 0 to {LONGEST_WAIT}.")
        match unseal(check_text(key, may_be_empty=True), receipt, "receipt"):
            case ("receipt", str(actor), int(counter), w) if 0 <= counter < 2**62:
                w = w if w is None else check_quorum(w)
            case _:
                raise InvalidInput("That is not a receipt. Pass the `receipt` of a write, unchanged.")
        written = _Receipt(self._client, key, w, Outcome(actor, counter, False, 0, ()))
        yield from written.wait(timeout)
        return receipted(receipt_fields(key, w, written._outcome))

    def claim(self, key: str, ttl: float = 30, wait: float = 0) -> Plan[Response]:
        if tenure := (yield from leases.claim(self._client, key, ttl, wait)):
            return self._held(HeldLease(self._client, key, tenure))
        message = f"Another agent holds {key!r}."
        return answer({"error": "ClaimRefused", "message": message}, 409)

    def acquire(self, semaphore: str, size: int, ttl: float = 30, wait: float = 0) -> Plan[Response]:
        if lease := (yield from HttpSemaphore(self._client, semaphore, size).acquire(ttl, wait=wait)):
            return self._held(lease)
        return answer({"error": "ClaimRefused", "message": f"No place of {semaphore!r} is free."}, 409)

    def rate_limit(self, name: str, limit: float, per: float, amount: float = 1, wait: float = 0) -> Plan[Response]:
        if (yield from _RateLimit(self._client, name, limit, per).acquire(amount, wait=wait)):
            return answer({"name": name, "granted": True})
        return answer({"error": "RateLimited", "message": f"The rate of {name!r} is used up for now."}, 429)

    def renew(self, key: str, lease: str) -> Plan[Response]:
        yield from (held := self._opened(key, lease))._renew_once()
        return self._held(held)

    def release(self, key: str, lease: str) -> Plan[Fields]:
        held = self._opened(key, lease)
        yield from ask(Release(held._resource, held._tenure.lease_id))
        return {"key": key}

    def _write(self, write: Write) -> Plan[Response]:
        return receipted(receipt_fields(write.key, write.w, (yield from send_write(self._client, write))))

    def _held(self, lease: HeldLease) -> Response:
        return answer({"key": lease.key} | lease_fields(lease, self._lineage()))

    def _opened(self, key: str, sealed: str) -> HeldLease:
        return opened_lease(self._client, key, sealed, self._lineage())


_recent_lines: deque[tuple[Read, bytes]] = deque(maxlen=2)


class _Events(Follower):
    """It remembers no key, so after a gap it sends them all again, and the watcher works out which are gone."""

    def scanning(self) -> Plan[None]:
        yield Emit([json_line({"event": "scan"})])

    def scanned(self) -> Plan[None]:
        yield Emit([json_line({"event": "scanned"})])

    def changed(self, keys: list[str]) -> Plan[None]:
        if not keys:
            yield Emit([json_line({"event": "idle"})])
        while keys:
            lines = yield from _event_lines(keys)
            yield Emit(lines)
            del keys[: len(lines)]


def _event_lines(keys: Sequence[str]) -> Plan[list[bytes]]:
    lines = []
    for key, page in (yield from reads.first_pages(keys[:100], 1)):
        is_large = sum(slot.size for _, slot in page.slots) > PIECE_BYTES
        try:
            read = yield from reads.read_on(key, page, LARGEST_KEY_BYTES)
        except LimitExceeded as error:
            lines.append(json_line({"event": "key", "key": key, **error_fields(error)}))
            continue
        # Every watcher of a large key asks for the same line at about the same time.
        line = next((line for earlier, line in tuple(_recent_lines) if earlier == read), None) if is_large else None
        if line is None:
            line = read_json(read, b'"event": "key", ') + b"\n"
            if is_large:
                _recent_lines.appendleft((read, line))
        lines.append(line)
    return lines


def _read_some(keys: Sequence[str], r: QuorumSize | None) -> Plan[list[bytes]]:
    """As many of the first keys as fit in a page. One that is too large does not hold up the others."""
    found = []
    for key, page in (yield from reads.first_pages(keys, r)):
        try:
            found.append(read_json((yield from reads.read_on(key, page, LARGEST_KEY_BYTES))))
        except LimitExceeded as error:
            found.append(json_line({"key": key, **error_fields(error)}).rstrip())
    return found


def write_in(fields: object, which: str) -> Write:
    try:
        if type(fields) is not dict or type(op := fields.pop("op", None)) is not str or op not in WRITES:
            raise InvalidInput(f"It must be an object whose `op` is one of: {', '.join(WRITES)}.")
        build: Callable[..., Write] = getattr(_Builder(), op)
        return build(**checked(op, build, fields))
    except SwarmError as error:
        raise type(error)(f"{which} is not valid, so none was made. {error}") from None


def receipt_fields(key: str, w: QuorumSize | None, outcome: Outcome) -> Fields:
    sealed = seal(key, ("receipt", outcome.actor, outcome.counter, w))
    shown = {"committed": outcome.committed, "copies": outcome.copies, "servers": outcome.servers}
    shown |= {"majority": outcome.majority, "repeated": outcome.repeated}
    shown |= {"value": outcome.results[0]} if outcome.results and key else {}
    return {"key": key, **shown, "receipt": sealed}


def receipted(fields: Fields) -> Response:
    return answer(fields, 200 if fields["committed"] else 202)


def _one_page(limit: int) -> int:
    """What is no number is refused later."""
    return min(limit, KEYS_PER_PAGE) if type(limit) is int else limit
