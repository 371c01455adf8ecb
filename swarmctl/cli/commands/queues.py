"""`swarmctl queue`."""

import os
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption, YesOption, as_key
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import brief, command, count, duration, moment, safe, some
from swarmctl.cli.values import StringOption, ValueArgument, read_value
from swarmctl.cli.views.queues import counts_table
from swarmctl.fleet.inventory.durations import parse_duration
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys.tasks import Counts, NewTask, TaskInfo, UnfinishedState, check_new
from swarmctl.ops import queues


class State(StrEnum):
    READY = "ready"
    DELAYED = "delayed"
    RUNNING = "running"
    DEAD = "dead"


NameArgument = Annotated[str, typer.Argument(metavar="NAME", callback=as_key, help="The queue.")]
IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Only these tasks.")]
StateOption = Annotated[State | None, typer.Option("--state", metavar="STATE", help="Only the tasks in this state.")]


def list_(inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """A delayed task is waiting out its delay, or its backoff. A dead one has failed its last attempt.

    Examples:
        swarmctl queue list
    """
    report = run_on_swarm(inventory, queues.list_queues)
    if as_json:
        output.print_json(report)
    elif report.queues:
        output.show(counts_table(report.queues))
    else:
        output.say("There is no queue. One exists from its first task: see `swarmctl queue put --help`.")
    _exit_if_stale(report.queues)


def show(
    name: NameArgument,
    state: StateOption = None,
    limit: Annotated[int, typer.Option("--limit", min=1, metavar="N", help="List at most this many.")] = 20,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Running tasks come first, then the dead, then the rest in the order that they will be taken.

    Examples:
        swarmctl queue show crawl
        swarmctl queue show crawl --state dead --limit 1000 --json
    """
    shown = run_on_swarm(inventory, lambda swarm: queues.show(swarm, name, _named(state), limit))
    if as_json:
        listed = {"tasks": [each.fields() for each in shown.tasks], "left_out": shown.left_out}
        output.print_json(vars(shown.counts) | listed | {"schedules": shown.schedules})
    else:
        output.show(counts_table([shown.counts]))
        if shown.schedules:
            output.say()
            rows = [(each.times, moment(each.next), brief(each.value)) for each in shown.schedules]
            output.show(output.table(["schedule", "next", "value"], rows))
        if shown.tasks:
            output.say()
            output.show(output.table(["id", "state", ">attempts", "value", "last error"], map(_row, shown.tasks)))
        if shown.left_out:
            output.note(f"And {shown.left_out:,} more: raise --limit.")
        if shown.counts.dead:
            output.note(f"`{command('queue', 'retry', name)}` offers the dead ones again.")
    _exit_if_stale([shown.counts])


def put(
    name: NameArgument,
    value: ValueArgument = None,
    file: Annotated[
        Path | None, typer.Option("--file", metavar="FILE", help="A task for each line, as JSON; - is standard input.")
    ] = None,
    as_string: StringOption = False,
    task_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The id of the one VALUE.")] = None,
    id_field: Annotated[
        str | None, typer.Option("--id-from", metavar="FIELD", help="Take each line's id from this field of it.")
    ] = None,
    priority: Annotated[float, typer.Option(metavar="N", help="The highest goes first.")] = 0,
    delay: Annotated[str | None, typer.Option(metavar="DURATION", help="Offer it only after this long.")] = None,
    max_attempts: Annotated[int, typer.Option(metavar="N", help="After this many failures it is dead.")] = 5,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """An id is one task, until a day after it is done. A line's id follows from its value unless --id-from is given, so
    putting a file again adds only its new lines. Nothing is put if any line is bad. It works in a partition.

    Examples:
        swarmctl queue put crawl '{"url": "https://example.org/"}' --priority 10
        swarmctl queue put crawl --file pages.jsonl --id-from url
        swarmctl queue put prompts --file prompts.txt --string
    """
    if (value is None) == (file is None):
        raise InvalidInput("Give either a VALUE after the queue's name, or --file.")
    if (id_field if file is None else task_id) is not None:
        raise InvalidInput("--id goes with a VALUE, and --id-from with --file.")
    task_id, seconds = os.urandom(12).hex() if task_id is None else task_id, parse_duration(delay) if delay else 0.0
    encoded = encode(None if file else read_value(value, None, as_string, False))
    like = check_new(NewTask(task_id, encoded, priority, seconds, max_attempts))
    with output.progress("Putting") as step:
        new = queues.tasks_in(file, like, id_field, as_string) if file else [like]
        filled = run_on_swarm(inventory, lambda swarm: queues.fill(swarm, name, new, step))
    if as_json:
        output.print_json(vars(filled) | {"id": None if file else task_id})
    elif file:
        known = f" It knew {filled.known:,} more already." if filled.known else ""
        output.say(f"Put {count(filled.added, 'task')} in {safe(name)}.{known}")
    else:
        output.say(f"{'Put' if filled.added else 'Nothing new: it knew'} the task {safe(task_id)} in {safe(name)}.")
    if not filled.committed:
        output.warn("Pending: too few replicas answered. The tasks are on disk, and will be copied when they are back.")
    output.exit_if_unsettled(not filled.committed)


def retry(
    name: NameArgument, ids: IdsArgument = None, inventory: InventoryOption = None, as_json: JsonOption = False
) -> None:
    """Each gets all its attempts again. It needs a majority of the servers.

    Examples:
        swarmctl queue retry crawl
        swarmctl queue retry crawl https://example.org/
    """
    changed = run_on_swarm(inventory, lambda swarm: queues.change(swarm, name, "retry", ids or (), "dead"))
    _report(changed, "Made {} ready again.", "Not dead, or not in the queue", as_json)


def drop(
    name: NameArgument,
    ids: IdsArgument = None,
    state: StateOption = None,
    yes: YesOption = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Their ids can then be put anew. A task that is running is left to its worker.

    Examples:
        swarmctl queue drop crawl https://example.org/
        swarmctl queue drop crawl --state dead --yes
    """
    if ids and state:
        raise InvalidInput("Give ids or --state, not both.")
    if not ids:
        output.confirm(f"Delete every {f'{state} ' if state else ''}task of {name!r} for good?", yes)
    changed = run_on_swarm(inventory, lambda swarm: queues.change(swarm, name, "drop", ids or (), _named(state)))
    _report(changed, "Dropped {}.", "Running, or not in the queue", as_json)


def _named(state: State | None) -> UnfinishedState | None:
    return state.value if state else None


def _report(changed: queues.TaskChanges, done: str, why_not: str, as_json: bool) -> None:
    if as_json:
        output.print_json(changed)
    else:
        output.say(done.format(count(len(changed.changed), "task")))
    if changed.unchanged:
        output.warn(f"{why_not}: {safe(some(changed.unchanged, 10))}.")
        raise typer.Exit(1)


def _row(task: TaskInfo) -> tuple[str | None, ...]:
    state: str = task.state
    if state == "running":
        state = f"running on {task.holder} for {duration(max(0.0, time.time() - (task.taken or 0.0)))}"
    elif state == "delayed":
        state = f"ready in {duration(max(0.0, (task.due or 0.0) - time.time()))}"
    return task.id, state, f"{task.attempts} of {task.max_attempts}", brief(task.value, 40), task.error


def _exit_if_stale(counts: list[Counts]) -> None:
    if is_stale := any(each.stale for each in counts):
        output.warn("No majority of the servers answers, so this is what one replica holds. See `swarmctl status`.")
    output.exit_if_unsettled(is_stale)
