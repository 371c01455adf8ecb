"""A plain write, from its admission to its quorum. It needs no replica but this one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from swarmctl.model.errors import SwarmError
from swarmctl.model.keys.write import Outcome, Ticket, Write
from swarmctl.model.slots.clock import covers
from swarmctl.protocol.keyspace import op_ids
from swarmctl.protocol.keyspace.deletes import extent_of
from swarmctl.protocol.keyspace.dots import Author
from swarmctl.protocol.replication.quorum import WriteQuorum
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.state import LongDelete
from swarmctl.protocol.runtime.storage import DedupRecord
from swarmctl.protocol.writes import blind
from swarmctl.protocol.writes.admission import WriteAdmission
from swarmctl.protocol.writes.edit import Edit
from swarmctl.protocol.writes.edits import Edits
from swarmctl.protocol.writes.increments import Increments
from swarmctl.protocol.writes.once import Identity, OnceOnly

_CATCHING_UP = 3.0


class PlainWrites:
    def __init__(
        self,
        env: Environment,
        admission: WriteAdmission,
        once: OnceOnly,
        author: Author,
        edits: Edits,
        quorum: WriteQuorum,
    ) -> None:
        self._env = env
        self._store = env.store
        self._admission = admission
        self._once = once
        self._author = author
        self._edits = edits
        self._quorum = quorum
        self._increments = Increments(env, author, edits, quorum)
        self._blind = blind.BlindWrites(env, author, edits.observer)

    def single(self, agent: str, ticket: Ticket, write: Write) -> Promise[Outcome]:
        """As `write`, for one that no other must follow in order."""
        lane, sequence, lineage = ticket
        if lineage is None and self._increments.takes(ticket, write) and not self._once.has_begun(lane, sequence):
            self._admission.check_open()
            return self._increments.add(agent, ticket, write, self._env.config.copies_for(write.w))
        return self.short_run(agent, ticket, (write,))[1] or self.write(agent, ticket, write)

    def short_run(self, agent: str, ticket: Ticket, writes: Sequence[Write]) -> tuple[int, Promise[Outcome] | None]:
        """Make the first of these for as long as they are short, which most are. Returns how many, and their outcome.

        They have the sequences from the ticket's on, and share one admission, one record and one quorum. A resend, or a
        first write that is not short, is left to `write`.
        """
        store, (lane, sequence, lineage), w = self._store, ticket, writes[0].w
        self._increments.make()
        may_be_short = blind.is_blind(writes[0]) or self._edits.is_short(writes[0])
        if lineage is not None or not may_be_short or self._once.has_begun(lane, sequence):
            return 0, None
        copies = self._env.config.copies_for(w)
        self._admission.check_open()
        actor = self._author.actor()
        first = store.progress.get(actor, 0) + 1
        if not (count := self._make_short(agent, writes, 0)):
            return 0, None
        with suppress(SwarmError):  # it changed nothing, and is refused again as the first of the next run
            while count < len(writes) and writes[count].w == w and not store.is_step_full:
                if not (more := self._make_short(agent, writes, count)):
                    break
                count += more
        last = store.progress[actor]
        self._env.counters["writes"] += count
        store.remember(lane, DedupRecord(sequence + count - 1, actor, last))
        return count, self._quorum.replicate(actor, first, last, copies, count)

    def _make_short(self, agent: str, writes: Sequence[Write], start: int) -> int:
        """One or more from `start` on, unless that one is not short."""
        if blind.is_blind(write := writes[start]) and (count := self._blind.make(agent, writes[start:])):
            return count
        if not self._edits.is_short(write):
            return 0
        self._edits.apply(Edit(write, agent))
        return 1

    def make_gathered(self) -> None:
        """Before any other write, so that writes keep their order."""
        self._increments.make()

    def write(self, agent: str, ticket: Ticket, write: Write) -> Promise[Outcome]:
        """For one that `short_run` has left."""
        once = self._once
        identity = once.identify(agent, ticket, write.key, write.op_id)
        if made := once.made(identity):
            return self._env.scheduler.spawn(self._confirm(identity, made, self._env.config.copies_possible(write.w)))
        if under_way := once.under_way(identity):
            return under_way
        if identity.name in self._store.state.long_deletes:
            return self._resume(identity.name)
        self._env.config.copies_for(write.w)  # refuses one that is not possible
        once.check_memory(identity, ticket, write.key)
        self._admission.check_open()
        is_blind_delete = write.op == "delete" and write.context is None
        if is_blind_delete or write.extent:
            write = write._replace(extent=extent_of(self._store, write.key) if is_blind_delete else None)
        if self._lacks_what_it_saw(write):
            return once.start(identity, self._once_caught_up(agent, identity, write))
        return self.make(agent, identity, write)

    def make(self, agent: str, identity: Identity, write: Write) -> Promise[Outcome]:
        """For one that is admitted, and known to be new."""
        store, actor = self._store, self._author.actor()
        first = store.progress.get(actor, 0) + 1
        steps = self._edits.apply(Edit(write, agent, call=identity.call))
        if steps is None or next(steps, "finished") == "finished":
            return self._finish(identity, write, actor, first)
        if write.extent:
            delete = LongDelete(agent, identity.sequence, write)
            store.state.long_deletes = {**store.state.long_deletes, identity.name: delete}
        return self._once.start(identity, self._in_steps(steps, agent, identity, write, first))

    def tick(self) -> None:
        """Finish the long deletes that a crash cut short."""
        for name, delete in list(self._store.state.long_deletes.items()):
            if (name, delete.sequence) not in self._once.running:
                with suppress(SwarmError):
                    self._resume(name)

    def _resume(self, name: bytes) -> Promise[Outcome]:
        self._admission.check_open()
        agent, sequence, write = self._store.state.long_deletes[name]
        return self.make(agent, Identity(name, sequence, write.op_id is not None), write)

    def _lacks_what_it_saw(self, write: Write) -> bool:
        others = write.context and write.context.others
        return bool(others and not covers(self._store.progress, others.clock))

    async def _once_caught_up(self, agent: str, identity: Identity, write: Write) -> Outcome:
        """For a context from another replica, which sums up writes that are probably on their way."""
        scheduler = self._env.scheduler
        deadline = scheduler.now + _CATCHING_UP
        while self._lacks_what_it_saw(write) and scheduler.now < deadline:
            await scheduler.sleep(0.02)
        self._admission.check_open()
        return await self.make(agent, identity, write)

    async def _confirm(self, identity: Identity, made: DedupRecord, w: int) -> Outcome:
        self._env.counters["repeats"] += 1
        outcome = await self._quorum.confirm(made.actor, made.counter, w if made.counter else 1)
        return outcome._replace(repeated=identity.is_repeat_of(op_ids.first_call_in(made)))

    async def _in_steps(
        self, steps: Iterator[None], agent: str, identity: Identity, write: Write, first: int
    ) -> Outcome:
        actor = self._author.actor()
        await self._author.between_steps()
        for _ in steps:
            await self._author.between_steps()
        if self._author.actor() != actor:  # a quorum is counted for one actor, so the new one does it all again
            return await self.make(agent, identity, write)
        return await self._finish(identity, write, actor, first)

    def _finish(self, identity: Identity, write: Write, actor: str, first: int) -> Promise[Outcome]:
        name, last, w = identity.name, self._store.progress.get(actor, 0), self._env.config.copies_possible(write.w)
        self._env.counters["writes"] += 1
        first_call = op_ids.FirstCall(identity.call).packed() if identity.has_op_id else None
        self._store.remember(name, DedupRecord(identity.sequence, actor, last, first_call))
        if name in (unfinished := self._store.state.long_deletes):
            self._store.state.long_deletes = {other: each for other, each in unfinished.items() if other != name}
        if last < first:  # a sharded key was given back unchanged
            return self._quorum.confirm(actor, last, w if last else 1)
        return self._quorum.replicate(actor, first, last, w)
