"""Queues at the proposer. A queue is a resource whose parts are its tasks, and each task's slot holds its lease.

The rules of that lease are in `leases/table.py`. Here is what they mean for the task:

    the lease   the task
    begins      is running, and has used an attempt
    done        leaves only its id and its result, for `keep` seconds
    failed      waits out its backoff, or is dead if that was its last attempt
    expired     the same, with no backoff
    released    waits again, and has its attempt back

A revoked lease counts as released however it ends, or as failed if that was for the task's `timeout`. A task that was
cancelled meanwhile stays so. One write to one slot changes both the task and its lease, so the two always agree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from swarmctl.model.errors import NotTakingWrites, Unavailable
from swarmctl.model.keys import task_listing, tasks
from swarmctl.model.keys.task_listing import Counts, TaskInfo
from swarmctl.model.keys.tasks import NewTask, StoredTask, TaskRef, TaskVersion
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.leases import Ending, Grant, Resource
from swarmctl.model.slots.slot import Record
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.consensus.proposer import Deposed, Proposer, Term
from swarmctl.protocol.decided.leases.proposer import LeaseProposer
from swarmctl.protocol.decided.leases.table import Leasable
from swarmctl.protocol.decided.queues.backlog import AT_ONCE, Backlog, Backlogs, look_up
from swarmctl.protocol.decided.queues.links import Dependent
from swarmctl.protocol.decided.queues.mending import TaskMender
from swarmctl.protocol.decided.queues.slots import TaskSlots
from swarmctl.protocol.decided.queues.upkeep import Upkeep
from swarmctl.protocol.decided.queues.waiters import TaskWatchers, Waiters
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.lease_commands import AcquireLease
from swarmctl.protocol.wire.queue_commands import (
    CallWhenEnded,
    CallWhenReady,
    CallWhenRevoked,
    LookUpTask,
    MendTasks,
    RankTasks,
    SetPaused,
    TallyQueues,
)
from swarmctl.protocol.wire.queues import Mended, RankedPage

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
        self._slots = TaskSlots(env, backlogs, proposer)
        self._mender = TaskMender(env, self._slots, proposer)
        self._waiters: dict[str, Waiters] = {}
        self._watchers = TaskWatchers(env)
        self._upkeep: Upkeep | None = None
        backlogs.listen(self._on_change)
        backlogs.links.on_change = self._on_links_change
        deciders.serve(CallWhenReady, self._on_call_when_ready)
        deciders.serve(CallWhenEnded, self._on_call_when_ended)
        deciders.serve(CallWhenRevoked, self._on_call_when_revoked)
        deciders.serve(LookUpTask, self._on_look_up)
        deciders.serve(SetPaused, self._on_set_paused)
        deciders.serve(TallyQueues, self._on_tally)
        deciders.serve(RankTasks, self._on_rank)
        deciders.serve(MendTasks, self._on_mend)

    # Tasks as things that are leased

    async def find_leases(self, term: Term) -> None:
        """Those that a backlog has yet to load are watched as it files them."""
        self._enter(term)
        for name in await self._backlogs.unfinished():
            await self._scheduler.sleep()
            for number, task_id in enumerate(list(self._backlogs[name].leases), 1):
                if lease := self._backlogs[name].leases.get(task_id):
                    self._leases.watch(term, Resource("task", name, task_id), lease)
                if not number % AT_ONCE:
                    await self._scheduler.sleep()

    async def prepare(self, term: Term, name: str) -> None:
        if not self._backlogs[name].loaded.done:
            await self._require_loaded(name)
        await self._backlogs.up_to_date(name)

    def candidates(self, asked: AcquireLease) -> Iterator[str]:
        """The backlog knows nothing of this batch, so what that has written is passed over."""
        backlog = self._backlogs[name := asked.resource.name]
        if backlog.is_paused or self._slots.is_drafted((name, tasks.PAUSE_ID)):
            return
        may_take_suspect, drafted = backlog.has_suspect_for(asked.agent), self._draft.written_in(backlog.key)
        for rank in backlog.ranked("ready", with_suspects=may_take_suspect):
            if tasks.slot_of(task_id := rank[-1]) not in drafted:
                if may_take_suspect or backlog.state_of(task_id) != "suspect":
                    yield task_id
            elif (
                may_take_suspect
                and backlog.state_of(task_id) == "suspect"
                and (lease := self.read(asked.resource._replace(part=task_id)))
                and lease.holder == asked.agent
            ):
                may_take_suspect = False

    def part_held_by(self, name: str, lease_id: bytes) -> str | None:
        return self._backlogs[name].by_lease_id.get(lease_id)

    def read(self, resource: Resource) -> Grant | None:
        # A stub that has expired still shows, until it is deleted, that a repeated `done` had counted.
        found = self._slots.find(ref := _ref(resource)) or tasks.furthest(self._slots.slot(ref))
        return found.task.lease if found else None

    def write(self, resource: Resource, grant: Grant) -> None:
        self._slots.write(ref := _ref(resource), self._slots[ref]._replace(lease=grant), grant.holder)

    def record(self, resource: Resource) -> Record:
        return self._slots.record(_ref(resource))

    def begin(self, resource: Resource, grant: Grant) -> None:
        task = self._slots[ref := _ref(resource)]
        self._slots.write(ref, task.running(grant, self._draft.now), grant.holder)
        if (waiters := self._waiters.get(resource.name)) is not None:
            waiters.note_take()

    def end(self, resource: Resource, grant: Grant, ending: Ending) -> None:
        task, now = self._slots[ref := _ref(resource)]._replace(lease=grant), self._draft.now
        if task.stage == "cancelled":
            return self._slots.rewrite(ref, task)
        if ending.how == "done":
            return self._slots.finish(ref, task._replace(result=ending.result), "done", grant.holder)
        if task.is_overdue:
            task = task.failed(f"{grant.holder} was still at it after its `timeout` of {task.timeout:g} s.", now, None)
        elif grant.revoked or ending.how == "released":
            task = task._replace(attempts=task.attempts - 1).waiting(now, ending.delay or 0.0)
        elif ending.how == "failed":
            task = task.failed(ending.error, now, ending.delay, ending.traceback)
        else:
            task = task.lapsed(ending.error or _silence_of(grant), now)
        return self._slots.write(ref, task, self._env.name if ending.how == "expired" else grant.holder)

    def inputs(self, resource: Resource) -> Clock:
        """What the task refers to was written before it was put, by the same replica."""
        return self._slots.slot(_ref(resource)).clock

    def put(self, agent: str, queue: str, new: NewTask) -> None:
        """For a transaction's job. The proposer's view is never stale, so a known id is simply left as it is."""
        known, now = self._slots.find(ref := (queue, new.id)), self._draft.now
        if known is None or known.task.has_outlived_keep(now):
            task = new.stored(now, self._proposer.author.issued, self._env.time.latest)
            self._slots.write(ref, task, agent, [known.version] if known else [])

    # What lasts as long as a term

    def _enter(self, term: Term) -> Upkeep:
        if term is not self._proposer.term:
            raise Deposed(f"{self._env.name} no longer proposes.")
        if self._upkeep is None or self._upkeep.term is not term:
            self._upkeep = Upkeep(self._env, term, self._backlogs, self._slots, self._proposer)
            term.ended.then(lambda _: self._leave(term))
        return self._upkeep

    def _leave(self, term: Term) -> None:
        """Those who wait then ask the next proposer."""
        if self._upkeep and self._upkeep.term is term:
            self._upkeep = None
        self._watchers.dismiss()
        for waiters in self._waiters.values():
            waiters.call_all()

    def _on_change(self, backlog: Backlog, task_id: str) -> None:
        if backlog.name in self._waiters:
            self._waiters[backlog.name].review()
        if self._upkeep:
            self._upkeep.note_task(ref := (backlog.name, task_id))
            self._watchers.note(ref)
        if task_id in backlog.leases and (term := self._proposer.term):
            self._leases.watch(term, Resource("task", backlog.name, task_id), backlog.leases[task_id])

    def _on_links_change(self, ref: TaskRef, before: Dependent | None) -> None:
        if self._upkeep:
            self._upkeep.note_links(ref, before)

    # Those who wait

    async def _on_call_when_ready(self, term: Term, _: str, command: CallWhenReady, __: dict[str, Clock]) -> None:
        self._enter(term)
        await self._backlogs[name := command.queue].loaded
        if term.ended.done:
            return
        if (waiters := self._waiters.get(name)) is None:
            waiters = self._waiters[name] = Waiters(self._scheduler, self._backlogs, name)
        await waiters.wait(command.agent, command.wait)
        if not waiters and self._waiters.get(name) is waiters:
            del self._waiters[name]

    async def _on_call_when_ended(
        self, term: Term, _: str, command: CallWhenEnded, __: dict[str, Clock]
    ) -> TaskInfo | None:
        found = await self._watch(term, command, lambda task: task.is_finished or task.stage == "dead")
        return found and task_listing.describe(command.id, found, self._env.store.now)

    async def _on_call_when_revoked(self, term: Term, _: str, command: CallWhenRevoked, __: dict[str, Clock]) -> None:
        def is_over(task: StoredTask) -> bool:
            return not (task.lease and task.is_held and task.lease.id == command.lease_id) or task.lease.revoked

        await self._watch(term, command, is_over)

    async def _watch(
        self, term: Term, command: CallWhenEnded | CallWhenRevoked, is_wanted: Callable[[StoredTask], bool]
    ) -> TaskVersion | None:
        self._enter(term)
        self._backlogs[command.queue]  # so that its changes are filed, also just after a restart
        return await self._watchers.wait((command.queue, command.id), is_wanted, command.wait)

    async def _on_look_up(self, term: Term, _: str, command: LookUpTask, dots: dict[str, Clock]) -> TaskInfo | None:
        await self._catch_up(term, dots)
        return look_up(self._env.store, command.queue, command.id)

    # Whole queues

    async def _on_tally(self, term: Term, _: str, tally: TallyQueues, dots: dict[str, Clock]) -> list[Counts]:
        await self._catch_up(term, dots)
        await self._require_loaded(tally.queue)
        return await self._backlogs.counts(tally.queue)

    async def _on_rank(self, term: Term, _: str, rank: RankTasks, dots: dict[str, Clock]) -> RankedPage:
        await self._catch_up(term, dots)
        await self._require_loaded(rank.queue)
        return (await self._backlogs.up_to_date(rank.queue)).page(rank.state, rank.after, rank.limit)

    async def _require_loaded(self, name: str | None) -> None:
        """A client sends such a request again until its timeout. Left with no answer, it would blame its replica."""
        loading = self._scheduler.spawn(self._backlogs.loaded(name))
        if not await self._scheduler.until(lambda: loading.done, [loading], _WAIT_FOR_LOADING):
            raise NotTakingWrites(f"{self._env.name} has restarted, and is still reading a long queue. Try again soon.")

    async def _catch_up(self, term: Term, dots: dict[str, Clock]) -> None:
        if not await self._deciders.get_before_reading(term, dots):
            raise Unavailable(f"{self._env.name} could not get the latest tasks.")

    async def _on_mend(self, term: Term, _: str, mend: MendTasks, dots: dict[str, Clock]) -> Mended:
        await self._catch_up(term, dots)
        mended = await self._proposer.submit(term, partial(self._mender.mend, mend))
        if mended.changed and term is self._proposer.term:
            await self._enter(term).settle()
        return mended

    async def _on_set_paused(self, term: Term, _: str, command: SetPaused, __: dict[str, Clock]) -> bool:
        return await self._proposer.submit(term, partial(self._mender.set_paused, command))


def _ref(resource: Resource) -> TaskRef:
    return resource.name, resource.part or ""


def _silence_of(grant: Grant) -> str:
    return (
        f"{grant.holder} stopped renewing its lease: it died, was cut off, or could not run for {grant.ttl:g} s. "
        "One native call that keeps Python's GIL does that, as does a blocking call in async code. "
        "If so, give `take` a longer `ttl`, or make the call in another process."
    )
