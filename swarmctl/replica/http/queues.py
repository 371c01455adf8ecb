"""Queues for a caller that keeps no objects: a task that it has taken is named by a sealed lease."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from swarmctl.api.plan import Agent, Plan, Planning, ask
from swarmctl.api.queues import HeldTask, TaskQueue, failure
from swarmctl.api.receipts import Written
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys import tasks
from swarmctl.model.keys.context import unseal
from swarmctl.model.slots.leases import Ending
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.protocol.wire.queues import Assigned, FinishTask, ListTasks
from swarmctl.replica.http.leases import lease_fields, tenure_in
from swarmctl.replica.http.operations import receipt_fields, receipted
from swarmctl.replica.http.responses import Fields, Response

QUEUE_READS = ("queue_counts", "queue_tasks")
QUEUE_OPERATIONS = ("queue_put", "queue_take", "queue_renew", "queue_done", "queue_fail", "queue_release", *QUEUE_READS)


class _Task(HeldTask, Planning):
    pass


class _Queue(TaskQueue[Written, _Task], Planning):
    _receipt, _task = Written, _Task


class HttpQueues:
    def __init__(self, agent: str, lineage: Callable[[], bytes]) -> None:
        self._client = Agent(agent, timeout=30.0)
        self._lineage = lineage

    def queue_put(
        self,
        queue: str,
        value: Any,
        id: str | None = None,
        priority: float = 0,
        delay: float = 0,
        max_attempts: int = 5,
        backoff: float = 1,
        keep: float = tasks.DAY,
        w: QuorumSize | None = None,
    ) -> Plan[Response]:
        receipt = yield from _Queue(self._client, queue).put(
            value, id=id, priority=priority, delay=delay, max_attempts=max_attempts, backoff=backoff, keep=keep, w=w
        )
        return receipted({"id": receipt.key} | receipt_fields(receipt.key, w, receipt._outcome))

    def queue_take(self, queue: str, ttl: float = 30, wait: float = 0) -> Plan[Fields]:
        if not (task := (yield from _Queue(self._client, queue).take(ttl, wait=wait))):
            return {"task": None}
        about = {"value": task.value, "attempts": task.attempts, "max_attempts": task.max_attempts, "error": task.error}
        return {"task": self._held(task) | about}

    def queue_renew(self, queue: str, lease: str) -> Plan[Fields]:
        yield from (task := self.opened(queue, lease))._renew_once()
        return self._held(task)

    def queue_done(self, queue: str, lease: str) -> Plan[Fields]:
        return self._end(queue, lease, Ending("done"))

    def queue_fail(
        self, queue: str, lease: str, error: str, retry: bool = True, delay: float | None = None
    ) -> Plan[Fields]:
        return self._end(queue, lease, failure(error, retry, delay))

    def queue_release(self, queue: str, lease: str) -> Plan[Fields]:
        return self._end(queue, lease, Ending("released"))

    def queue_counts(self, queue: str, fresh: bool = True) -> Plan[object]:
        return _Queue(self._client, queue).counts(fresh=fresh)

    def queue_tasks(self, queue: str, after: str | None = None) -> Plan[Fields]:
        page = yield from ask(
            ListTasks(
                tasks.check_name(queue), after if after is None else tasks.check_task_id(after), fresh=after is None
            )
        )
        return {"tasks": [each.fields() for each in page.tasks], "next": page.rest}

    def _end(self, queue: str, lease: str, ending: Ending) -> Plan[Fields]:
        """The deciders judge it, and not our clock: the caller may be repeating one whose answer it lost."""
        task = self.opened(queue, lease)
        yield from ask(FinishTask(queue, task.id, task._tenure.lease_id, ending))
        return {"id": task.id}

    def _held(self, task: _Task) -> Fields:
        return {"id": task.id} | lease_fields(task, self._lineage())

    def opened(self, queue: str, sealed: str) -> _Task:
        match unseal(tasks.check_name(queue), sealed, "lease"):
            case (str(task_id), *rest) if tenure := tenure_in(rest, self._lineage(), self._client._now()):
                assigned = Assigned(tenure.token, 0.0, tasks.check_task_id(task_id), encode(None), 0, 0, None)
                return _Task(self._client, queue, assigned, tenure)
        raise InvalidInput(
            "That is not a task's lease. Pass the `lease` from `queue_take` or `queue_renew`, unchanged."
        )
