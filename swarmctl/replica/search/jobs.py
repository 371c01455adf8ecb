"""What a replica asks of a worker. Each job is a frame on the worker's input, answered by (failure, body)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import Tagged
from swarmctl.model.keys.tasks import TaskInfo
from swarmctl.model.slots.clock import Clock
from swarmctl.model.slots.slot import Slot
from swarmctl.model.swarm.status import Claimed
from swarmctl.protocol.wire.requests import Answerable
from swarmctl.protocol.wire.searches import FindKeys, RunSql

R = TypeVar("R", covariant=True)

FILE = "mirror.sqlite3"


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
    """field, text or vector."""
    path: tuple[str, ...] = ()


@frozen
class BuildIndexes(WorkerJob[None]):
    """Make them, or bring them up to date."""

    indexes: Sequence[MirrorIndex]


def indexes_for(find: FindKeys) -> set[MirrorIndex]:
    wanted = {MirrorIndex("field", each.path) for each in find.where if each.operator != "$ne"}
    if find.text is not None:
        wanted.add(MirrorIndex("text"))
    if find.near is not None:
        wanted.add(MirrorIndex("vector", find.vector_field))
    return wanted


# Reading


class Selected(NamedTuple):
    columns: Sequence[str] = ()
    rows: bytes = b""
    more: bool = False
    lacks: Sequence[str] = ()
    """If any, the statement did not run: it reads these tables, which are filled only for those that do."""


@frozen
class SelectRows(WorkerJob[Selected]):
    search: RunSql | FindKeys
    has_tasks: bool = False
    claims: Sequence[Claimed] | None = None


@frozen
class SelectMore(WorkerJob[Selected]):
    pass
