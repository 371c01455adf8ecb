"""Queues at the proposer: hand tasks out, take them back, and call the workers who wait."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TypeVar

from swarmctl.model import tasks
from swarmctl.model.clock import Clock
from swarmctl.model.errors import LeaseLost, Unavailable
from swarmctl.model.slot import Record, Slot
from swarmctl.model.tasks import Counts, StoredTask
from swarmctl.protocol.consensus.deciders import Deciders
from swarmctl.protocol.consensus.proposer import Deposed, Proposer, Term
from swarmctl.protocol.keyspace.changes import ChangeFeed
from swarmctl.protocol.queues.backlog import Backlog, queue_keys
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise, Timer
from swarmctl.protocol.runtime.timing import Recent
from swarmctl.protocol.wire.queue_commands import AssignTask, CallWhenReady, EndTask, ExtendTask, MendTasks, TallyQueues
from swarmctl.protocol.wire.queues import Assigned, Mended

_CALL_ALL_AFTER = 0.1
"""A worker that was called may be dead."""
_LOOK_FOR_QUEUES_EVERY = 60.0
_MENDED_AT_ONCE = 200
_MENDED_BYTES = 2**20

T = TypeVar("T")


@dataclass(eq=False)
class _Queue:
    """What lasts as long as a term. Its backlog follows the draft, so only jobs may refresh it."""

    term: Term
    backlog: Backlog
    waiting: dict[Promise[None], None] = field(default_factory=dict)
    called: int = 0
    """Workers who were told of a task, and have yet to come for it."""
    called_at: float = 0.0
    alarm: Timer | None = None
    alarm_at: float = math.inf
    first_runs_out_at: float = -math.inf
    """No lease ends before this."""
    is_review_due: bool = False


class Dispatcher:
    def __init__(self, env: Environment, feed: ChangeFeed, proposer: Proposer, deciders: Deciders) -> None:
        self._env = env
        self._scheduler = env.scheduler
        self._proposer = proposer
        self._deciders = deciders
        self._draft = proposer.drafting.store
        self._term: Term | None = None
        self._queues: dict[str, _Queue] = {}
        self._over: Recent[bytes, bool] = Recent()
        """Claims that were refused or ended. A late copy of one must not be given a task, for nobody."""
        self._look_at = 0.0
        feed.task_listeners.append(self._on_change)
        deciders.serve(AssignTask, self._on_assign)
        deciders.serve(CallWhenReady, self._on_call_when_ready)
        deciders.serve(ExtendTask, self._on_extend)
        deciders.serve(EndTask, self._on_end)
        deciders.serve(TallyQueues, self._on_tally)
        deciders.serve(MendTasks, self._on_mend)

    def tick(self) -> None:
        self._over.tick()
        if (term := self._proposer.term) and (term is not self._term or self._scheduler.now >= self._look_at):
            self._begin(term)
            self._look_at = self._scheduler.now + _LOOK_FOR_QUEUES_EVERY
            self._queues = {key: queue for key, queue in self._queues.items() if not self._is_unused(queue)}
            unfinished = takewhile(tasks.is_queue, self._env.store.live_keys(tasks.KEY_PREFIX))
            for key in list(unfinished):  # leases run out even where nobody takes
                self._queue(term, key)
        for queue in self._queues.values():
            if queue.backlog.changed or queue.first_runs_out_at <= queue.term.clock:
                self._review(queue)

    def _begin(self, term: Term) -> None:
        if term is not self._term:
            self._end(self._term)
            self._term = term
            term.ended.then(lambda _: self._end(term))

    def _end(self, term: Term | None) -> None:
        if term is self._term:
            for queue in self._queues.values():
                self._call(queue, math.inf)
            self._term, self._queues = None, {}

    def _is_unused(self, queue: _Queue) -> bool:
        counts = queue.backlog.counts()
        is_empty = not (counts.unfinished or counts.dead or queue.waiting or queue.backlog.changed)
        return is_empty and queue.backlog.loaded.done and not queue.term.is_busy

    def _queue(self, term: Term, key: str) -> _Queue:
        if term is not self._proposer.term:
            raise Deposed(f"{self._env.name} no longer proposes.")
        self._begin(term)
        if (queue := self._queues.get(key)) is None:
            queue = self._queues[key] = _Queue(term, Backlog(self._env, key))
        return queue

    def _on_change(self, key: str, slot_id: bytes, _: Slot) -> None:
        if queue := self._queues.get(key):
            queue.backlog.changed[slot_id] = None
            if queue.waiting:
                self._review(queue)

    def _review(self, queue: _Queue) -> None:
        if not queue.is_review_due and queue.backlog.loaded.done:
            queue.is_review_due = True
            self._submit(queue, lambda _: setattr(queue, "is_review_due", False))

    async def _run(self, term: Term, name: str, job: Callable[[_Queue], T], *, is_urgent: bool = False) -> T:
        queue = self._queue(term, tasks.key_of(name))
        await queue.backlog.loaded
        return await self._submit(queue, job, is_urgent=is_urgent)

    def _submit(self, queue: _Queue, job: Callable[[_Queue], T], *, is_urgent: bool = False) -> Promise[T]:
        def run() -> T:
            queue.backlog.refresh(self._draft)
            self._take_back_lapsed(queue)
            try:
                return job(queue)
            finally:
                self._call_workers(queue)

        return self._proposer.submit(queue.term, run, is_urgent=is_urgent)

    def _take_back_lapsed(self, queue: _Queue) -> None:
        term, running = queue.term, queue.backlog.running
        if queue.first_runs_out_at > term.clock:
            return
        for task_id in [task_id for task_id, task in running.items() if task.runs_out_at(term.era) <= term.clock]:
            if task := self._read(queue, task_id):
                self._over.put(task.claim, True)
                error = f"{task.holder} stopped renewing its lease: it died, hung or was cut off."
                self._write(queue, task_id, task.failed(error, self._draft.now, 0.0), self._env.name)
        queue.first_runs_out_at = min([task.runs_out_at(term.era) for task in running.values()], default=math.inf)

    def _call_workers(self, queue: _Queue) -> None:
        """One for each task that is ready, and the rest if those don't come."""
        now, ready = self._scheduler.now, queue.backlog.ready
        queue.called = min(queue.called, ready)
        if not queue.waiting:
            return
        is_unheeded = queue.called and now >= queue.called_at + _CALL_ALL_AFTER
        self._call(queue, math.inf if is_unheeded else ready - queue.called)
        pause = min(queue.backlog.next_due - now, queue.first_runs_out_at - queue.term.clock)
        wake_at = min(now + pause, queue.called_at + _CALL_ALL_AFTER if queue.called else math.inf)
        if queue.waiting and wake_at < queue.alarm_at:
            if queue.alarm:
                queue.alarm.cancel()
            queue.alarm, queue.alarm_at = (
                self._scheduler.later(wake_at - now + 1e-3, lambda: self._ring(queue)),
                wake_at,
            )

    def _ring(self, queue: _Queue) -> None:
        queue.alarm, queue.alarm_at = None, math.inf
        self._review(queue)

    def _call(self, queue: _Queue, most: float) -> None:
        for waiter in list(queue.waiting)[: int(min(most, len(queue.waiting)))]:
            del queue.waiting[waiter]
            waiter.resolve(None)
            queue.called_at = queue.called_at if queue.called else self._scheduler.now
            queue.called += 1

    async def _on_call_when_ready(self, term: Term, _: str, command: CallWhenReady, __: dict[str, Clock]) -> None:
        called: Promise[None] = self._scheduler.promise()
        queue = self._queue(term, tasks.key_of(command.queue))
        queue.waiting[called] = None
        try:
            await queue.backlog.loaded
            self._review(queue)
            await self._scheduler.first([called], command.wait)
        finally:
            queue.waiting.pop(called, None)

    async def _on_assign(self, term: Term, _: str, assign: AssignTask, dots: dict[str, Clock]) -> Assigned | None:
        is_caught_up = await self._deciders.get_first(dots)
        assigned = await self._run(term, assign.queue, lambda queue: self._assign(queue, assign))
        if assigned is None and not is_caught_up:
            raise Unavailable(f"{self._env.name} could not get the latest tasks of {assign.queue!r}. None was taken.")
        return assigned

    def _assign(self, queue: _Queue, assign: AssignTask) -> Assigned | None:
        term, backlog = queue.term, queue.backlog
        task_id = backlog.by_claim.get(assign.claim)
        if task_id is None and not self._over.get(assign.claim):
            task_id, queue.called, queue.called_at = backlog.next_ready, max(0, queue.called - 1), self._scheduler.now
        task = None if task_id is None else self._read(queue, task_id)
        if task_id is None or task is None or (task.stage == "running" and task.holder != assign.agent):
            self._over.put(assign.claim, True)
            return None
        if task.stage != "running":  # or else this is a resend, which renews its own lease
            term.token = max(term.token, task.token) + 1
            task = task._replace(stage="running", token=term.token, claim=assign.claim, attempts=task.attempts + 1)
            task = task._replace(holder=assign.agent, taken=self._draft.now, ttl=assign.ttl)
        clock = self._draft.get(backlog.key, tasks.slot_of(task_id)).clock
        self._write(queue, task_id, task._replace(era=term.era, renewed_at=term.clock), assign.agent)
        return Assigned(task_id, task.value, task.token, task.attempts, task.max_attempts, task.error, clock)

    async def _on_extend(self, term: Term, _: str, extend: ExtendTask, __: dict[str, Clock]) -> None:
        def run(queue: _Queue) -> None:
            task = self._read(queue, extend.id)
            if not task or (task.stage, task.claim, task.holder) != ("running", extend.claim, extend.agent):
                raise _lost(extend.queue, extend.id)
            self._write(queue, extend.id, task._replace(era=term.era, renewed_at=term.clock), extend.agent)

        await self._run(term, extend.queue, run, is_urgent=True)

    async def _on_end(self, term: Term, _: str, end: EndTask, dots: dict[str, Clock]) -> Record | None:
        await self._deciders.get_first(dots)  # the tasks that it put, or the queue could look empty in between
        task_id = await self._run(term, end.queue, lambda queue: self._finish(queue, end), is_urgent=True)
        if task_id is None or end.ending.how != "done":
            return None
        key, slot_id = tasks.key_of(end.queue), tasks.slot_of(task_id)
        return Record(key, slot_id, slot) if (slot := self._env.store.get(key, slot_id)).versions else None

    def _finish(self, queue: _Queue, end: EndTask) -> str | None:
        how, error, delay = end.ending
        self._over.put(end.claim, True)
        if (task_id := end.id or queue.backlog.by_claim.get(end.claim)) is None:
            return None
        task = self._read(queue, task_id, -math.inf)
        if not task or task.claim != end.claim or (task.stage != "done" and task.holder != end.agent):
            raise _lost(end.queue, task_id)
        if how == "done" and task.stage != "done":
            self._write(queue, task_id, task._replace(stage="done"), end.agent)
        elif how == "failed" and task.stage == "running":
            self._write(queue, task_id, task.failed(error, self._draft.now, delay), end.agent)
        elif how == "released" and task.stage == "running":
            self._write(
                queue, task_id, task._replace(stage="waiting", attempts=task.attempts - 1, delay=0.0), end.agent
            )
        return task_id

    async def _on_tally(self, term: Term, _: str, tally: TallyQueues, dots: dict[str, Clock]) -> list[Counts]:
        if not await self._deciders.get_first(dots):
            raise Unavailable(f"{self._env.name} could not get the latest tasks.")
        names = [tally.queue] if tally.queue else [tasks.queue_of(key) for key in queue_keys(self._env.store)]
        counts = [self._scheduler.spawn(self._run(term, name, lambda queue: queue.backlog.counts())) for name in names]
        return [await each for each in counts]

    async def _on_mend(self, term: Term, _: str, mend: MendTasks, dots: dict[str, Clock]) -> Mended:
        def run(queue: _Queue) -> Mended:
            changed, size = list[str](), 0
            for number, task_id in enumerate(mend.ids):
                if number == _MENDED_AT_ONCE or size > _MENDED_BYTES:
                    return Mended(changed, number)
                if not (task := self._read(queue, task_id)):
                    continue
                if mend.action == "retry" and task.stage == "dead":
                    task = task._replace(stage="waiting", attempts=0, claim=b"", due=0.0)
                elif mend.action == "drop" and task.stage in ("waiting", "dead"):
                    task = task._replace(stage="done", claim=b"", keep=0.0)
                else:
                    continue
                self._write(queue, task_id, task, self._env.name)
                changed.append(task_id)
                size += len(task.value)
            return Mended(changed, len(mend.ids))

        await self._deciders.get_first(dots)
        return await self._run(term, mend.queue, run)

    def _read(self, queue: _Queue, task_id: str, now: float | None = None) -> StoredTask | None:
        slot = self._draft.get(queue.backlog.key, tasks.slot_of(task_id))
        found = tasks.standing(slot, self._draft.now if now is None else now)
        return found.task if found else None

    def _write(self, queue: _Queue, task_id: str, task: StoredTask, writer: str) -> None:
        key, slot_id = queue.backlog.key, tasks.slot_of(task_id)
        expires = self._env.time.latest + task.keep if task.stage == "done" else None
        self._proposer.author.write(key, slot_id, self._draft.get(key, slot_id), task.packed, writer, expires=expires)
        queue.backlog.file(task_id, task)
        if task.stage == "running":
            queue.first_runs_out_at = min(queue.first_runs_out_at, task.runs_out_at(queue.term.era))


def _lost(queue: str, task_id: str) -> LeaseLost:
    return LeaseLost(f"The lease on the task {task_id!r} of {queue!r} is over, and another agent may hold it.")
