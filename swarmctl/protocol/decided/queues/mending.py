"""What a user can do to a task that it does not hold: cancel, retry, drop, or take it from its holder.

Each runs in a job. None ends a lease: it is only revoked, so the next holder starts once the last has heard.
"""

from __future__ import annotations

from swarmctl.model import limits
from swarmctl.model.keys import tasks
from swarmctl.model.keys.tasks import StoredTask, TaskRef
from swarmctl.protocol.consensus.proposer import Proposer
from swarmctl.protocol.decided.queues.slots import TaskSlots
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.wire.queue_commands import MendTasks, SetPaused
from swarmctl.protocol.wire.queues import MENDED_AT_ONCE, Mended


class TaskMender:
    def __init__(self, env: Environment, slots: TaskSlots, proposer: Proposer) -> None:
        self._env = env
        self._slots = slots
        self._proposer = proposer

    def mend(self, mend: MendTasks) -> Mended:
        rule = {"cancel": self._cancel, "retry": self._retry, "drop": self._drop, "release": self._release}[mend.action]
        changed, left = list[str](), dict[str, str]()
        for number, task_id in enumerate(ids := mend.ids[:MENDED_AT_ONCE]):
            if number and self._proposer.draft.size > limits.MIB:
                return Mended(changed, left, number)
            if not (found := self._slots.find(ref := (mend.queue, task_id))) or found.task.stage == "dropped":
                left[task_id] = "not in the queue"
            elif why_not := rule(ref, found.task, mend.agent):
                left[task_id] = why_not
            else:
                changed.append(task_id)
        return Mended(changed, left, len(ids))

    def set_paused(self, command: SetPaused) -> bool:
        """Returns whether that changed it."""
        record = self._slots.record((command.queue, tasks.PAUSE_ID))
        if bool(record.slot.live) == command.is_paused:
            return False
        self._proposer.author.write(*record, StoredTask("paused").packed if command.is_paused else None, command.agent)
        return True

    # Each returns why it left the task as it is, if it did.

    def _cancel(self, ref: TaskRef, task: StoredTask, agent: str) -> str | None:
        """One that was cancelled with another is now cancelled for its own sake, and is not retried with that one."""
        if task.stage == "done" or (task.stage == "cancelled" and not task.cause):
            return self._state(task)
        task = task.revoked()._replace(error=f"It was cancelled by {agent}.", traceback=None, cause=None)
        self._slots.finish(ref, task, "cancelled", agent)
        return None

    def _retry(self, ref: TaskRef, task: StoredTask, agent: str) -> str | None:
        if task.stage not in ("dead", "cancelled"):
            return self._state(task)
        cause = task.cause and self._slots.find(tasks.ref_of(ref[0], task.cause))
        if task.cause and cause and cause.task.stage in ("dead", "cancelled"):
            return f"{task.stage} with {tasks.task_name(task.cause)}, and retried with it"
        self._slots.write(ref, task.anew(self._env.store.now), agent)
        return None

    def _drop(self, ref: TaskRef, task: StoredTask, agent: str) -> str | None:
        if task.stage == "done":
            return "done"
        if task.is_held:
            return "running" if task.stage == "running" else "cancelled, and its worker has yet to let go"
        self._slots.finish(ref, task.dropped(), "dropped", agent)
        return None

    def _release(self, ref: TaskRef, task: StoredTask, agent: str) -> str | None:
        if task.stage != "running":
            return self._state(task)
        self._slots.write(ref, task.revoked(), agent)
        return None

    def _state(self, task: StoredTask) -> str:
        return task.state(self._env.store.now)
