"""A transaction as a client asks for it: checks, and what to do if they all hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from swarmctl.model import limits
from swarmctl.model.encoding.values import Key
from swarmctl.model.errors import LimitExceeded
from swarmctl.model.keys.context import NOTHING, Context
from swarmctl.model.keys.tasks import NewTask, check_ending, check_name, check_new
from swarmctl.model.keys.write import OpId, Write, check_id
from swarmctl.model.slots import kinds
from swarmctl.model.slots.leases import Ending, Resource
from swarmctl.model.swarm.config import QuorumSize

GUESSED = -1
"""As a `preview`, it is no term's. So the attempt is always refused. See `api/hot_keys.py`."""


class KeyCheck(NamedTuple):
    """Holds if the key is still as the read with this context found it."""

    key: Key
    context: Context
    slot_ids: tuple[bytes, ...] | None = None
    """The slots that it is about, if that is not all of the key."""


def check_of_fields(key: str, context: Context, names: Sequence[str]) -> KeyCheck:
    """The register is checked too, because a sharded map's fields are read on top of it."""
    return KeyCheck(key, context, (kinds.REGISTER, *(kinds.named(kinds.FIELD, name) for name in names)))


class TaskPut(NamedTuple):
    queue: Annotated[str, check_name]
    task: Annotated[NewTask, check_new]


class LeaseUse(NamedTuple):
    """The transaction takes effect only while the agent holds this lease."""

    resource: Resource
    id: Annotated[bytes, check_id]
    ending: Annotated[Ending, check_ending] | None = None
    """If given, the transaction also ends the lease."""


class TransactionSpec(NamedTuple):
    checks: Sequence[KeyCheck] = ()
    writes: Sequence[Write] = ()
    """In order. A conditional one brings a check of its own, which is made before any write."""
    tasks: Sequence[TaskPut] = ()
    leases: Sequence[LeaseUse] = ()
    w: QuorumSize | None = None
    op_id: OpId | None = None
    op_key: str = kinds.NO_KEY
    """A call on one key, such as `update`, names it here: its `op_id` belongs to that key, as a plain write's does."""
    preview: int | None = None
    """If it went on from writes that were not decided yet, the term that drafted them. It is void in any other."""
    guess_seconds: float = 0.0
    """For a guess that has no write to say how long its attempt took."""

    @classmethod
    def of(cls, write: Write) -> TransactionSpec:
        return cls(
            (), (write if write.op_id is None else write._replace(op_id=None),), (), (), write.w, write.op_id, write.key
        )

    @property
    def has_effect(self) -> bool:
        return bool(self.writes or self.tasks) or any(use.ending for use in self.leases)

    def as_guess(self) -> TransactionSpec:
        """It will be refused, so its keys are enough. One with an `op_id` stays whole, as that may be in doubt."""
        checks = [KeyCheck(key, NOTHING) for key in self.checked_keys]
        if self.op_id is not None or not checks:
            return self._replace(preview=GUESSED)
        return TransactionSpec(checks, (), (), (), None, None, self.op_key, GUESSED, self.seconds)

    @property
    def seconds(self) -> float:
        """What the client has spent on this attempt."""
        return self.writes[0].seconds if self.writes else self.guess_seconds

    @property
    def keys(self) -> list[str]:
        keys = [write.key for write in self.writes]
        return [check.key for check in self.checks] + keys if self.checks else keys

    @property
    def checked_keys(self) -> list[str]:
        keys = [write.key for write in self.writes if write.conditional]
        if self.checks or len(keys) > 1:
            return list(dict.fromkeys([check.key for check in self.checks] + keys))
        return keys

    @property
    def lone_write(self) -> Write | None:
        """Its write, if it is a call on one key."""
        is_lone = self.op_key and len(self.writes) == 1 and not (self.checks or self.tasks or self.leases)
        return self.writes[0] if is_lone else None

    @property
    def size(self) -> int:
        """The bytes of its values."""
        size = 0  # in plain loops, since this is asked several times of every `update`
        for write in self.writes:
            size += len(write.value) if type(write.value) is bytes else 0
        for use in self.leases:
            size += len(use.ending.result) if use.ending else 0
        for put in self.tasks:
            size += put.task.size
        return size

    def check_size(self) -> None:
        if (
            parts := len(self.checks) + len(self.writes) + len(self.tasks) + len(self.leases)
        ) > limits.TRANSACTION_PARTS:
            raise LimitExceeded(
                f"The transaction has {parts:,} reads, writes, tasks and leases, and the limit is "
                f"{limits.TRANSACTION_PARTS:,}. Nothing was written. Split it, or use a batch."
            )
        if self.size > limits.TRANSACTION_BYTES:
            raise LimitExceeded(
                f"The transaction's values take {self.size:,} bytes, and the limit is {limits.TRANSACTION_BYTES:,}. "
                "Nothing was written. Put large values under keys of their own first, and refer to those."
            )
