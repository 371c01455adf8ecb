"""Sending writes, and what their sender gets back."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from swarmctl.api.plan import Agent, Call, Pause, Plan, ask, operation
from swarmctl.model import limits
from swarmctl.model.errors import Conflict, LimitExceeded, OutcomeUnknown, SwarmError, Unavailable
from swarmctl.model.keys.write import Outcome, Write, check_wait
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.requests import Confirm, DeletesOf, MakeBatch, MakeWrite


class Written:
    """A write that is durable on the agent's replica. If it is not `committed` it is pending, and will be retried."""

    _value: Any = None
    _on_read: Callable[[], None] | None = None
    values: Mapping[str, Any] = {}
    """For a transaction, by key, what its `adjust`s left."""

    def __init__(self, client: Agent, key: str, w: QuorumSize | None, outcome: Outcome) -> None:
        self.key = key
        self._client = client
        self._w = w
        self._outcome = outcome
        if outcome.results and key:
            self.value = outcome.results[0]

    @property
    def value(self) -> Any:
        """What an `update` or an `adjust` stored, or what the function of a `transact` returned."""
        if self._on_read:
            self._on_read()
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._value = value

    @property
    def committed(self) -> bool:
        return self._outcome.committed

    @property
    def copies(self) -> int:
        """How many replicas are known to have it on disk."""
        return self._outcome.copies

    @property
    def servers(self) -> list[str]:
        return list(self._outcome.servers)

    @property
    def majority(self) -> bool:
        """Whether a majority of the deciders has it, so that every conditional write and fresh read sees it."""
        return self._outcome.majority

    @property
    def repeated(self) -> bool:
        """Whether its `op_id` was known, so that this call changed nothing."""
        return self._outcome.repeated

    def __repr__(self) -> str:
        return f"Receipt(key={self.key!r}, committed={self.committed}, copies={self.copies}, servers={self.servers})"

    @operation
    def wait(self, timeout: float | None = None) -> Plan[bool]:
        """Wait for the write to commit, and say whether it has."""
        client, before = self._client, self._outcome
        deadline = client._now() + (math.inf if timeout is None else check_wait(timeout, "`timeout`"))
        request = Confirm(before.actor, before.counter, self._w)
        after = yield from _confirm_until(client, request, before, lambda outcome: outcome.committed, deadline)
        self._outcome = after._replace(majority=before.majority or after.majority, repeated=before.repeated)
        return self.committed


def reach_majority(client: Agent, receipts: Sequence[Written], timeout: float) -> Plan[bool]:
    """Wait until a majority of the deciders has these writes, given in the order in which they were made."""
    deadline = client._now() + timeout
    # Whoever holds an actor's write holds its earlier ones.
    for last in {each._outcome.actor: each._outcome for each in receipts if not each.majority}.values():
        request = Confirm(last.actor, last.counter, None, of_deciders=True)
        if not (yield from _confirm_until(client, request, last, lambda outcome: outcome.majority, deadline)).majority:
            return False
    return True


def _confirm_until(
    client: Agent, request: Confirm, outcome: Outcome, is_enough: Callable[[Outcome], bool], deadline: float
) -> Plan[Outcome]:
    while not is_enough(outcome):
        with suppress(Unavailable):  # it is still pending while the replica is away
            outcome = yield from ask(request, min(max(deadline - client._now(), 1.0), 30.0))
        if is_enough(outcome) or (left := deadline - client._now()) <= 0:
            break
        yield Pause(min(left, 0.1))
    return outcome


def send_write(client: Agent, write: Write) -> Plan[Outcome]:
    ticket = client._take_ticket()
    try:
        outcome: Outcome = yield Call(MakeWrite(ticket, client._following_get(write)))
    except Conflict:
        client._give_back(ticket)
        raise
    client._give_back(ticket)
    return outcome


def send_batch(client: Agent, writes: DeletesOf | Sequence[Write]) -> Plan[tuple[list[Outcome], SwarmError | None]]:
    """The outcomes of those that were made, and the error of the first that was not."""
    if len(writes) > limits.BATCH_WRITES:
        raise LimitExceeded(f"A batch holds at most {limits.BATCH_WRITES:,} writes. Send several.")
    if not writes:
        return [], None
    ticket = client._take_ticket()
    if isinstance(writes, DeletesOf):
        client._forget_gets(writes.keys)
    else:
        writes = list(map(client._following_get, writes))
    answer = yield from ask(MakeBatch(ticket, writes))
    outcomes, refusal = answer.outcomes, answer.refusal
    if refusal is None:
        client._give_back(ticket)  # not after a refusal, which may have left a long delete on its lane
        return outcomes, None
    made = len(outcomes)
    if refusal.name == OutcomeUnknown.__name__:  # in a resend, those after it may have been made too
        story = f"The batch's first {made} writes were made, and the other {len(writes) - made} may have been."
    else:
        story = f"Write {made + 1} of the batch failed; the {made} before it were made."
    return outcomes, refusal._replace(text=f"{story} {refusal.text}").error()
