"""What the operator does with queues: count, list, fill, mend and pause."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

from swarmctl.api.queues import in_pages
from swarmctl.client.admin import ReplicaAdmin
from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.json_values import from_json
from swarmctl.model.encoding.values import check_text, encode
from swarmctl.model.errors import InvalidInput, SwarmError
from swarmctl.model.keys import tasks
from swarmctl.model.keys.task_listing import Counts, TaskInfo
from swarmctl.model.keys.tasks import ListedState, NewTask
from swarmctl.ops.schedules import Upcoming, upcoming
from swarmctl.ops.sync import Step
from swarmctl.ops.targets import best_connected
from swarmctl.ops.transfer.spool import lines_of, name_of
from swarmctl.protocol.wire.queues import (
    MENDED_AT_ONCE,
    Action,
    ChangeTasks,
    CountTasks,
    GetTask,
    ListTasks,
    ListTasksInOrder,
    PauseQueue,
    PutTasks,
)
from swarmctl.protocol.wire.requests import Confirm

_WAIT_FOR_COPIES = 5.0


@frozen
class QueueList:
    queues: list[Counts]


@frozen
class Shown:
    counts: Counts
    tasks: list[TaskInfo]
    left_out: int
    schedules: list[Upcoming]


@frozen
class Filled:
    name: str
    added: int
    known: int
    committed: bool


@frozen
class TaskChanges:
    name: str
    changed: list[str]
    unchanged: list[str]
    reasons: dict[str, str]
    """For each of the unchanged."""


@frozen
class Paused:
    name: str
    paused: bool
    changed: bool


async def list_queues(swarm: SwarmAccess) -> QueueList:
    return QueueList(await (await best_connected(swarm)).call_patiently(CountTasks(None)))


async def tasks_of(
    admin: ReplicaAdmin, name: str, *, fresh: bool = False, with_done: bool = False, prefix: str = ""
) -> AsyncIterator[list[TaskInfo]]:
    """A page at a time, by id."""
    after = None
    while True:
        listed, after = await admin.call_patiently(ListTasks(name, after, with_done, fresh and after is None, prefix))
        yield listed
        if after is None:
            return


async def queue_names(admin: ReplicaAdmin, prefix: str) -> list[str]:
    counts = await admin.call_patiently(CountTasks(None, fresh=False))
    return [each.name for each in counts if each.name.startswith(prefix)]


async def show(swarm: SwarmAccess, name: str, state: ListedState | None, limit: int) -> Shown:
    """Those that are running, then the dead, then the rest in the order that they will be taken."""
    admin, schedules = await best_connected(swarm), upcoming(swarm.config, name)
    counts, first, total = await _counts_of(admin, name, is_scheduled=bool(schedules)), list[TaskInfo](), 0
    for each in [state] if state else tasks.LISTED_STATES:
        total += getattr(counts, each)
        async for page in _in_order(admin, counts, each, limit - len(first)):
            first += page
    return Shown(counts, first, max(0, total - len(first)), schedules)


async def show_one(swarm: SwarmAccess, name: str, task_id: str) -> TaskInfo:
    counts = await _counts_of(admin := await best_connected(swarm), name)
    if not (task := await admin.call_patiently(GetTask(name, tasks.check_task_id(task_id), not counts.stale))):
        raise InvalidInput(f"{name[:80]!r} has no task {task_id[:80]!r}. It was never put, or its `keep` has passed.")
    return task


async def _in_order(
    admin: ReplicaAdmin, counts: Counts, state: ListedState, most: int
) -> AsyncIterator[list[TaskInfo]]:
    after = None
    while most > 0:
        listed, after = await admin.call_patiently(ListTasksInOrder(counts.name, state, after, most, not counts.stale))
        yield listed
        most = 0 if after is None else most - len(listed)


async def fill(swarm: SwarmAccess, name: str, new: Sequence[NewTask], step: Step) -> Filled:
    admin, added, sent, outcome = await best_connected(swarm), 0, 0, None
    for page in in_pages(new):
        try:
            has_more = sent + len(page) < len(new)
            outcome, were_new = await admin.call_patiently(PutTasks(tasks.check_name(name), page, None, has_more))
        except SwarmError as error:
            raise SwarmError(f"It stopped after {sent:,} of {len(new):,} tasks.\n  {error}") from None
        added, sent = added + sum(were_new), sent + len(page)
        step(f"Putting ({sent:,} of {len(new):,} tasks)")
    deadline = time.monotonic() + _WAIT_FOR_COPIES
    while outcome and not outcome.committed and time.monotonic() < deadline:  # the last stands for those before it
        await asyncio.sleep(0.1)
        outcome = await admin.call_patiently(Confirm(outcome.actor, outcome.counter, None))
    return Filled(name, added, sent - added, outcome is None or outcome.committed)


async def change(
    swarm: SwarmAccess, name: str, action: Action, ids: Sequence[str], state: ListedState | None, prefix: str | None
) -> TaskChanges:
    """These ids, or else every task under the `prefix` that is in the `state`, or in any."""
    admin, changed, reasons = await best_connected(swarm), list[str](), dict[str, str]()
    counts = await _counts_of(admin, name)
    if not (ids := list(dict.fromkeys(map(tasks.check_task_id, ids)))):
        prefix = check_text(prefix or "", "prefix", may_be_empty=True)
        # By id if it is all of them, since a listing by state could miss one that moves between two.
        pages = (
            _in_order(admin, counts, state, sys.maxsize) if state else tasks_of(admin, name, fresh=True, prefix=prefix)
        )
        found = {
            task.id: task._replace(encoded=b"") async for page in pages for task in page if task.id.startswith(prefix)
        }
        ids = [task.id for task in found.values() if _is_meant(action, task, found)]
    examined = 0
    while examined < len(ids):
        mended = await admin.call_patiently(ChangeTasks(name, action, ids[examined : examined + MENDED_AT_ONCE]))
        changed += mended.changed
        reasons |= mended.left
        examined += mended.examined
    if changed:
        await swarm.audit(f"queue {action} {name!r}: tasks {len(changed):,}")
    return TaskChanges(name, changed, sorted(reasons), reasons)


def _is_meant(action: Action, task: TaskInfo, found: dict[str, TaskInfo]) -> bool:
    """Of tasks that were not named one by one. Those that will change by themselves, or need not, are no failure."""
    if action == "retry":
        return task.state in ("dead", "cancelled") and task.cause not in found
    return action != "cancel" or task.state != "cancelled" or task.cause is not None


async def set_paused(swarm: SwarmAccess, name: str, is_paused: bool) -> Paused:
    await _counts_of(admin := await best_connected(swarm), name)
    if is_changed := await admin.call_patiently(PauseQueue(name, is_paused)):
        await swarm.audit(f"queue {'pause' if is_paused else 'resume'} {name!r}")
    return Paused(name, is_paused, is_changed)


def tasks_in(path: Path, like: NewTask, id_field: str | None, as_strings: bool) -> list[NewTask]:
    """One for each line. Without `id_field` its id follows from its value, so that a file can be put again."""
    found, seen = [], Counter[str]()
    for number, text in lines_of(path):
        try:
            if number == 1 and not as_strings and text in ("[", "{"):
                raise InvalidInput("The file is JSON, but not one value a line. Pass it through `jq -c`.")
            encoded = encode(value := text if as_strings else from_json(text))
            if id_field is None:
                seen[digest := blake2b(encoded, digest_size=12).hexdigest()] += 1
                task_id = digest if seen[digest] == 1 else f"{digest}-{seen[digest]}"
            else:
                task_id = _id_in(value, id_field)
            found.append(tasks.check_new(like._replace(id=task_id, value=encoded)))
        except InvalidInput as error:
            cure = "" if as_strings else "\n  Each line is one task's value, as JSON. For plain text, pass --string."
            raise InvalidInput(f"Nothing was put. Line {number:,} of {name_of(path)}: {error}{cure}") from None
    return found


def _id_in(value: Any, field: str) -> str:
    if type(value) is not dict or type(value.get(field)) not in (str, int):
        raise InvalidInput(f"It is no object with a string or an integer in {field!r}.")
    return str(value[field])


async def _counts_of(admin: ReplicaAdmin, name: str, *, is_scheduled: bool = False) -> Counts:
    queues = {each.name: each for each in await admin.call_patiently(CountTasks(name if is_scheduled else None))}
    if name not in queues:
        cure = suggest(name, list(queues)) if queues else "A queue exists from its first `put`."
        raise InvalidInput(f"There is no queue named {name[:80]!r}. {cure}")
    return queues[name]
