"""Puts a task for each time of the inventory's schedules.

One slot says up to when each schedule has been served. The proposer moves it on in the very batch that puts the tasks,
so each time gets one, whoever proposes and however long its id is kept. The smaller side of a partition puts none.

Every decider watches its own copy of the slot and asks when a time has come, since an idle swarm may have no proposer.
"""

from __future__ import annotations

import math
from functools import partial

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.json_values import from_json
from swarmctl.model.encoding.packing import pack, unpack
from swarmctl.model.encoding.values import encode
from swarmctl.model.keys.tasks import NewTask
from swarmctl.model.slots import kinds
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot
from swarmctl.model.swarm.schedules import Schedule
from swarmctl.protocol.consensus.client import ConsensusClient
from swarmctl.protocol.consensus.proposer import Proposer, Term
from swarmctl.protocol.decided.queues.proposer import QueueProposer
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.wire.consensus import Command

_ASK_EVERY = 0.5
_LOOK_EVERY = 60.0
"""In case the time leaps, or a restore brings another slot."""
_WRONG_IF_AHEAD = 3600.0
"""Then it was served under a wrong clock, which must not silence it until that time comes."""


@frozen
class ServeSchedules(Command[None]):
    pass


class Schedules:
    def __init__(self, env: Environment, proposer: Proposer, deciders: ConsensusClient, queues: QueueProposer) -> None:
        self._env = env
        self._proposer = proposer
        self._deciders = deciders
        self._queues = queues
        self._schedules = env.config.schedules
        self._look_at = 0.0
        self._asking: Promise[object] | None = None
        deciders.serve(ServeSchedules, self._on_serve)

    def tick(self) -> None:
        env, now = self._env, self._env.scheduler.now
        if now < self._look_at and env.config.schedules == self._schedules:
            return
        if env.name not in env.config.deciders or env.is_held or not env.time.is_sure:
            return
        self._schedules, served = env.config.schedules, _served(env.store.get(kinds.NO_KEY, kinds.SCHEDULES))
        wait = min((self._wait_for(each, served.get(each.id)) for each in self._schedules), default=math.inf)
        is_due = wait <= 0 or served.keys() != {each.id for each in self._schedules}
        self._look_at = now + (_ASK_EVERY if is_due else min(wait, _LOOK_EVERY))
        if is_due and (self._asking is None or self._asking.done):
            self._asking = env.scheduler.spawn(self._deciders.decide(ServeSchedules()))

    def _wait_for(self, schedule: Schedule, last: float | None) -> float:
        return 0.0 if last is None or self._is_wrong(last) else schedule.after(last) - self._env.time.now

    def _is_wrong(self, last: float) -> bool:
        return self._env.time.is_agreed and last > self._env.time.now + _WRONG_IF_AHEAD

    async def _on_serve(self, term: Term, _: str, __: ServeSchedules, ___: dict[str, Clock]) -> None:
        """A job for each, so that a hundred long values don't make one huge batch."""
        submit = self._proposer.submit
        for job in [submit(term, partial(self._serve, each)) for each in (*self._env.config.schedules, None)]:
            await job

    def _serve(self, schedule: Schedule | None) -> None:
        """With None, forget those that were removed: one that comes back has missed nothing."""
        env, now = self._env, self._env.time.now
        if not env.time.is_sure:
            return
        before = _served(slot := self._proposer.draft.get(kinds.NO_KEY, kinds.SCHEDULES))
        served = dict(before)
        if schedule is None:
            served = {each.id: before[each.id] for each in env.config.schedules if each.id in before}
        elif (last := before.get(schedule.id)) is None or self._is_wrong(last):
            served[schedule.id] = now
        else:
            for time in schedule.due(last, now):
                self._put(schedule, time)
                served[schedule.id] = time
        if served != before:
            self._proposer.author.write(kinds.NO_KEY, kinds.SCHEDULES, slot, pack(served), env.name)

    def _put(self, schedule: Schedule, time: int) -> None:
        value, priority = encode(from_json(schedule.value)), float(schedule.priority)
        new = NewTask(schedule.task_id(time), value, priority, max_attempts=schedule.max_attempts)
        self._queues.put(self._env.name, schedule.queue, new)


def _served(slot: Slot) -> dict[str, float]:
    """By schedule. It has siblings only after deciders were forced in."""
    served: dict[str, float] = {}
    for value in slot.values:
        served |= {name: max(time, served.get(name, time)) for name, time in unpack(value).items()}
    return served
