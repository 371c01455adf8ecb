"""Long-term memory as keys: an item is PREFIX/NAMESPACE.../@KEY/.

A read that refreshes a `ttl` writes the item again. So every write is conditional, which puts them all in one order:
a plain put or delete would be concurrent with the refresh, and the old value would outlive it.
"""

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
from swarmctl.langgraph.keys import PATIENCE, checked, folder
from swarmctl.model.errors import AccessDenied, Conflict, InvalidInput
from swarmctl.model.keys.read import Read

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
        key = self._prefix + folder(*op.namespace) + "@" + folder(op.key)
        if isinstance(op, GetOp):
            read = self._swarm.get(key, fresh=True)
            return self._item(read, op.refresh_ttl) if read.exists else None
        deadline = time.monotonic() + PATIENCE
        while True:
            try:
                self._replace(self._swarm.get(key, fresh=True), op)
            except Conflict:
                if time.monotonic() > deadline:
                    raise Conflict(f"Others kept changing {key!r} for {PATIENCE:g} s. Try again.") from None
            else:
                return None

    def _replace(self, before: Read, op: PutOp) -> None:
        if op.value is not None:
            now, ttl = time.time(), None if op.ttl is None else 60 * op.ttl
            created = before.value["created"] if before.exists else now
            stored = {"value": dict(op.value), "created": created, "updated": now, "ttl": ttl}
            self._swarm.put(before.key, stored, if_match=before.context, ttl=ttl)
        elif before.exists:
            self._swarm.delete(before.key, if_match=before.context)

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
            # A newer value has a lifetime of its own, and an agent that may only read changes none.
            with suppress(Conflict, AccessDenied):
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
