"""A client's write, from admission to its quorum, taking effect once however often it is sent."""

from __future__ import annotations

from collections.abc import Coroutine, Iterator, Sequence
from contextlib import suppress

from swarmctl.model import limits
from swarmctl.model.errors import (
    Conflict,
    InvalidInput,
    LimitExceeded,
    NotTakingWrites,
    OutcomeUnknown,
    Overloaded,
    StorageFailed,
    SwarmError,
    Unavailable,
)
from swarmctl.model.keys.write import Outcome, Ticket, Write
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import covers
from swarmctl.protocol.consensus.client import unknown_outcome
from swarmctl.protocol.keyspace import key_view, op_ids
from swarmctl.protocol.keyspace.deletes import extent_of
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.state import LongDelete
from swarmctl.protocol.runtime.storage import DedupRecord
from swarmctl.protocol.wire.conditional import Preview, WriteIf
from swarmctl.protocol.wire.frames import Failure
from swarmctl.protocol.wire.requests import Attempted, BatchOutcome, MakeWrite, TryUpdate
from swarmctl.protocol.writes.conditional import Conditional
from swarmctl.protocol.writes.edits import Edits, becomes_plain
from swarmctl.protocol.writes.increments import Increments

_WRITES_AT_ONCE = 250
_PATIENCE = 10.0
"""How long a write with `if_match` waits in line."""
_CATCHING_UP = 3.0
_ASKED = DedupRecord(-1, "", 0)
"""Under an `op_id`: it was sent to the deciders, and no answer is known."""
_NOT_MADE = DedupRecord(-2, "", 0)


class _Refused(Conflict):
    """By the deciders, and this store now holds the key as they do. With a preview, as they are about to."""

    def __init__(self, text: str, preview: Preview | None) -> None:
        super().__init__(text)
        self.preview = preview


class Writer:
    def __init__(
        self, env: Environment, author: Author, edits: Edits, quorum: WriteQuorum, conditional: Conditional
    ) -> None:
        self._env = env
        self._store = env.store
        self._author = author
        self._edits = edits
        self._quorum = quorum
        self._conditional = conditional
        self._under_way: dict[tuple[bytes, int], Promise[Outcome]] = {}
        self.is_draining = False
        self._increments = Increments(env, author, edits, quorum)

    def single(self, agent: str, request: MakeWrite) -> Promise[Outcome]:
        ticket, write = request.ticket, request.write
        if ticket.lineage is None and self._increments.takes(ticket, write):
            done = self._store.operation(ticket.lane)
            if done is None or done.sequence < ticket.sequence:
                self.check_open()
                return self._increments.add(agent, ticket, write, self._env.config.copies_for(write.w))
        return self.write(agent, ticket, write)

    def write(
        self, agent: str, ticket: Ticket, write: Write, turn: bytes | None = None, patience: float = _PATIENCE
    ) -> Promise[Outcome]:
        self._increments.make()
        store, w = self._store, self._env.config.copies_for(write.w)
        name, sequence = ticket.lane, ticket.sequence
        if write.op_id is not None:
            name, sequence = op_ids.name_of(agent, write), 0
        done = store.operation(name) if write.op_id is None else self._recall(name)
        if done and done.sequence >= sequence:
            self._env.counters["repeats"] += 1
            return self._env.scheduler.spawn(self._confirm(write, done, w))
        if (under_way := self._under_way.get((name, sequence))) and not under_way.done:
            return under_way
        if name in store.state.long_deletes:
            return self._resume(name)
        if ticket.lineage is not None and ticket.lineage != store.state.lineage:
            raise OutcomeUnknown(
                f"{self._env.name}'s store may have been replaced while a write to {write.key!r} was under way, "
                "so it can't tell whether that was made. Read the key before you repeat it."
            )
        if write.op_id is not None and not store.state.filled:
            raise NotTakingWrites(
                f"{self._env.name}'s store is new or was replaced, and it has yet to learn which `op_id`s were used."
            )
        is_blind_delete = write.op == "delete" and write.context is None and not write.needs_deciders
        if is_blind_delete or write.extent:
            write = write._replace(extent=extent_of(store, write.key) if is_blind_delete else None)
        if not write.needs_deciders:
            self.check_open()
            if self._lacks_what_it_saw(write):
                return self._start(name, sequence, self._once_caught_up(agent, name, sequence, write, w))
            return self._make(agent, name, sequence, write, w)
        is_resent = ticket.lineage is not None or done == _ASKED
        if is_resent and store.error:
            raise unknown_outcome(StorageFailed(f"{self._env.name} can't store writes: {store.error}"))
        if not is_resent:  # one that is, and is turned away, would pass for one that was never made
            self.check_open()
        # Once the deciders may have made it, only they can say that they did not.
        if becomes_plain(store, write) and not is_resent and write.preview is None:
            return self._make(agent, name, sequence, write, w)
        if write.op_id is not None:
            store.remember(name, _ASKED)
        command = WriteIf(agent, ticket, name, sequence, write, turn, patience)
        return self._start(name, sequence, self._decide(command, w, is_resent))

    async def update(self, agent: str, request: TryUpdate) -> Attempted:
        try:
            return Attempted(await self.write(agent, request.ticket, request.write, request.turn, request.patience))
        except _Refused as refusal:
            if refusal.preview:
                return Attempted(None, [(kinds.REGISTER, refusal.preview.slot)], refusal.preview.id)
            slots, more = key_view.page_of(key_view.readable(self._store, request.write.key))
            return Attempted(None, None if more else slots)
        except Conflict:
            return Attempted(None)

    async def find(self, agent: str, write: Write) -> Outcome | None:
        done = self._recall(op_ids.name_of(agent, write))
        if done is None or done.sequence < 0:
            return None
        return await self._confirm(write, done, self._env.config.copies_for(write.w))

    def _recall(self, name: bytes) -> DedupRecord | None:
        done = self._store.operation(name)
        return op_ids.recall(self._env, name) or done if done in (None, _ASKED, _NOT_MADE) else done

    async def _decide(self, command: WriteIf, w: int, was_sent: bool) -> Outcome:
        write = command.write
        try:
            ruling = await self._conditional.rule(command, was_sent=was_sent)
        except (InvalidInput, Unavailable):
            self._note_not_made(command)
            raise
        if ruling.outcome:
            return ruling.outcome
        self._note_not_made(command)
        if ruling.verdict != "sharded":
            change = "exists already" if write.if_absent else "has changed since it was read"
            text = f"{write.key!r} {change}. Read it again, or use `update`."
            raise Conflict(text) if ruling.records is None else _Refused(text, ruling.preview)
        self.check_open()
        if not becomes_plain(self._store, write):
            raise Conflict(f"{write.key!r} is being sharded or unsharded. Read it again, or use `update`.")
        return await self._make(command.agent, command.name, command.sequence, write, w)

    def _lacks_what_it_saw(self, write: Write) -> bool:
        others = write.context and write.context.others
        return bool(others and not covers(self._store.progress, others.clock))

    async def _once_caught_up(self, agent: str, name: bytes, sequence: int, write: Write, w: int) -> Outcome:
        """For a context from another replica, which sums up writes that are probably on their way."""
        scheduler = self._env.scheduler
        deadline = scheduler.now + _CATCHING_UP
        while self._lacks_what_it_saw(write) and scheduler.now < deadline:
            await scheduler.sleep(0.02)
        self.check_open()
        return await self._make(agent, name, sequence, write, w)

    def _note_not_made(self, command: WriteIf) -> None:
        if command.write.op_id is not None and not self._store.error:
            self._store.remember(command.name, _NOT_MADE)

    async def _confirm(self, write: Write, done: DedupRecord, w: int) -> Outcome:
        if write.needs_deciders and self._store.progress.get(done.actor, 0) < done.counter:
            await self._conditional.catch_up()
        outcome = await self._quorum.confirm(done.actor, done.counter, w if done.counter else 1)
        return outcome._replace(repeated=write.op_id is not None)

    def _start(self, name: bytes, sequence: int, work: Coroutine[Promise[object], None, Outcome]) -> Promise[Outcome]:
        """Until it is done, a repeat gets the same answer."""
        which = (name, sequence)
        outcome = self._under_way[which] = self._env.scheduler.spawn(work)
        outcome.then(lambda _: self._under_way.pop(which) if self._under_way.get(which) is outcome else None)
        return outcome

    def _make(self, agent: str, name: bytes, sequence: int, write: Write, w: int) -> Promise[Outcome]:
        store, actor = self._store, self._author.actor()
        first = store.progress.get(actor, 0) + 1
        steps = self._edits.apply(write, agent)
        if steps is None or next(steps, "finished") == "finished":
            return self._finish(name, sequence, actor, first, w)
        if write.extent:
            store.state.long_deletes = {**store.state.long_deletes, name: LongDelete(agent, sequence, write)}
        return self._start(name, sequence, self._in_steps(steps, name, LongDelete(agent, sequence, write), first, w))

    def tick(self) -> None:
        """Finish the long deletes that a crash cut short."""
        for name, delete in list(self._store.state.long_deletes.items()):
            if (name, delete.sequence) not in self._under_way:
                with suppress(SwarmError):
                    self._resume(name)

    def _resume(self, name: bytes) -> Promise[Outcome]:
        self.check_open()
        agent, sequence, write = self._store.state.long_deletes[name]
        return self._make(agent, name, sequence, write, self._env.config.copies_possible(write.w))

    async def batch(self, agent: str, ticket: Ticket, writes: Sequence[Write]) -> BatchOutcome:
        """Makes them in order, up to the first that is refused, and returns its error too."""
        if len(writes) > limits.BATCH_WRITES:
            raise LimitExceeded(f"A batch holds at most {limits.BATCH_WRITES:,} writes. Send several.")
        outcomes, refusal = [], None
        for number, write in enumerate(writes):
            if number and not number % _WRITES_AT_ONCE:
                await self._env.scheduler.sleep()
            try:
                outcome = self.write(agent, self._ticket_in_batch(ticket, number, write), write)
                if write.needs_deciders or outcome in self._under_way.values():  # what follows must not overtake it
                    await outcome
            except SwarmError as error:
                refusal = Failure.of(error)
                break
            outcomes.append(outcome)
        return BatchOutcome([await outcome for outcome in outcomes], refusal)

    def _ticket_in_batch(self, batch: Ticket, number: int, write: Write) -> Ticket:
        """Plain writes are made in order, so they share a lane, and the record of the last vouches for the others.

        It does so only for writes by the same actor. Each actor therefore has a lane, and each decided write too.
        """
        if write.needs_deciders:
            return batch._replace(lane=b"%b.%d" % (batch.lane, number))
        first, lanes = batch.sequence * limits.BATCH_WRITES, 0
        if (sequence := first + number) >= 2**62:
            raise InvalidInput("The batch's ticket is past any that a client can reach.")
        while True:
            done = self._store.operation(lane := b"%b+%d" % (batch.lane, lanes))
            is_full = done is not None and first <= done.sequence < sequence and done.actor != self._author.actor()
            if not is_full or (lane, sequence) in self._under_way or lane in self._store.state.long_deletes:
                return Ticket(lane, sequence, batch.lineage)
            lanes += 1

    def check_open(self) -> None:
        name = self._env.name
        self._env.check_storage()
        if self._env.is_held:
            raise NotTakingWrites(f"{name} takes no writes until its upgrade is over. `swarmctl up` finishes that.")
        if self.is_draining:
            raise NotTakingWrites(f"{name} is being drained for removal, and takes no more writes.")
        if self._quorum.waiting >= limits.QUEUED_WRITES:
            raise Overloaded(f"{name} has {limits.QUEUED_WRITES:,} writes waiting for their quorum. Slow down.")

    async def _in_steps(self, steps: Iterator[None], name: bytes, delete: LongDelete, first: int, w: int) -> Outcome:
        actor = self._author.actor()
        await self._env.scheduler.sleep()
        for _ in steps:
            await self._env.scheduler.sleep()
        if self._author.actor() != actor:  # a quorum is counted for one actor, so the new one does it all again
            return await self._make(delete.agent, name, delete.sequence, delete.write, w)
        return await self._finish(name, delete.sequence, actor, first, w)

    def _finish(self, name: bytes, sequence: int, actor: str, first: int, w: int) -> Promise[Outcome]:
        last = self._store.progress.get(actor, 0)
        self._env.counters["writes"] += 1
        self._store.remember(name, DedupRecord(sequence, actor, last))
        if name in (unfinished := self._store.state.long_deletes):
            self._store.state.long_deletes = {other: each for other, each in unfinished.items() if other != name}
        if last < first:  # a sharded key was given back unchanged
            return self._quorum.confirm(actor, last, w if last else 1)
        return self._quorum.replicate(actor, first, last, w)
