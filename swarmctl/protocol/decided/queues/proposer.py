"""Queues at the proposer. A queue is a resource whose parts are its tasks, and each task's slot holds its lease.

The rules of that lease are in `leases/table.py`. Here is what they mean for the task:

    the lease   the task
    begins      is running, and has used an attempt
    done        leaves only its id, for `keep` seconds
    failed      waits out its backoff, or is dead if that was its last attempt
    expired     the same, with no backoff
    released    waits again, and has its attempt back

A task is running exactly while its lease has not ended, because one write to one slot changes both.
"""

from __future__ import annotations

from collections.abc import Iterator

from swarmctl.model import limits
from swarmctl.model.errors import NotTakingWrites, Unavailable
from swarmctl.model.keys import tasks
from swarmctl.model.keys.tasks import Counts, NewTask, StoredTask
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.leases import Ending, Grant, Resource
from swarmctl.model.slots.slot import Record
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.consensus.proposer import Proposer, Term
from swarmctl.protocol.decided.leases.proposer import LeaseProposer
from swarmctl.protocol.decided.leases.table import Leasable
from swarmctl.protocol.decided.queues.backlog import AT_ONCE, Backlog, Backlogs
from swarmctl.protocol.decided.queues.waiters import Waiters
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.lease_commands import AcquireLease
from swarmctl.protocol.wire.queue_commands import CallWhenReady, MendTasks, RankTasks, TallyQueues
from swarmctl.protocol.wire.queues import MENDED_AT_ONCE, Mended, RankedPage

_WAIT_FOR_LOADING = 0.05
"""Enough for a short queue."""


class QueueProposer(Leasable):
    is_urgent = False

    def __init__(
        self, env: Environment, backlogs: Backlogs, proposer: Proposer, deciders: ConsensusClient, leases: LeaseProposer
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._backlogs = backlogs
        self._proposer = proposer
        self._draft = proposer.draft
        self._deciders = deciders
        self._leases = leases
        self._waiters: dict[str, Waiters] = {}
        self._waiters_term: Term | None = None
        backlogs.listen(self._on_change)
        deciders.serve(CallWhenReady, self._on_call_when_ready)
        deciders.serve(TallyQueues, self._on_tally)
        deciders.serve(RankTasks, self._on_rank)
        deciders.serve(MendTasks, self._on_mend)

    # Tasks as things that are leased

    async def find_leases(self, term: Term) -> None:
        """Those that a backlog has yet to load are watched as it files them."""
        for name in await self._backlogs.unfinished():
            await self._scheduler.sleep()
            for number, task_id in enumerate(list(self._backlogs[name].leases), 1):
                if lease := self._backlogs[name].leases.get(task_id):
                    self._leases.watch(term, Resource("task", name, task_id), lease)
                if not number % AT_ONCE:
                    await self._scheduler.sleep()

    async def prepare(self, term: Term, name: str) -> None:
        await self._require_loaded(name)
        await self._backlogs.up_to_date(name)

    def candidates(self, asked: AcquireLease) -> Iterator[str]:
        backlog = self._backlogs[asked.resource.name]
        for *_, task_id in backlog.ranked("ready"):
            if not self._draft.written(backlog.key, tasks.slot_of(task_id)):  # the backlog knows nothing of this batch
                yield task_id

    def part_held_by(self, name: str, lease_id: bytes) -> str | None:
        return self._backlogs[name].by_lease_id.get(lease_id)

    def read(self, resource: Resource) -> Grant | None:
        # A stub that has expired still shows, until it is deleted, that a repeated `done` had counted.
        found = tasks.current(slot := self.record(resource).slot, self._draft.now) or tasks.furthest(slot)
        return found.task.lease if found else None

    def write(self, resource: Resource, grant: Grant) -> None:
        self._write(resource, self._task(resource)._replace(lease=grant), grant.holder)

    def record(self, resource: Resource) -> Record:
        key, slot_id = tasks.key_of(resource.name), tasks.slot_of(resource.part or "")
        return Record(key, slot_id, self._draft.get(key, slot_id))

    def begin(self, resource: Resource, grant: Grant) -> None:
        task = self._task(resource)
        task = task._replace(stage="running", lease=grant, attempts=task.attempts + 1, taken=self._draft.now)
        self._write(resource, task, grant.holder)
        if (waiters := self._waiters.get(resource.name)) is not None:
            waiters.note_take()

    def end(self, resource: Resource, grant: Grant, ending: Ending) -> None:
        task, now = self._task(resource)._replace(lease=grant), self._draft.now
        match ending.how:
            case "done":
                task = task._replace(stage="done")
            case "failed":
                task = task.failed(ending.error, now, ending.delay)
            case "expired":
                error = ending.error or f"{grant.holder} stopped renewing its lease: it died, hung or was cut off."
                task = task.failed(error, now, 0.0)
            case "released":
                task = task._replace(attempts=task.attempts - 1).waiting(now, ending.delay or 0.0)
        self._write(resource, task, self._env.name if ending.how == "expired" else grant.holder)

    def inputs(self, resource: Resource) -> Clock:
        """What the task refers to was written before it was put, by the same replica."""
        return self.record(resource).slot.clock

    def _task(self, resource: Resource) -> StoredTask:
        found = tasks.current(self.record(resource).slot, self._draft.now)
        assert found, "it is in the backlog, or has a lease that has not ended"
        return found.task

    def _write(self, resource: Resource, task: StoredTask, writer: str) -> None:
        expires, time = None, self._env.time
        if task.stage == "done":  # `latest`, so that no clock forgets a kept id early
            expires = time.latest + task.keep if task.keep else time.now
        self._proposer.author.write(*self.record(resource), task.packed, writer, expires=expires)

    def put(self, agent: str, queue: str, new: NewTask) -> None:
        """For a transaction's job. The proposer's view is never stale, so a known id is simply left as it is."""
        resource, draft = Resource("task", queue, new.id), self._draft
        if tasks.current(self.record(resource).slot, draft.now) is None:
            policy, number = (new.priority, new.max_attempts, new.backoff, new.keep), self._proposer.author.issued
            due = self._env.time.latest + new.delay if new.delay else 0.0
            self._write(
                resource, StoredTask("waiting", None, new.value, *policy, draft.now, number, due, new.delay), agent
            )

    # Workers who wait

    def _on_change(self, backlog: Backlog, task_id: str) -> None:
        if (waiters := self._waiters.get(backlog.name)) is not None:
            waiters.review()
        if (lease := backlog.leases.get(task_id)) and (term := self._proposer.term):
            self._leases.watch(term, Resource("task", backlog.name, task_id), lease)

    async def _on_call_when_ready(self, term: Term, _: str, command: CallWhenReady, __: dict[str, Clock]) -> None:
        if term is not self._waiters_term:
            self._waiters_term = term
            term.ended.then(lambda _: self._dismiss_waiters())
        await self._backlogs[name := command.queue].loaded
        if term.ended.done:
            return
        if (waiters := self._waiters.get(name)) is None:
            waiters = self._waiters[name] = Waiters(self._scheduler, self._backlogs, name)
        await waiters.wait(command.wait)
        if not waiters and self._waiters.get(name) is waiters:
            del self._waiters[name]

    def _dismiss_waiters(self) -> None:
        """They then ask the next proposer."""
        for waiters in self._waiters.values():
            waiters.call_all()

    # Whole queues

    async def _on_tally(self, _: Term, __: str, tally: TallyQueues, dots: dict[str, Clock]) -> list[Counts]:
        await self._catch_up(dots)
        await self._require_loaded(tally.queue)
        return await self._backlogs.counts(tally.queue)

    async def _on_rank(self, _: Term, __: str, rank: RankTasks, dots: dict[str, Clock]) -> RankedPage:
        await self._catch_up(dots)
        await self._require_loaded(rank.queue)
        return (await self._backlogs.up_to_date(rank.queue)).page(rank.state, rank.after, rank.limit)

    async def _require_loaded(self, name: str | None) -> None:
        """A client sends such a request again until its timeout. Left with no answer, it would blame its replica."""
        loading = self._scheduler.spawn(self._backlogs.loaded(name))
        if not await self._scheduler.until(lambda: loading.done, [loading], _WAIT_FOR_LOADING):
            raise NotTakingWrites(f"{self._env.name} has restarted, and is still reading a long queue. Try again soon.")

    async def _catch_up(self, dots: dict[str, Clock]) -> None:
        if not await self._deciders.get_first(dots):
            raise Unavailable(f"{self._env.name} could not get the latest tasks.")

    async def _on_mend(self, term: Term, _: str, mend: MendTasks, dots: dict[str, Clock]) -> Mended:
        def run() -> Mended:
            changed, ids = list[str](), mend.ids[:MENDED_AT_ONCE]
            for number, task_id in enumerate(ids):
                if number and self._draft.size > limits.MIB:
                    return Mended(changed, number)
                resource = Resource("task", mend.queue, task_id)
                if not (found := tasks.current(self.record(resource).slot, self._draft.now)):
                    continue
                if mend.action == "retry" and found.task.stage == "dead":
                    self._write(resource, found.task._replace(stage="waiting", attempts=0, due=0.0), self._env.name)
                elif mend.action == "drop" and found.task.stage in ("waiting", "dead"):
                    self._write(resource, found.task.dropped(), self._env.name)
                else:
                    continue
                changed.append(task_id)
            return Mended(changed, len(ids))

        await self._deciders.get_first(dots)
        return await self._proposer.submit(term, run)
