"""A transaction for a caller that keeps no objects: it does its own reads, and sends their contexts as checks."""

from __future__ import annotations

from collections.abc import Callable

from swarmctl.api.plan import Agent, Plan, Planning, T
from swarmctl.api.receipts import Written
from swarmctl.api.transactions import OpenTransaction, TasksToPut
from swarmctl.model.encoding.values import check_text
from swarmctl.model.errors import InvalidInput, SwarmError
from swarmctl.model.keys.context import from_token
from swarmctl.model.swarm.config import QuorumSize
from swarmctl.replica.http.arguments import checked
from swarmctl.replica.http.leases import opened_lease
from swarmctl.replica.http.operations import receipt_fields, receipted, write_in
from swarmctl.replica.http.queues import HttpQueues
from swarmctl.replica.http.responses import Response


class _PlannedTransaction(OpenTransaction[Written], Planning):
    pass


class _Parts:
    """Each method adds one item of one of the request's lists, and takes that item's fields."""

    def __init__(self, opened: _PlannedTransaction, lineage: Callable[[], bytes]) -> None:
        self._opened = opened
        self._lineage = lineage

    def checks(self, key: str, context: str, field: str | None = None) -> None:
        name = field if field is None else check_text(field, "field", may_be_empty=True)
        self._opened._check(key, from_token(check_text(key), context)[0], name)

    def require(self, key: str, lease: str) -> None:
        self._opened.require(opened_lease(self._opened._client, key, lease, self._lineage()))

    def done(self, queue: str, lease: str, result: object = None) -> None:
        self._opened.done(HttpQueues(self._opened._client.agent, self._lineage).opened(queue, lease), result)

    def queue(self, queue: str) -> TasksToPut:
        return self._opened.queue(queue)


class HttpTransactions:
    def __init__(self, agent: str, lineage: Callable[[], bytes]) -> None:
        self._client = Agent(agent, timeout=30.0)
        self._lineage = lineage

    def transaction(
        self,
        checks: object = (),
        writes: object = (),
        tasks: object = (),
        require: object = (),
        done: object = (),
        w: QuorumSize | None = None,
        op_id: str | None = None,
    ) -> Plan[Response]:
        opened = _PlannedTransaction(self._client, Written, w, op_id)
        parts = _Parts(opened, self._lineage)
        for name, items in (("checks", checks), ("require", require), ("done", done)):
            for number, fields in _objects(name, items):
                _add(getattr(parts, name), fields, name, number)
        for number, fields in _objects("writes", writes):
            opened._write(write_in(fields, f"Write {number} of the transaction"))
        ids, given = [], []
        for number, fields in _objects("tasks", tasks):
            queue = _add(parts.queue, {"queue": fields.pop("queue", None)}, "tasks", number)
            ids.append(_add(queue.put, fields, "tasks", number))
            given.append(ids[-1] if fields.get("id") is not None else None)
        receipt = yield from opened.commit()
        made = {"values": receipt.values, "task_ids": given if receipt.repeated else ids}  # a repeat made none up
        return receipted(receipt_fields("", w, receipt._outcome) | made)


def _objects(name: str, given: object) -> list[tuple[int, dict[str, object]]]:
    if not isinstance(given, list | tuple) or not all(type(each) is dict for each in given):
        raise InvalidInput(f"`{name}` must be a list of objects.")
    return list(enumerate(given, 1))


def _add(function: Callable[..., T], fields: dict[str, object], name: str, number: int) -> T:
    try:
        return function(**checked(name, function, fields))
    except SwarmError as error:
        raise type(error)(f"Item {number} of `{name}` is not valid, so nothing was written. {error}") from None
