"""What a replica asks of a worker. Each job is a frame on the worker's input, answered by (failure, body)."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import Tagged
from swarmctl.model.keys.task_listing import TaskInfo
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot
from swarmctl.model.swarm.status import Claimed
from swarmctl.protocol.wire.requests import Answerable
from swarmctl.protocol.wire.searches import FindKeys, RunSql, Search

R = TypeVar("R", covariant=True)

FILE = "mirror.sqlite3"
_KEYS, _GROUP_BY = re.compile(r"\bkeys\b", re.I), re.compile(r"\bgroup\s+by\b", re.I)
_FIELD = re.compile(r"\bvalue\s*->>\s*'((?:\$\.)?\w{1,99}(?:\.\w{1,99}){0,9})'\s*([=<>]|in\b|between\b)?", re.I | re.A)


class WorkerJob(Tagged, Answerable[R]):
    """A worker that fails with Unavailable has found its file missing or damaged."""


# Writing. Readers see none of it before `CommitMirror`.


@frozen
class CreateMirror(WorkerJob[None]):
    pass


class KeyPart(NamedTuple):
    """A large key comes in several."""

    key: str
    slots: Sequence[tuple[bytes, Slot]] = ()
    entries: Sequence[tuple[str, int, float, str, bytes, int]] = ()
    """New ones: the actor, counter, time, writer, value and size of each."""
    heads: Clock | None = None
    """With the last part: each actor's first entry that is still shown."""
    kind: str | None = None
    """With the last part, unless the key is gone."""


@frozen
class CopyKeys(WorkerJob[None]):
    registers: Sequence[Any]
    """Each a key and its packed slot."""
    parts: Sequence[KeyPart]


@frozen
class CopyTasks(WorkerJob[None]):
    queue: str
    tasks: Sequence[TaskInfo]
    is_first: bool


@frozen
class ListExpired(WorkerJob[list[str]]):
    """Some of the keys that were copied with a value that has expired since."""

    now: float


@frozen
class CommitMirror(WorkerJob[float]):
    """The answer is when the next value expires."""


class MirrorIndex(NamedTuple):
    kind: str
    """json: the values as text, which for a long list of numbers is most of a copy's cost. text or vector. field: as
    `find` compares it. selected: as SQL does, and the path is then the one string after `->>`."""
    path: tuple[str, ...] = ()


JSON = MirrorIndex("json")


@frozen
class BuildIndexes(WorkerJob[None]):
    """Each commit keeps them up to date from then on."""

    indexes: Sequence[MirrorIndex]


def indexes_for(search: Search) -> set[MirrorIndex]:
    """Those that it needs."""
    if isinstance(search, RunSql):
        return {JSON}
    wanted = {MirrorIndex("field", each.path) for each in search.where if each.operator != "$ne"}
    if search.order_by is not None:
        wanted.add(MirrorIndex("field", search.order_by))
    if wanted or search.where or search.text is not None:
        wanted.add(JSON)
    if search.text is not None:
        wanted.add(MirrorIndex("text"))
    if search.near is not None:
        wanted.add(MirrorIndex("vector", search.vector_field))
    return wanted


def indexes_to_speed_up(sql: str) -> set[MirrorIndex]:
    """For the fields of `keys` that it seems to compare or group by. No answer depends on this guess."""
    if not _KEYS.search(sql):
        return set()
    is_grouped = _GROUP_BY.search(sql)
    return {MirrorIndex("selected", (path,)) for path, compared in _FIELD.findall(sql) if compared or is_grouped}


# Reading


class Selected(NamedTuple):
    columns: Sequence[str] = ()
    rows: bytes = b""
    more: bool = False
    lacks: Sequence[str] = ()
    """If any, the statement did not run: it reads these tables, which are filled only for those that do."""


@frozen
class SelectRows(WorkerJob[Selected]):
    search: FindKeys | RunSql
    has_tasks: bool = False
    claims: Sequence[Claimed] | None = None


@frozen
class SelectMore(WorkerJob[Selected]):
    pass
