"""One write as it is carried out, and what the contention log is told of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from swarmctl.model.keys.read import Parts
from swarmctl.model.keys.sharding import Change
from swarmctl.model.keys.write import Write
from swarmctl.model.recording.attempt import Attempt, Outcome
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.runtime.environment import EditEnvironment

_NO_CHANGE = Change("")
_AFTER_DISTURBED = Attempt(0.0, "", "", "write", "")[Attempt._fields.index("disturbed") + 1 : -1]
_NO_KEYS: Mapping[str, int] = {}


class Findings(NamedTuple):
    """What a look at all of a large key found, in steps, so that its edit can take one."""

    through: Clock
    """The store's progress when the looking began. Every member under it was looked at."""
    is_as_read: bool = True
    members: Parts | None = None
    """For sharding and its undo, the fields and entries. None if they are more than a register can hold."""
    to_erase: Mapping[bytes, Slot] = {}
    """Those of them that `through` does not suffice to erase: each actor's last entry, and fields beyond a gap."""


class Edit(NamedTuple):
    write: Write
    """If it is conditional, its condition is known to hold."""
    writer: str
    waited: float = 0.0
    """How long it stood in line."""
    findings: Findings | None = None
    expires: float | None = None
    """The value's end in swarm time, in place of a `ttl`."""
    in_transaction: bool = False
    call: bytes = b""
    """For the record of its `op_id`."""


class Observer:
    def __init__(self, env: EditEnvironment, membership: Membership) -> None:
        self._env = env
        self._membership = membership

    def increment(self, key: str, writer: str) -> None:
        now, disturbed = self._env.time.now, self._membership.disturbed
        self._env.observe(Attempt(now, key, writer, "write", "counter", disturbed=disturbed))

    def blind_writes(
        self, writer: str, writes: Sequence[Write], keys: list[str], changes: list[Change], depths: list[int]
    ) -> None:
        """Of the first of these writes, one for each change. Those in a row with the same change are told as one."""
        now, observe, rest = self._env.time.now, self._env.observe, (self._membership.disturbed, *_AFTER_DISTURBED)
        end = 0
        for (shape, step, fields), run in groupby(changes):
            start, end = end, end + len(list(run))
            is_put, step = shape != "delete", step if shape == "delta" else 0
            first = (now, keys[start], writer, "write", "register", "", depths[start], writes[start].seconds)
            alike = (
                dict(zip(keys[start + 1 : end], depths[start + 1 : end], strict=True)) if end > start + 1 else _NO_KEYS
            )
            observe(tuple.__new__(Attempt, (*first, shape, is_put, fields, step, *rest, alike)))

    def retry(self, edit: Edit) -> None:
        write = edit.write
        kind = "per-agent" if write.op == "put_own" else key_view.kind_of(self._env.store, write.key) or "register"
        fields = write.change.fields if write.change and kind == "map" else ()
        self.write(edit, kind, outcome="retry", slot=fields[0] if fields else "", change=write.change)

    def write(
        self,
        edit: Edit,
        kind: str,
        *,
        outcome: Outcome = "write",
        slot: str = "",
        depth: int = 0,
        change: Change | None = None,
        overwrote: bool = False,
    ) -> None:
        write, (shape, number, fields) = edit.write, change or _NO_CHANGE
        self._env.observe(
            tuple.__new__(
                Attempt,
                (  # calling the class takes several times as long
                    self._env.time.now,
                    write.key,
                    edit.writer,
                    outcome,
                    kind,
                    slot,
                    depth,
                    write.seconds,
                    shape,
                    write.op == "put" and write.context is None,
                    fields,
                    number if shape in ("delta", "adjust") else 0,
                    self._membership.disturbed,
                    edit.waited,
                    write.after_get is not None,
                    overwrote,
                    edit.in_transaction,
                    write.usage,
                    write.ttl is not None,
                    _NO_KEYS,
                ),
            )
        )
