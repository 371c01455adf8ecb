"""Long-term memory as keys: an item is PREFIX/NAMESPACE.../@KEY/."""

from __future__ import annotations

import asyncio
import heapq
import operator
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any
from urllib.parse import unquote

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
)

from swarmctl.client.blocking import Swarm
from swarmctl.langgraph.keys import checked, folder, to_majority
from swarmctl.model.errors import Conflict, InvalidInput
from swarmctl.model.read import Read

_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


class SwarmStore(BaseStore):
    supports_ttl = True

    def __init__(self, swarm: Swarm, *, prefix: str = "langgraph/store/", ttl: TTLConfig | None = None) -> None:
        self._swarm, self._prefix, self.ttl_config = checked(swarm), prefix, ttl

    def setup(self) -> None:
        """There are no tables to make. It is here for programs that were written for a database."""

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return [self._run(op) for op in ops]

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await asyncio.to_thread(self.batch, list(ops))

    def _run(self, op: Op) -> Result:
        if isinstance(op, SearchOp):
            return self._search(op)
        if isinstance(op, ListNamespacesOp):
            return self._namespaces(op)
        read = self._swarm.get(self._prefix + folder(*op.namespace) + "@" + folder(op.key), fresh=True)
        if isinstance(op, GetOp):
            return self._item(read, op.refresh_ttl) if read.exists else None
        self._put(read, op)
        return None

    def _put(self, before: Read, op: PutOp) -> None:
        if op.value is None:
            to_majority(lambda: [self._swarm.delete(before.key)])
            return
        now, ttl = time.time(), None if op.ttl is None else 60 * op.ttl
        created = before.value["created"] if before.exists else now
        stored = {"value": dict(op.value), "created": created, "updated": now, "ttl": ttl}
        to_majority(lambda: [self._swarm.put(before.key, stored, ttl=ttl)])

    def _search(self, op: SearchOp) -> list[SearchItem]:
        if op.query:
            raise InvalidInput("SwarmStore has no search by meaning. Leave `query` out, and use `filter`.")
        reads = self._swarm.scan(self._prefix + folder(*op.namespace_prefix), fresh=True)
        found = (read for read in reads if _fits(read.value["value"], op.filter or {}))
        newest = heapq.nlargest(op.offset + op.limit, found, key=lambda read: read.value["updated"])
        items = [self._item(read, op.refresh_ttl) for read in newest[op.offset :]]
        return [SearchItem(each.namespace, each.key, each.value, each.created_at, each.updated_at) for each in items]

    def _namespaces(self, op: ListNamespacesOp) -> list[tuple[str, ...]]:
        namespaces = {self._names(each.key)[:-1] for each in self._swarm.keys(self._prefix, fresh=True)}
        wanted = {each[: op.max_depth] for each in namespaces if all(_has(each, c) for c in op.match_conditions or ())}
        return sorted(wanted)[op.offset : op.offset + op.limit]

    def _item(self, read: Read, refresh: bool) -> Item:
        stored, names = read.value, self._names(read.key)
        if refresh and stored["ttl"]:
            with suppress(Conflict):  # a newer value has a lifetime of its own
                self._swarm.put(read.key, stored, if_match=read.context, ttl=stored["ttl"])
        created, updated = (datetime.fromtimestamp(stored[name], timezone.utc) for name in ("created", "updated"))
        return Item(
            value=stored["value"], key=names[-1][1:], namespace=names[:-1], created_at=created, updated_at=updated
        )

    def _names(self, key: str) -> tuple[str, ...]:
        return tuple(map(unquote, key.removeprefix(self._prefix).split("/")[:-1]))


def _has(namespace: tuple[str, ...], condition: MatchCondition) -> bool:
    path = condition.path
    part = (
        namespace[: len(path)] if condition.match_type == "prefix" else namespace[max(len(namespace) - len(path), 0) :]
    )
    return len(part) == len(path) and all(wanted in ("*", label) for wanted, label in zip(path, part, strict=True))


def _fits(value: Any, wanted: Any) -> bool:
    if not isinstance(wanted, Mapping):
        return bool(value == (list(wanted) if isinstance(wanted, tuple) else wanted))
    return all(
        _compares(value, name, operand)
        if name.startswith("$")
        else isinstance(value, dict) and _fits(value.get(name), operand)
        for name, operand in wanted.items()
    )


def _compares(value: Any, name: str, operand: Any) -> bool:
    if name in ("$eq", "$ne"):
        return bool(value == operand) == (name == "$eq")
    if name not in _ORDERINGS:
        raise InvalidInput(f"A filter has no operator {name!r}. Use $eq, $ne, {', '.join(_ORDERINGS)}.")
    try:
        return bool(_ORDERINGS[name](value, operand))
    except TypeError:  # the field is missing, or of another type
        return False
