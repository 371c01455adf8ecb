"""Transactions as a client makes them: read, note what to write, and have the deciders check the reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar, cast

from swarmctl.api.hot_keys import Slots
from swarmctl.api.leases import HeldLease
from swarmctl.api.models import Model, check_model, from_stored, to_stored, typed_read, with_typed_functions
from swarmctl.api.plan import Agent, Apply, Call, Plan, operation
from swarmctl.api.queues import HeldTask, new_tasks
from swarmctl.api.reads import read_key
from swarmctl.api.receipts import Written
from swarmctl.api.writes import Writes
from swarmctl.model.encoding.values import check_text, decode
from swarmctl.model.errors import Conflict, InvalidInput
from swarmctl.model.keys import tasks
from swarmctl.model.keys.context import Context
from swarmctl.model.keys.read import Read, fold
from swarmctl.model.keys.sharding import change_from
from swarmctl.model.keys.transaction import GUESSED, KeyCheck, LeaseUse, TaskPut, TransactionSpec
from swarmctl.model.keys.write import Outcome, Write, check_quorum
from swarmctl.model.slots import kinds
from swarmctl.model.slots.leases import Ending
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.requests import Attempted, TryTransaction

Merge = Callable[[list[Any]], Any]
W = TypeVar("W", bound=Written)


class Known:
    """What an attempt may go on from without reading: what the last refusal said of the keys, or at first, guesses."""

    def __init__(self, client: Agent, refusal: Attempted | None = None) -> None:
        self._client = client
        self._refusal = refusal
        self.preview = refusal.preview if refusal else None

    def slots_of(self, key: str) -> Slots | None:
        if self._refusal:
            return (self._refusal.slots or {}).get(key)
        if guess := self._client._hot_keys.guess(key, self._client._now()):
            self.preview = GUESSED
        return guess


class Proposal(NamedTuple):
    """What one run of the user's function came to."""

    transaction: TransactionSpec
    error: Exception | None = None
    """If it raised. Then the transaction has only its checks."""


def until_unchanged(
    client: Agent, propose: Callable[[Known], Plan[Proposal]], seconds: float, send: Callable[..., Plan[Attempted]]
) -> Plan[Outcome]:
    """Try until no check fails. The function's error is raised only once the deciders have borne out what it read."""
    turn, ends_at, known, attempts = client._random_bytes(8), client._now() + seconds, Known(client), 0
    while True:
        transaction, error = yield from propose(known)
        patience = max(0.0, ends_at - client._now())
        if known.preview == GUESSED:
            transaction = transaction.as_guess()
        elif known.preview is not None:
            transaction = transaction._replace(preview=known.preview)
        outcome = (attempted := (yield from send(transaction, turn, patience))).outcome
        if outcome and error and not outcome.repeated:  # in a repeat it may have refused the first call's own result
            raise error
        if outcome:
            return outcome
        client._hot_keys.note(attempted.slots or {}, now := client._now(), are_hot=attempted.is_line_long)
        known, attempts = Known(client, attempted), attempts + 1
        if now >= ends_at and transaction.preview != GUESSED:
            raise Conflict(
                f"{attempted.changed!r} changed under each of {attempts} attempts in {seconds:g} s. "
                "`swarmctl contention-report` says what to do about it."
            )


def commit(client: Agent, transaction: TransactionSpec, turn: bytes | None, patience: float) -> Plan[Attempted]:
    transaction.check_size()
    ticket = client._take_ticket()
    attempted: Attempted = yield Call(TryTransaction(ticket, transaction, turn, patience), patience + client._timeout)
    client._give_back(ticket)
    return attempted


def merged(key: str, siblings: list[Any], merge: Merge | None) -> Plan[Any]:
    if len(siblings) == 1:
        return siblings[0]
    if merge is None:
        raise Conflict(
            f"{key!r} has {len(siblings)} siblings, from plain writes that did not see each other. Give "
            "a `merge`, such as `swarmctl.latest`, or settle them with `swarmctl resolve`."
        )
    return (yield Apply(merge, siblings))


class TasksToPut:
    """A queue, inside a transaction."""

    def __init__(self, opened: OpenTransaction[Any], name: str, model: Model) -> None:
        self._opened, self.name, self._model = opened, tasks.check_name(name), check_model(model)

    def put(
        self,
        value: Any,
        *,
        id: str | None = None,
        priority: float = 0,
        delay: float = 0,
        max_attempts: int = 5,
        backoff: float = 1,
        keep: float = tasks.DAY,
        after: Iterable[tasks.Named] = (),
        timeout: float | None = None,
    ) -> str:
        """As a queue's `put`. Returns the task's id."""
        self._opened._check_is_open()
        like = tasks.NewTask("", b"", priority, delay, max_attempts, backoff, keep, cast(Any, after), timeout)
        (task,) = new_tasks(self._opened._client, self.name, [(id, to_stored(self._model, value))], like)
        self._opened._tasks.append(TaskPut(self.name, task))
        return task.id


class OpenTransaction(Writes[None], Generic[W]):
    """Its writes are only noted. They are made together, if all that it has read is still true, or not at all."""

    def __init__(
        self,
        client: Agent,
        receipt: type[W],
        w: QuorumSize | None,
        op_id: str | None,
        known: Known | None = None,
    ) -> None:
        self._client = client
        self._receipt = receipt
        self._w = w if w is None else check_quorum(w)
        self._op_id = op_id if op_id is None else check_text(op_id, "op_id")
        self._known = known
        self._began = client._now()
        self._reads: dict[str, Read] = {}
        self._checks: dict[tuple[str, str | None], KeyCheck] = {}
        """By key and field."""
        self._writes: list[Write] = []
        self._written_keys: set[str] = set()
        self._tasks: list[TaskPut] = []
        self._leases: dict[HeldLease, Ending | None] = {}
        self._is_over = False
        self._is_an_attempt = False
        """Whether `transact` made it, and so will send it."""
        self.receipt: W | None = None
        """Once it is made."""

    @operation
    def get(self, key: str, *, merge: Merge | None = None, model: Model = None) -> Plan[Read]:
        """The key, with this transaction's own `put` or `delete` of it. `merge` makes one value of any siblings."""
        return typed_read(model, (yield from with_typed_functions(model, key, self._get(key, merge), merge)))

    def _get(self, key: str, merge: Merge | None) -> Plan[Read]:
        self._check_is_open()
        own = self._writes_to(key)
        if own and own[-1].op in ("put", "delete"):
            read = fold(key, {})
            if own[-1].op == "delete" or not isinstance(encoded := own[-1].value, bytes):
                return read
            return replace(read, exists=True, kind="register", value=(value := decode(encoded)), siblings=[value])
        if own:
            raise InvalidInput(f"A transaction can't read {key!r} after its own `{own[-1].op}` of it. Read it first.")
        read = yield from self._read(key)
        self._check(key, read.seen_in_short(), None)
        return replace(read, value=(yield from merged(key, read.siblings, merge))) if len(read.siblings) > 1 else read

    @operation
    def get_field(
        self, key: str, field: str, default: Any = None, *, merge: Merge | None = None, model: Model = None
    ) -> Plan[Any]:
        """One field of a map. A write to another field does not make the transaction run again."""
        default = None if default is None else to_stored(model, default)
        value = yield from with_typed_functions(model, key, self._get_field(key, field, default, merge), merge)
        return None if value is None else from_stored(model, value, f"The field {field!r} of {key!r}")

    def _get_field(self, key: str, field: str, default: Any, merge: Merge | None) -> Plan[Any]:
        check_text(field, "field", may_be_empty=True)
        for write in reversed(self._writes_to(key)):
            if write.op not in ("set_field", "delete_field"):
                return _field_of((yield from self._get(key, merge)), field, default)
            if write.field == field:
                return decode(write.value) if isinstance(write.value, bytes) else default
        read = yield from self._read(key)
        self._check(key, read.seen() if read.sharded == "per-agent" else read.seen_of_fields([field]), field)
        siblings = read.siblings_by_field(field) or read.siblings or [None]
        return (yield from merged(key, [_field_of(replace(read, value=it), field, default) for it in siblings], merge))

    def require(self, lease: HeldLease) -> None:
        """Take effect only while this claim, task or place in a semaphore is held. If it is not, raise LeaseLost."""
        self._check_is_open()
        if not isinstance(lease, HeldLease):
            raise InvalidInput(f"That is no lease, but {type(lease).__name__}. Pass what `claim` or `take` gave.")
        self._leases.setdefault(lease, None)

    def done(self, task: HeldTask, result: Any = None) -> None:
        """Finish the task too. A task may run twice, but what is written together with its `done` is written once."""
        if not isinstance(task, HeldTask):
            raise InvalidInput(f"That is no task, but {type(task).__name__}. Pass what `take` gave.")
        ending = task._success(result)
        self.require(task)
        self._leases[task] = ending
        task._is_about_to_end = lambda: not self._is_over

    def queue(self, name: str, *, model: Model = None) -> TasksToPut:
        self._check_is_open()
        return TasksToPut(self, name, model)

    @operation
    def commit(self) -> Plan[W]:
        """The end of a `with` block does this. Raises Conflict if something that it read has changed."""
        self._check_is_open()
        if self._is_an_attempt:
            raise InvalidInput("`transact` commits when its function returns. Take out the `commit` or the `with`.")
        outcome, changed, *_ = yield from self._send(self._transaction(), None, min(10.0, self._client._timeout))
        if outcome is None:
            raise Conflict(f"{changed!r} is not as expected, so nothing was written. `transact` would try again.")
        return self._receipt_for(outcome)

    def _read(self, key: str) -> Plan[Read]:
        """Each key is read once, so that two looks at it agree. The caller gets a copy that it may change."""
        self._check_is_open()
        if (read := self._reads.get(check_text(key))) is None:
            slots = self._known.slots_of(key) if self._known else None
            read = fold(key, dict(slots)) if slots is not None else (yield from read_key(key, None))
            self._reads[key] = read
            return read
        return read.again()

    def _check(self, key: str, context: Context, field: str | None) -> None:
        """Also for a caller that did its own reading. The fields of a key that is sharded per agent are its rows."""
        check = KeyCheck(key, context)
        if field is not None:
            slot_ids = kinds.REGISTER, kinds.named(kinds.FIELD, field), kinds.named(kinds.ROW, field)
            check = check._replace(slot_ids=slot_ids)
        if self._checks.setdefault((key, field), check) != check:
            raise InvalidInput(f"{key!r} is checked against two contexts, and only one can be true. Read it once.")

    def _write(self, write: Write) -> None:
        self._check_is_open()
        if write.op in ("shard", "unshard"):
            raise InvalidInput(f"A transaction can't {write.op} a key. Do that by itself.")
        if write.op_id is not None or write.w is not None:
            raise InvalidInput("In a transaction, `op_id` and `w` belong to the whole. Give them where it begins.")
        if (
            write.op == "put"
            and write.context is None
            and write.key in self._reads
            and (write.key, None) in self._checks
            and not (self._known and self._known.preview == GUESSED)  # it will not be made
        ):
            write = self._as_edit_of_read(write)
        self._writes.append(write)
        self._written_keys.add(write.key)

    def _writes_to(self, key: str) -> list[Write]:
        return [write for write in self._writes if write.key == key] if check_text(key) in self._written_keys else []

    def _as_edit_of_read(self, put: Write) -> Write:
        """It then carries the read's check, and says what it changed, which is all that a map takes."""
        earlier = self._writes_to(put.key)
        if any(write.op != "put" for write in earlier) or not isinstance(put.value, bytes):
            return put
        context = self._checks[put.key, None].context
        if earlier:
            self._writes = [it for it in self._writes if it.key != put.key or it.context not in (None, context)]
        read = self._reads[put.key].again()
        change = change_from(read.basis(), put.value)
        return put._replace(context=context, conditional=True, change=change)

    def _transaction(self, *, only_checks: bool = False) -> TransactionSpec:
        self._is_over = True
        checks = list(self._checks.values())
        if only_checks:
            return TransactionSpec(checks, op_id=self._op_id)
        seconds, writes = self._client._now() - self._began, self._writes
        if writes:
            writes = [writes[0]._replace(seconds=seconds), *writes[1:]]
        carried = {write.key: write.context for write in writes if write.conditional and write.op == "put"}
        checks = [check for check in checks if carried.get(check.key) is not check.context]
        uses = [LeaseUse(it._resource, it._tenure.lease_id, ending) for it, ending in self._leases.items()]
        return TransactionSpec(checks, writes, self._tasks, uses, self._w, self._op_id)

    def _send(self, transaction: TransactionSpec, turn: bytes | None, patience: float) -> Plan[Attempted]:
        """A task that it finishes is renewed until the answer comes, since it may have to be tried again."""
        ending = [task for task, how in self._leases.items() if how and transaction.leases]
        attempted = Attempted(None)
        for task in ending:
            task._is_ending = True
        try:
            attempted = yield from commit(self._client, transaction, turn, patience)
        finally:
            for task in ending:
                if attempted.outcome and not attempted.outcome.repeated and isinstance(task, HeldTask):
                    task._note_done()
                task._is_ending = False
        return attempted

    def _receipt_for(self, outcome: Outcome) -> W:
        self.receipt = receipt = self._receipt(self._client, kinds.NO_KEY, self._w, outcome)
        adjusted = [write.key for write in self._writes if write.op == "adjust"]
        receipt.values = (
            dict(zip(adjusted, outcome.results, strict=True)) if len(adjusted) == len(outcome.results) else {}
        )
        return receipt

    def _check_is_open(self) -> None:
        if self._is_over:
            raise InvalidInput("The transaction is over. Use it only inside its function or its `with` block.")


def transact(
    client: Agent,
    begin: Callable[[Known], OpenTransaction[W]],
    run: Callable[[OpenTransaction[W]], Plan[Any]],
    seconds: float,
) -> Plan[W]:
    """`run` calls the user's function."""
    opened: OpenTransaction[W]
    result = None

    def propose(known: Known) -> Plan[Proposal]:
        nonlocal opened, result
        opened, result = begin(known), None
        opened._is_an_attempt = True
        try:
            result = yield from run(opened)
        except Exception as error:
            if not opened._checks and opened._op_id is None:
                raise
            return Proposal(opened._transaction(only_checks=True), error)
        return Proposal(opened._transaction())

    def send(transaction: TransactionSpec, turn: bytes, patience: float) -> Plan[Attempted]:
        attempted = yield from opened._send(transaction, turn, patience)
        is_final = attempted.preview is None and transaction.preview is None
        if not attempted.outcome and is_final and attempted.changed not in opened._reads:  # a retry would do the same
            raise Conflict(f"{attempted.changed!r} is not as its `if_match` or `if_absent` says. Nothing was written.")
        return attempted

    outcome = yield from until_unchanged(client, propose, seconds, send)
    receipt = opened._receipt_for(outcome)
    receipt.value = None if outcome.repeated else result
    return receipt


def _field_of(read: Read, field: str, default: Any) -> Any:
    if read.exists and not isinstance(read.value, dict):
        raise InvalidInput(f"{read.key!r} holds no fields. Read it with `get`.")
    return read.value.get(field, default) if read.exists else default
