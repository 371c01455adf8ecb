"""Queues at the agent's own replica. The proposer does the work. With no majority, reads show what this store has."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from typing import TypeVar, cast

from swarmctl.model import limits
from swarmctl.model.errors import LimitExceeded, NotTakingWrites, OutcomeUnknown, Unavailable
from swarmctl.model.keys import task_listing, tasks
from swarmctl.model.keys.task_listing import Counts, TaskInfo
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.leases import Resource
from swarmctl.model.slots.slot import Slot
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.decided.leases.replica import LeaseService
from swarmctl.protocol.decided.queues.backlog import Backlogs, look_up
from swarmctl.protocol.keyspace import key_view
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.requests import Requests
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire import queues as wire
from swarmctl.protocol.wire.consensus import Command
from swarmctl.protocol.wire.frames import checked
from swarmctl.protocol.wire.lease_commands import AcquireLease, EndLease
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
from swarmctl.protocol.wire.queues import Assigned, Mended, RankedPage, TaskPage

_LISTED_AT_ONCE = 1000
_ANSWER_WITHIN = 1.0
_EVERY_TASK = tasks.KEY_PREFIX
"""In place of a key, for a command that must see the tasks which a majority holds."""

R = TypeVar("R")


class QueueService:
    def __init__(
        self,
        env: Environment,
        membership: Membership,
        feed: ChangeFeed,
        backlogs: Backlogs,
        deciders: ConsensusClient,
        leases: LeaseService,
    ) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._store = env.store
        self._membership = membership
        self._backlogs = backlogs
        self._deciders = deciders
        self._leases = leases
        self._waiting: dict[Promise[None], str] = {}
        """With the proposer that is to call each."""
        self._task_dots = dict(env.store.progress)
        """Covers every task in the store. All of progress would have the proposer pull before each `take`."""
        feed.task_listeners.append(self._on_change)
        deciders.report_dots(_EVERY_TASK, self._uncollected_task_dots)

    def serve(self, requests: Requests) -> None:
        on, spawn = requests.on, self._scheduler.spawn
        on(wire.TakeTask, lambda agent, it: spawn(self._take(agent, it)))
        on(wire.AwaitTask, lambda agent, it: spawn(self._await_task(agent, it)))
        on(wire.AwaitEnd, lambda _, it: spawn(self._await_end(it)))
        on(wire.AwaitRevocation, lambda _, it: spawn(self._await_revocation(it)))
        on(wire.GetTask, lambda _, it: spawn(self._get(it)))
        on(wire.FinishTask, lambda agent, it: spawn(self._finish(agent, it)))
        on(wire.CountTasks, lambda _, it: spawn(self._count(it)))
        on(wire.ListTasks, lambda _, it: spawn(self._page(it)))
        on(wire.ListTasksInOrder, lambda _, it: spawn(self._page_in_order(it)))
        on(wire.ChangeTasks, lambda agent, it: spawn(self._change(agent or "the operator", it)))
        on(wire.PauseQueue, lambda agent, it: spawn(self._pause(agent or "the operator", it)))

    def tick(self) -> None:
        for waiter, proposer in self._waiting.items():
            if proposer != self._env.name and not self._membership.is_responsive(proposer):
                waiter.resolve(None)

    async def _take(self, agent: str, take: wire.TakeTask) -> Assigned | None:
        command = AcquireLease(agent, Resource("task", take.queue), take.lease_id, take.ttl, 0.0)
        lease = await self._leases.acquire(command, _EVERY_TASK)
        if not (lease and (found := tasks.furthest(lease.record.slot))):
            return None
        if found.task.after:  # for what the workers of those tasks committed. If this fails, its client gives it up
            await self._deciders.read()
        self._env.counters["tasks_taken"] += 1
        task_id, task = kinds.name_of(lease.record.slot_id), found.task
        about = (task.value, task.attempts, task.max_attempts, task.error, task.after)
        return Assigned(lease.token, lease.lasts - take.ttl, task_id, *about)

    async def _await_task(self, agent: str, request: wire.AwaitTask) -> bool:
        wait = min(request.wait, wire.LONGEST_HOLD)
        return (await self._hold(CallWhenReady(agent, request.queue, wait), wait))[0]

    async def _await_revocation(self, request: wire.AwaitRevocation) -> bool:
        wait = min(request.wait, wire.LONGEST_HOLD)
        return (await self._hold(CallWhenRevoked(request.queue, request.id, request.lease_id, wait), wait))[0]

    async def _await_end(self, request: wire.AwaitEnd) -> TaskInfo | None:
        wait = min(request.wait, wire.LONGEST_HOLD)
        if ended := (await self._hold(CallWhenEnded(request.queue, request.id, wait), wait + _ANSWER_WITHIN))[1]:
            with suppress(Unavailable):  # for what its worker committed
                await self._deciders.read()
        return ended

    async def _hold(self, command: Command[R], wait: float) -> tuple[bool, R | None]:
        """Sends it once. Gives whether it ended early, as it also does if the proposer is gone; and any answer."""
        route = await self._deciders.find(None)
        gone: Promise[None] = self._scheduler.promise()
        self._waiting[gone] = route.ballot.proposer
        deadline = self._scheduler.now + wait
        call = self._deciders.send_once(command, route, wait)
        await self._scheduler.first([gone, call], wait)
        del self._waiting[gone]
        result = call.value.result if call.succeeded else None
        if result is not None and route.ballot.proposer != self._env.name:
            result = checked(command.answer_decoder(), result, "result")
        return self._scheduler.now < deadline, cast("R | None", result)

    async def _get(self, request: wire.GetTask) -> TaskInfo | None:
        if request.fresh:
            return (await self._deciders.decide(LookUpTask(request.queue, request.id), _EVERY_TASK))[0]
        return look_up(self._store, request.queue, request.id)

    async def _finish(self, agent: str, finish: wire.FinishTask) -> None:
        resource = Resource("task", finish.queue, finish.id)
        await self._leases.end(EndLease(agent, resource, finish.lease_id, finish.ending), _EVERY_TASK)
        self._env.counters[f"tasks_{finish.ending.how}"] += 1

    async def _count(self, count: wire.CountTasks) -> list[Counts]:
        if count.fresh:
            try:
                return (await self._deciders.decide(TallyQueues(count.queue), _EVERY_TASK))[0]
            except NotTakingWrites:  # there is a majority, and the client will ask again
                raise
            except (Unavailable, OutcomeUnknown):
                pass
        return [replace(each, stale=True) for each in await self._backlogs.counts(count.queue)]

    async def _page_in_order(self, request: wire.ListTasksInOrder) -> RankedPage:
        which = (request.state, request.after, request.limit)
        if request.fresh:
            return (await self._deciders.decide(RankTasks(request.queue, *which), _EVERY_TASK))[0]
        return (await self._backlogs.up_to_date(request.queue)).page(*which)

    async def _page(self, request: wire.ListTasks) -> TaskPage:
        if request.fresh:
            with suppress(Unavailable):
                await self._deciders.read()
        store, key = self._store, tasks.key_of(request.queue)
        prefix = tasks.slot_of(request.prefix)
        low = max(prefix, key_view.just_after(tasks.slot_of(request.after or tasks.PAUSE_ID)))
        slots = (
            store.scan(key, low, kinds.after_tag(kinds.TASK)) if request.with_done else store.live(key, kinds.TASK, low)
        )
        page, more = key_view.page_of(islice(takewhile(lambda it: it[0].startswith(prefix), slots), _LISTED_AT_ONCE))
        left_out = ("dropped",) if request.with_done else ("dropped", "done")
        listed = [
            task_listing.describe(kinds.name_of(slot_id), found, store.now)
            for slot_id, slot in page
            if (found := tasks.current(slot, store.now)) and found.task.stage not in left_out
        ]
        return TaskPage(listed, kinds.name_of(page[-1][0]) if more or len(page) == _LISTED_AT_ONCE else None)

    async def _change(self, agent: str, change: wire.ChangeTasks) -> Mended:
        if len(change.ids) > limits.TASKS_AT_ONCE:
            raise LimitExceeded(f"One request changes at most {limits.TASKS_AT_ONCE:,} tasks. Send several.")
        return await self._decide(MendTasks(agent, change.queue, change.action, change.ids))

    async def _pause(self, agent: str, pause: wire.PauseQueue) -> bool:
        return await self._decide(SetPaused(agent, pause.queue, pause.is_paused))

    async def _decide(self, command: Command[R]) -> R:
        """And have this store show it."""
        result, sent = await self._deciders.decide(command, _EVERY_TASK)
        with suppress(Unavailable):
            await self._deciders.catch_up_with(sent.route)
        return result

    def _on_change(self, key: str, slot_id: bytes, slot: Slot) -> None:
        for actor, counter in slot.clock.items():
            if counter > self._task_dots.get(actor, 0):
                self._task_dots[actor] = counter

    def _uncollected_task_dots(self) -> Clock:
        """Every replica has the rest."""
        collected = self._store.state.collected
        return {actor: counter for actor, counter in self._task_dots.items() if counter > collected.get(actor, 0)}
