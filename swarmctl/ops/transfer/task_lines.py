"""A queue's task as a line of an export, and back."""

import time
from typing import Any

from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys import tasks
from swarmctl.model.keys.tasks import NewTask, StoredTask, TaskInfo
from swarmctl.ops.transfer.lines import Line
from swarmctl.ops.transfer.pieces import YEAR_3000, Piece

_POLICY = ("priority", "max_attempts", "backoff", "keep")
_FIELDS = ("queue", "id", "state", "value", *_POLICY, "attempts", "error", "created", "due", "forgotten")
_STATES = ("ready", "delayed", "running", "dead", "done")


def line_of_task(queue: str, task: TaskInfo) -> Line:
    if task.state == "done":
        return {"queue": queue, "id": task.id, "state": "done", "forgotten": task.forgotten}
    return {"queue": queue} | {name: each for name, each in task.fields().items() if name in _FIELDS}


def piece_of_task(line: Line, number: int) -> tuple[str, Piece]:
    """Its queue's name, and its slot. One that was running is ready, and has that attempt back."""
    for name in line:
        if name not in _FIELDS:
            raise InvalidInput(f"A task has no field {name[:40]!r}. {suggest(name, _FIELDS)}")
    if (state := line.get("state", "ready")) not in _STATES:
        raise InvalidInput(f'A task\'s "state" is one of: {", ".join(_STATES)}.')
    queue, slot_id = tasks.check_name(line["queue"]), tasks.slot_of(tasks.check_task_id(line.get("id")))
    if state == "done":
        forgotten = _time(line, "forgotten", time.time() + tasks.DAY)
        return queue, Piece(slot_id, StoredTask("done").packed, expires=forgotten)
    if "value" not in line:
        raise InvalidInput('It has no "value".')
    policy: dict[str, Any] = {name: line[name] for name in _POLICY if name in line}
    new = tasks.check_new(NewTask(line["id"], encode(line["value"]), **policy))
    attempts, error = line.get("attempts", 0), line.get("error")
    if type(attempts) is not int or not 0 <= attempts <= new.max_attempts or not isinstance(error, str | None):
        raise InvalidInput('"attempts" must be from 0 to "max_attempts", and "error" a string.')
    if state != "dead":
        attempts = max(0, min(attempts - (state == "running"), new.max_attempts - 1))
    task = StoredTask("dead" if state == "dead" else "waiting", None, new.value, new.priority, new.max_attempts)
    task = task._replace(backoff=new.backoff, keep=new.keep, number=number, attempts=attempts)
    task = task._replace(created=_time(line, "created", time.time()), due=_time(line, "due", 0.0))
    task = task._replace(delay=max(0.0, task.due - time.time()))
    return queue, Piece(slot_id, task._replace(error=error and tasks.as_error(error)).packed)


def _time(line: Line, name: str, default: float) -> float:
    if (moment := line.get(name)) is None:
        return default
    if type(moment) not in (int, float) or not 0 <= moment < YEAR_3000:
        raise InvalidInput(f'"{name}" must be seconds since the epoch.')
    return float(moment)
