"""Reading and writing tasks in the proposer's draft, and the rule for when a finished one may expire.

Any replica deletes what has expired, and knows nothing of who needs it. So a task that is done or dropped is written
with an expiry only if no unfinished task names it. Otherwise it is *pinned*: written with none, until `upkeep.py` finds
that it is needed no longer. In doubt it is pinned, which only delays its end.
"""

from __future__ import annotations

from collections.abc import Sequence

from swarmctl.model.keys import tasks
from swarmctl.model.keys.tasks import Stage, StoredTask, TaskRef, TaskVersion
from swarmctl.model.slots.slot import EMPTY, Record, Slot, Version
from swarmctl.protocol.consensus.proposer import Proposer
from swarmctl.protocol.decided.queues.backlog import Backlogs
from swarmctl.protocol.runtime.environment import Environment


class TaskSlots:
    def __init__(self, env: Environment, backlogs: Backlogs, proposer: Proposer) -> None:
        self._env = env
        self._backlogs = backlogs
        self._proposer = proposer
        self._draft = proposer.draft
        self._needed_by_draft: dict[TaskRef, TaskRef] = {}
        """The links know nothing of this batch. What a task in it names, each with that task."""
        self._last_needing: TaskRef | None = None
        self._found: tuple[Slot, float, TaskVersion | None] = (EMPTY, 0.0, None)

    def record(self, ref: TaskRef) -> Record:
        key, slot_id = tasks.key_of(ref[0]), tasks.slot_of(ref[1])
        return Record(key, slot_id, self._draft.get(key, slot_id))

    def slot(self, ref: TaskRef) -> Slot:
        return self._draft.get(tasks.key_of(ref[0]), tasks.slot_of(ref[1]))

    def find(self, ref: TaskRef) -> TaskVersion | None:
        """One job asks several times, so the last answer is kept."""
        if (slot := self.slot(ref)) is not self._found[0] or self._draft.now != self._found[1]:
            self._found = slot, self._draft.now, tasks.current(slot, self._draft.now)
        return self._found[2]

    def __getitem__(self, ref: TaskRef) -> StoredTask:
        found = self.find(ref)
        assert found, "it is in the backlog, or has a lease that has not ended"
        return found.task

    def is_drafted(self, ref: TaskRef) -> bool:
        return self._draft.written(tasks.key_of(ref[0]), tasks.slot_of(ref[1])) is not None

    def is_needed(self, ref: TaskRef) -> bool:
        if ref in self._backlogs.links.needed_by or not self._backlogs.are_loaded:
            return True
        return self.may_be_needed_by_draft(ref)

    def may_be_needed_by_draft(self, ref: TaskRef) -> bool:
        """It errs if the task that named it in an earlier batch is written again in this one."""
        return ref in self._needed_by_draft and self.is_drafted(self._needed_by_draft[ref])

    def write(self, ref: TaskRef, task: StoredTask, writer: str, siblings: Sequence[Version] = ()) -> None:
        expires = None
        if task.stage in ("done", "dropped") and not self.is_needed(ref):
            expires, task = max(task.forgotten or 0.0, self._env.time.now), task._replace(forgotten=None)
        elif task.stage == "blocked":
            if self._last_needing and not self.is_drafted(self._last_needing):
                self._needed_by_draft = {}
            self._last_needing = ref
            self._needed_by_draft |= {tasks.ref_of(ref[0], named): ref for named in task.after}
        packed = (task if task.is_decided else task._replace(is_decided=True)).packed
        self._proposer.author.write(*self.record(ref), packed, writer, siblings=siblings, expires=expires)

    def finish(self, ref: TaskRef, task: StoredTask, stage: Stage, writer: str) -> None:
        """Its `keep` starts now."""
        forgotten = self._env.time.latest + task.keep if task.keep else 0.0  # so that no clock forgets it early
        self.write(ref, task._replace(stage=stage, forgotten=forgotten), writer)

    def rewrite(self, ref: TaskRef, task: StoredTask) -> None:
        """One that had finished. A put from after its `keep` is a new task, which stays, to run once this goes."""
        found, forgotten = self.find(ref), task.forgotten or 0.0
        others = [each for each in self.slot(ref).live if not found or each != found.version]
        self.write(ref, task, self._env.name, [it for it in others if it.expires is None and it.time >= forgotten])
