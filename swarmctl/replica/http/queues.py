"""Queues for a caller that keeps no objects: a task that it has taken is named by a sealed lease."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from swarmctl.api.plan import Agent, Plan, Planning, ask
from swarmctl.api.queues import HeldTask, TaskQueue, failure, success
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

QUEUE_READS = ("queue_counts", "queue_tasks", "queue_get", "queue_wait")
_OF_HOLDERS = ("take", "renew", "done", "fail", "release")
_OF_ANYONE = ("put", "put_many", "cancel", "retry", "drop", "pause", "resume")
QUEUE_OPERATIONS = (*(f"queue_{name}" for name in (*_OF_ANYONE, *_OF_HOLDERS)), *QUEUE_READS)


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
        after: Any = (),
        timeout: float | None = None,
        w: QuorumSize | None = None,
    ) -> Plan[Response]:
        like = tasks.NewTask("", b"", priority, delay, max_attempts, backoff, keep, after, timeout)
        (receipt,) = yield from self._queue(queue)._put([(id, value)], like, w)
        return receipted({"id": receipt.key} | receipt_fields(receipt.key, w, receipt._outcome))

    def queue_put_many(
        self,
        queue: str,
        values: Any,
        priority: float = 0,
        delay: float = 0,
        max_attempts: int = 5,
        backoff: float = 1,
        keep: float = tasks.DAY,
        after: Any = (),
        timeout: float | None = None,
        w: QuorumSize | None = None,
    ) -> Plan[Response]:
        if type(values) not in (dict, list):
            raise InvalidInput("`values` is an object of values by id, or a list of values.")
        pairs = values.items() if type(values) is dict else ((None, value) for value in values)
        like = tasks.NewTask("", b"", priority, delay, max_attempts, backoff, keep, after, timeout)
        receipts = yield from self._queue(queue)._put(pairs, like, w)
        # A replica that holds the last of them holds those before it.
        last = receipt_fields(receipts[-1].key, w, receipts[-1]._outcome) if receipts else {"committed": True}
        return receipted(
            last | {"ids": [it.key for it in receipts], "repeated": [it.key for it in receipts if it.repeated]}
        )

    def queue_get(self, queue: str, id: str, fresh: bool = True) -> Plan[Fields]:
        task = yield from self._queue(queue).get(id, fresh=fresh)
        return {"task": task and task.fields()}

    def queue_wait(self, queue: str, id: str, timeout: float = 30) -> Plan[Fields]:
        task = yield from self._queue(queue).wait(id, timeout)
        return {"task": task and task.fields()}

    def queue_cancel(self, queue: str, id: str | None = None, prefix: str | None = None) -> Plan[Fields]:
        return {"changed": (yield from self._queue(queue).cancel(id, prefix=prefix))}

    def queue_retry(self, queue: str, id: str | None = None, prefix: str | None = None) -> Plan[Fields]:
        return {"changed": (yield from self._queue(queue).retry(id, prefix=prefix))}

    def queue_drop(self, queue: str, id: str | None = None, prefix: str | None = None) -> Plan[Fields]:
        return {"changed": (yield from self._queue(queue).drop(id, prefix=prefix))}

    def queue_pause(self, queue: str) -> Plan[Fields]:
        yield from self._queue(queue).pause()
        return {"paused": True}

    def queue_resume(self, queue: str) -> Plan[Fields]:
        yield from self._queue(queue).resume()
        return {"paused": False}

    def queue_take(self, queue: str, ttl: float = 30, wait: float = 0) -> Plan[Fields]:
        if not (task := (yield from self._queue(queue).take(ttl, wait=wait))):
            return {"task": None}
        about = {"value": task.value, "attempts": task.attempts, "max_attempts": task.max_attempts, "error": task.error}
        return {"task": self._held(task) | about | {"after": task.after}}

    def queue_renew(self, queue: str, lease: str) -> Plan[Fields]:
        yield from (task := self.opened(queue, lease))._renew_once()
        return self._held(task)

    def queue_done(self, queue: str, lease: str, result: Any = None) -> Plan[Fields]:
        return self._end(queue, lease, success(result))

    def queue_fail(
        self,
        queue: str,
        lease: str,
        error: str,
        retry: bool = True,
        delay: float | None = None,
        traceback: str | None = None,
    ) -> Plan[Fields]:
        trace = traceback if traceback is None else tasks.as_traceback(str(traceback))
        return self._end(queue, lease, failure(error, retry, delay)._replace(traceback=trace))

    def queue_release(
        self, queue: str, lease: str | None = None, id: str | None = None, prefix: str | None = None
    ) -> Plan[Fields]:
        """Its holder gives the lease. Anyone else names the task, and takes it from its holder."""
        if [lease, id, prefix].count(None) != 2:
            raise InvalidInput("`queue_release` needs one of the arguments `lease`, `id` and `prefix`.")
        if lease is not None:
            return (yield from self._end(queue, lease, Ending("released")))
        return {"changed": (yield from self._queue(queue).release(id, prefix=prefix))}

    def queue_counts(self, queue: str, fresh: bool = True) -> Plan[object]:
        return self._queue(queue).counts(fresh=fresh)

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
        yield from task._send_ending(FinishTask(queue, task.id, task._tenure.lease_id, ending))
        return {"id": task.id}

    def _queue(self, name: str) -> _Queue:
        return _Queue(self._client, name)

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
