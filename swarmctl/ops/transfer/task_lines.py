"""A queue's task as a line of an export, and back."""

import time
from typing import Any

from swarmctl.api.queues import success
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys import tasks
from swarmctl.model.keys.task_listing import TaskInfo
from swarmctl.model.keys.tasks import NewTask, StoredTask
from swarmctl.ops.transfer.lines import Line
from swarmctl.ops.transfer.pieces import YEAR_3000, Piece

_POLICY = ("priority", "max_attempts", "backoff", "keep", "timeout")
_OPTIONAL = ("timeout", "traceback", "after", "cause", "result", "forgotten")
_FIELDS = ("queue", "id", "state", "value", *_POLICY, "attempts", "error", "created", "due", *_OPTIONAL)
_STATES = (*tasks.LISTED_STATES, "done")


def line_of_task(queue: str, task: TaskInfo) -> Line:
    fields = task.fields() | {"forgotten": task.forgotten}
    wanted = ("id", "state", "result", "forgotten") if task.state == "done" else _FIELDS
    kept = {name: each for name, each in fields.items() if name in wanted}
    return {"queue": queue} | {name: it for name, it in kept.items() if name not in _OPTIONAL or it not in (None, ())}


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
        stub = StoredTask("done", result=success(line.get("result")).result)
        return queue, Piece(slot_id, stub.packed, expires=forgotten)
    if "value" not in line:
        raise InvalidInput('It has no "value".')
    policy: dict[str, Any] = {name: line[name] for name in _POLICY if name in line}
    after = tasks.check_after(queue, line.get("after", ()))
    new = tasks.check_new(NewTask(line["id"], encode(line["value"]), after=after, **policy))
    attempts, error = line.get("attempts", 0), line.get("error")
    if type(attempts) is not int or not 0 <= attempts <= new.max_attempts or not isinstance(error, str | None):
        raise InvalidInput('"attempts" must be from 0 to "max_attempts", and "error" a string.')
    if not isinstance(trace := line.get("traceback"), str | None):
        raise InvalidInput('"traceback" must be a string.')
    task = new.stored(_time(line, "created", time.time()), number, 0.0)._replace(due=(due := _time(line, "due", 0.0)))
    task = task._replace(error=error and tasks.as_error(error), traceback=trace and tasks.as_traceback(trace))
    # A line that someone wrote has no state, and waits for its `after`.
    is_cleared = bool(after) and (attempts > 0 or line.get("state") in ("ready", "delayed", "running"))
    task = task._replace(
        delay=max(0.0, due - time.time()), is_cleared=is_cleared, retried=time.time() if after else None
    )
    if state in ("dead", "cancelled"):
        cause = None if line.get("cause") is None else tasks.check_after(queue, [line["cause"]])[0]
        if cause is not None and cause not in after:
            raise InvalidInput('"cause" must be one of the tasks in "after".')
        kept_until = _time(line, "forgotten", time.time() + new.keep) if state == "cancelled" else None
        task = task._replace(stage=state, attempts=attempts, cause=cause, forgotten=kept_until)
    else:
        attempts = max(0, min(attempts - (state == "running"), new.max_attempts - 1))
        task = task._replace(stage="waiting" if is_cleared else task.stage, attempts=attempts)
    return queue, Piece(slot_id, task.packed)


def _time(line: Line, name: str, default: float) -> float:
    if (moment := line.get(name)) is None:
        return default
    if type(moment) not in (int, float) or not 0 <= moment < YEAR_3000:
        raise InvalidInput(f'"{name}" must be seconds since the epoch.')
    return float(moment)
