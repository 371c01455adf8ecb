"""Where a client's writes go: a plain one is made here, and any other is a transaction for the deciders."""

from __future__ import annotations

from collections.abc import Sequence

from swarmctl.model import limits
from swarmctl.model.errors import InvalidInput, LimitExceeded, SwarmError
from swarmctl.model.keys.transaction import TransactionSpec
from swarmctl.model.keys.write import Outcome, Ticket, Write
from swarmctl.protocol.decided.transactions.replica import TransactionService
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.requests import Requests
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire.frames import Failure
from swarmctl.protocol.wire.requests import BatchOutcome, DeletesOf, MakeBatch, MakeWrite, TryTransaction
from swarmctl.protocol.writes.blind import is_blind
from swarmctl.protocol.writes.once import OnceOnly
from swarmctl.protocol.writes.plain import PlainWrites

_WRITES_AT_ONCE, _DELETES_AT_ONCE = 2000, 3800
"""Either takes some 50 ms. A full batch of deletes ends in a shorter step, which is the one that it waits for."""


class WriteRouter:
    def __init__(
        self, env: Environment, author: Author, once: OnceOnly, plain: PlainWrites, transactions: TransactionService
    ) -> None:
        self._env = env
        self._author = author
        self._once = once
        self._plain = plain
        self._transactions = transactions

    def serve(self, requests: Requests) -> None:
        spawn = self._env.scheduler.spawn
        requests.on(MakeWrite, self._single)
        requests.on(MakeBatch, lambda agent, it: spawn(self._batch(agent, it.ticket, it.writes)))
        requests.on(TryTransaction, lambda agent, it: spawn(self._transactions.attempt(agent, it)))

    def _single(self, agent: str, request: MakeWrite) -> Promise[Outcome]:
        if request.write.needs_deciders:
            return self._transactions.make(agent, request.ticket, TransactionSpec.of(request.write))
        return self._plain.single(agent, request.ticket, request.write)

    async def _batch(self, agent: str, ticket: Ticket, writes: Sequence[Write]) -> BatchOutcome:
        """Makes them in order, up to the first that is refused, and returns its error too."""
        if len(writes) > limits.BATCH_WRITES:
            raise LimitExceeded(f"A batch holds at most {limits.BATCH_WRITES:,} writes. Send several.")
        runs: list[tuple[int, Promise[Outcome]]] = []
        number = pause_at = 0
        refusal, only_deletes = None, type(writes) is DeletesOf
        while number < len(writes):
            if number and (number == pause_at or self._env.store.is_step_full):
                is_bulk = writes[number].op == "delete"  # each may be of a thousand slots
                await (self._author.between_steps() if is_bulk else self._env.scheduler.after_sending())
            if number == pause_at and only_deletes:
                pause_at += _DELETES_AT_ONCE
            elif number == pause_at:
                pause_at += _WRITES_AT_ONCE
                self._env.store.prefetch([each.key for each in writes[number:pause_at] if not is_blind(each)])
            try:
                count, outcome = self._make_some(agent, ticket, number, writes[number:pause_at])
                if writes[number].needs_deciders or outcome in self._once.running.values():
                    await outcome  # what follows must not overtake it
            except SwarmError as error:
                refusal = Failure.of(error)
                break
            runs.append((count, outcome))
            number += count
        return BatchOutcome([(count, await outcome) for count, outcome in runs], refusal)

    def _make_some(
        self, agent: str, batch: Ticket, number: int, writes: Sequence[Write]
    ) -> tuple[int, Promise[Outcome]]:
        """The first of them, which has this number in its batch, and any that can go with it."""
        if writes[0].needs_deciders:
            own = batch._replace(lane=b"%b.%d" % (batch.lane, number))
            return 1, self._transactions.make(agent, own, TransactionSpec.of(writes[0]))
        count, outcome = self._plain.short_run(agent, ticket := self._shared_ticket(batch, number), writes)
        return (count, outcome) if outcome else (1, self._plain.write(agent, ticket, writes[0]))

    def _shared_ticket(self, batch: Ticket, number: int) -> Ticket:
        """Plain writes are made in order, so they share a lane, and the record of the last vouches for the others.

        It does so only for writes by the same actor. Each actor therefore has a lane, and each decided write too.
        """
        store, first, lanes = self._env.store, batch.sequence * limits.BATCH_WRITES, 0
        sequence = first + number
        if first + limits.BATCH_WRITES >= 2**62:
            raise InvalidInput("The batch's ticket is past any that a client can reach.")
        while True:
            done = store.operation(lane := b"%b+%d" % (batch.lane, lanes))
            is_full = done is not None and first <= done.sequence < sequence and done.actor != self._author.actor()
            if not is_full or (lane, sequence) in self._once.running or lane in store.state.long_deletes:
                return Ticket(lane, sequence, batch.lineage)
            lanes += 1
