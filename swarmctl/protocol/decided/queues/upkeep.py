"""What happens to tasks because of other tasks, or of time. It runs at the proposer, a few tasks in each job.

    a task that is    and                                   then
    blocked           all that it waits for are done        it is ready
    blocked           one of them is dead or cancelled      so is it, with that one as its `cause`
    blocked           it waits for itself, through others   it is dead
    blocked           one is unknown after its own `keep`   it is dead
    dead, cancelled   its cause was retried                 it is blocked again
    running           its `timeout` has passed              its lease is revoked
    finished          nothing needs it any longer           it may expire (see `slots.py`)

Invariants, and why they hold:

1. Nothing is missed. Each change is noticed as it is filed, and a new term first looks over all that is filed.
2. Each rule goes by what is decided. It reads the backlogs and the links, which say what the store says, and puts off a
   task that the batch under way has written.
3. A task is ready only after all that it waits for. One is struck off once it is done and pinned, which it then stays.
4. The work for one link does not grow with their number: a join's own slot is read only when it is to change.
5. Retries spread before deaths do. Otherwise the two could chase each other round a cycle for ever.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from swarmctl.model import limits
from swarmctl.model.keys import tasks
from swarmctl.model.keys.tasks import Named, TaskRef, ref_of
from swarmctl.protocol.consensus.proposer import Proposer, Term
from swarmctl.protocol.decided.ordering import Deadlines
from swarmctl.protocol.decided.queues.backlog import Backlogs
from swarmctl.protocol.decided.queues.cycles import cycles_from
from swarmctl.protocol.decided.queues.links import Dependent
from swarmctl.protocol.decided.queues.slots import TaskSlots
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise

_AT_ONCE = 250
_SEEK_CYCLES_AFTER = 0.5
"""So that one search serves all the tasks that are put meanwhile."""
_WAIT_TO_SETTLE = 1.0
_OVER = ("done", "dropped", "cancelled")

Work = Iterator[bool]
"""It runs inside jobs, and yields after each small step: True to go on only in the next batch."""


@dataclass
class _Blocked:
    dependent: Dependent
    awaited: dict[TaskRef, None]
    is_late: bool = False
    """Its `keep` has passed."""


class Upkeep:
    """It lasts as long as its term."""

    def __init__(self, env: Environment, term: Term, backlogs: Backlogs, slots: TaskSlots, proposer: Proposer) -> None:
        self.term = term
        self._env = env
        self._scheduler = env.scheduler
        self._backlogs = backlogs
        self._links = backlogs.links
        self._slots = slots
        self._proposer = proposer
        self._revivals: deque[Work] = deque()
        self._work: deque[Work] = deque()
        self._blocked: dict[TaskRef, _Blocked] = {}
        self._may_close_cycles: dict[TaskRef, None] = {}
        self._deadlines: Deadlines[TaskRef] = Deadlines(env.scheduler, self._on_deadline, term.ended)
        self._has_started = False
        self._running: Promise[None] = env.scheduler.spawn(self._start())

    async def settle(self) -> None:
        """So that whoever retries a task does not then find its followers dead. Other changes get only a moment."""
        while not self._running.done:
            await self._scheduler.first([self._running], _WAIT_TO_SETTLE)
            if self._has_started and not self._revivals:
                return

    # Noticing

    def note_task(self, ref: TaskRef) -> None:
        if (state := self._backlogs.state_of(ref)) != "blocked":
            self._deadlines.clear(ref)
        if followers := self._links.followed_by.get(ref):
            self._add(self._follow(list(followers)), self._revivals)
        if state in (*_OVER, "dead") and (dependents := self._links.needed_by.get(ref)):
            self._add(self._tell_dependents(ref, list(dependents)))
        elif state in _OVER:
            self._add(self._let_go([ref]))
        elif state == "running" and (left := self._time_left(ref)) is not None:
            self._deadlines.set(ref, left)

    def note_links(self, ref: TaskRef, before: Dependent | None) -> None:
        now = self._links.dependents.get(ref)
        self._blocked.pop(ref, None)
        if before and before.needs and before.needs != (now.needs if now else ()):
            self._add(self._let_go(ref_of(ref[0], named) for named in before.needs))
        if now is None:
            return
        if now.cause:
            self._add(self._follow([ref]), self._revivals)
        if now.phase == "blocked":
            self._blocked[ref] = _Blocked(now, dict.fromkeys(ref_of(ref[0], named) for named in now.after))
            self._deadlines.set(ref, min(now.gives_up_at - self._env.store.now, now.keep))
            if ref in self._links.needed_by:
                if not self._may_close_cycles:
                    self._scheduler.later(_SEEK_CYCLES_AFTER, lambda: self._add(self._break_cycles()))
                self._may_close_cycles[ref] = None
        if now.needs and not (now.phase == "cleared" and before and before.needs == now.needs):
            self._add(self._check_links(ref, now))

    def _on_deadline(self, ref: TaskRef) -> None:
        if blocked := self._blocked.get(ref):
            blocked.is_late = True
            self._add(self._check_links(ref, blocked.dependent))
        else:
            self._add(self._time_out(ref) if self._backlogs.state_of(ref) == "running" else self._let_go([ref]))

    def _time_left(self, ref: TaskRef) -> float | None:
        backlog = self._backlogs[ref[0]]
        if (timeout := backlog.timeouts.get(ref[1])) is None:
            return None
        return backlog.leases[ref[1]].on_clock(self.term.era).granted_at + timeout - self.term.clock

    # Running

    async def _start(self) -> None:
        await self._scheduler.sleep()
        await self._backlogs.loaded(None)
        effort = 0
        for ref in list(self._links.dependents):
            self.note_links(ref, None)
            if (effort := effort + (len(each.after) if (each := self._links.dependents.get(ref)) else 1)) >= _AT_ONCE:
                effort = 0
                await self._scheduler.sleep()
        for name in await self._backlogs.unfinished():
            for task_id in ["", *self._backlogs[name].needing_upkeep()]:
                if task_id:
                    self.note_task((name, task_id))
                if not (effort := effort + 1) % _AT_ONCE:
                    await self._scheduler.sleep()
        self._has_started = True
        await self._run()

    def _add(self, work: Work, line: deque[Work] | None = None) -> None:
        (self._work if line is None else line).append(work)
        if self._running.done and not self.term.ended.done:
            self._running = self._scheduler.spawn(self._run())

    async def _run(self) -> None:
        while self._revivals or self._work:
            await self._scheduler.sleep()
            await self._proposer.submit(self.term, self._do_some)

    def _do_some(self) -> None:
        line = self._revivals or self._work
        for _ in range(_AT_ONCE):
            if not line or self._proposer.draft.size >= limits.MIB:
                return
            if (must_wait := next(line[0], None)) is None:
                line.popleft()
            elif must_wait:
                return

    def _once_decided(self, *refs: TaskRef) -> Work:
        yield False
        while any(map(self._slots.is_drafted, refs)):
            yield True

    # The rules

    def _check_links(self, ref: TaskRef, dependent: Dependent) -> Work:
        for named in dependent.after:
            if (yield from self._check_link(ref, dependent, ref_of(ref[0], named))):
                return

    def _tell_dependents(self, other: TaskRef, refs: list[TaskRef]) -> Work:
        for ref in refs:
            if ref in self._links.needed_by.get(other, ()):
                yield from self._check_link(ref, self._links.dependents[ref], other)
            else:
                yield False

    def _check_link(self, ref: TaskRef, dependent: Dependent, other: TaskRef) -> Generator[bool, None, bool]:
        """Returns whether the dependent has changed. Its other links are then looked at anew, or no longer matter."""
        yield from self._once_decided(ref, other)
        if (now := self._links.dependents.get(ref)) is not dependent and not _is_just_cleared(dependent, now):
            return True
        slots, state, blocked = self._slots, self._backlogs.state_of(other), self._blocked.get(ref)
        named, name = tasks.named_from(ref[0], other), self._env.name
        if state is None and (stub := slots.find(other)):
            slots.rewrite(other, stub.task._replace(forgotten=stub.version.expires))
            return False
        if state in ("cancelled", "dropped") and now and now.phase != "cleared":
            error = f"It waits for {tasks.task_name(named)}, which was {state}."
            slots.finish(ref, slots[ref]._replace(error=error, cause=named), "cancelled", name)
        elif blocked is None:
            return False
        elif state == "dead":
            self._kill(ref, f"It waits for {tasks.task_name(named)}, which is dead.", named)
        elif state is None and blocked.is_late:
            self._kill(ref, f"It waits for {tasks.task_name(named)}, which nobody put, or which was forgotten.", None)
        elif state == "done":
            blocked.awaited.pop(other, None)
            if blocked.awaited:
                return False
            slots.write(ref, slots[ref]._replace(stage="waiting", is_cleared=True), name)
        else:
            return False
        return True

    def _kill(self, ref: TaskRef, error: str, cause: Named | None) -> None:
        self._slots.write(ref, self._slots[ref]._replace(stage="dead", error=error, cause=cause), self._env.name)

    def _follow(self, refs: list[TaskRef]) -> Work:
        """Those that died or were cancelled with another."""
        for ref in refs:
            if not ((dependent := self._links.dependents.get(ref)) and dependent.cause):
                yield False
                continue
            yield from self._once_decided(ref, cause := ref_of(ref[0], dependent.cause))
            if self._links.dependents.get(ref) is not dependent:
                continue
            state = self._backlogs.state_of(cause) or (self._slots.find(cause) and "done")
            if state in (None, "dropped") and dependent.phase == "cancelled":  # a new task of that id is another one
                self._slots.rewrite(ref, self._slots[ref]._replace(cause=None))
            elif state not in (dependent.phase, "cancelled", "dropped"):
                self._slots.write(ref, self._slots[ref].anew(self._env.store.now), self._env.name)

    def _let_go(self, refs: Iterable[TaskRef]) -> Work:
        for ref in refs:
            yield False
            if self._backlogs.state_of(ref) not in _OVER or ref in self._links.needed_by:
                continue
            while self._slots.is_drafted(ref) or self._slots.may_be_needed_by_draft(ref):
                yield True
            backlog = self._backlogs[ref[0]]
            if (
                (state := backlog.state_of(ref[1])) not in _OVER
                or self._slots.is_needed(ref)
                or ref[1] in backlog.leases
            ):
                continue
            if state != "cancelled":
                self._slots.rewrite(ref, self._slots[ref])
            elif left := backlog.kept_for(ref[1]):
                self._deadlines.set(ref, left)
            else:
                forgotten = min((task := self._slots[ref]).forgotten or 0.0, self._env.store.now)
                self._slots.rewrite(ref, task.dropped()._replace(forgotten=forgotten))

    def _time_out(self, ref: TaskRef) -> Work:
        """A task is renewed too often to wait for a batch without it, so this goes by the draft."""
        yield False
        if (found := self._slots.find(ref)) and (task := found.task).stage == "running" and task.lease and task.timeout:
            if (left := task.lease.on_clock(self.term.era).granted_at + task.timeout - self.term.clock) > 0:
                self._deadlines.set(ref, left)
            elif not task.lease.revoked:
                self._slots.write(ref, task.revoked()._replace(is_overdue=True), self._env.name)

    def _break_cycles(self) -> Work:
        roots, self._may_close_cycles = self._may_close_cycles, {}
        for cycle in cycles_from(roots, self._awaited_by):
            if not cycle:
                yield False
                continue
            yield from self._once_decided(first := cycle[0])
            if all(one in self._blocked and two in self._blocked[one].awaited for one, two in _pairs(cycle)):
                names = map(tasks.task_name, map(partial(tasks.named_from, first[0]), cycle[1:4]))
                through = f" through {', '.join(names)}{' and more' * (len(cycle) > 4)}" if cycle[1:] else ""
                self._kill(first, tasks.as_error(f"It waits for itself{through}: `after` makes a cycle."), None)

    def _awaited_by(self, ref: TaskRef) -> list[TaskRef]:
        return list(blocked.awaited) if (blocked := self._blocked.get(ref)) else []


def _is_just_cleared(before: Dependent, now: Dependent | None) -> bool:
    return now is not None and now.phase == "cleared" and now.after == before.after


def _pairs(cycle: list[TaskRef]) -> Iterator[tuple[TaskRef, TaskRef]]:
    return zip(cycle, [*cycle[1:], cycle[0]], strict=True)
