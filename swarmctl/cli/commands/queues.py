"""`swarmctl queue`."""

import os
import time
from collections import defaultdict
from enum import StrEnum
from itertools import islice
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
from swarmctl.model.keys.task_listing import Counts, TaskInfo
from swarmctl.model.keys.tasks import ListedState, NewTask, check_after, check_new, task_name
from swarmctl.ops import queues


class State(StrEnum):
    READY = "ready"
    DELAYED = "delayed"
    RUNNING = "running"
    DEAD = "dead"
    BLOCKED = "blocked"
    CANCELLED = "cancelled"


NameArgument = Annotated[str, typer.Argument(metavar="NAME", callback=as_key, help="The queue.")]
IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Only these tasks.")]
PrefixOption = Annotated[
    str | None, typer.Option("--prefix", metavar="PREFIX", help="Only the tasks whose ids start so.")
]
StateOption = Annotated[State | None, typer.Option("--state", metavar="STATE", help="Only the tasks in this state.")]


def list_(inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """A delayed task is waiting out its delay, or its backoff. A blocked one waits for other tasks. A dead one has
    failed its last attempt.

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
    task_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Show all of this one task.")] = None,
    state: StateOption = None,
    limit: Annotated[int, typer.Option("--limit", min=1, metavar="N", help="List at most this many.")] = 20,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Running tasks come first, then the dead, then the rest in the order that they will be taken. One task is
    shown with its result, or with its last error and that one's traceback.

    Examples:
        swarmctl queue show crawl
        swarmctl queue show crawl --state dead --limit 1000 --json
        swarmctl queue show crawl https://example.org/
    """
    if task_id is not None:
        task = run_on_swarm(inventory, lambda swarm: queues.show_one(swarm, name, task_id))
        return output.print_json(task.fields()) if as_json else _show_one(task)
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
        if shown.counts.paused:
            output.note(f"It hands out nothing until `{command('queue', 'resume', name)}`.")
    return _exit_if_stale([shown.counts])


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
    after: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Offer it only once this task is done. May be repeated.")
    ] = None,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="An attempt fails after this long.")] = None,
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
    like = NewTask(task_id, encoded, priority, seconds, max_attempts, after=check_after(name, after or ()))
    like = check_new(like._replace(timeout=parse_duration(timeout) if timeout else None))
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
    name: NameArgument,
    ids: IdsArgument = None,
    prefix: PrefixOption = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Each gets all its attempts again, and the tasks that it took with it come back too. With neither ids nor
    --prefix, it is every dead task, and none that was cancelled. It needs a majority of the servers.

    Examples:
        swarmctl queue retry crawl
        swarmctl queue retry crawl https://example.org/
    """
    _check_choice(ids, prefix)
    state: ListedState | None = "dead" if prefix is None else None
    changed = run_on_swarm(inventory, lambda swarm: queues.change(swarm, name, "retry", ids or (), state, prefix))
    _report(changed, "Made {} ready again.", as_json)


def cancel(
    name: NameArgument,
    ids: IdsArgument = None,
    prefix: PrefixOption = None,
    yes: YesOption = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """A worker that holds one loses its lease. `queue retry` brings a task back, until its `keep` has passed.

    Examples:
        swarmctl queue cancel crawl https://example.org/
        swarmctl queue cancel work --prefix job-7/
    """
    _check_choice(ids, prefix)
    if not ids and not prefix:
        output.confirm(f"Cancel every task of {name!r}?", yes)
    changed = run_on_swarm(inventory, lambda swarm: queues.change(swarm, name, "cancel", ids or (), None, prefix))
    _report(changed, "Cancelled {}.", as_json)


def release(
    name: NameArgument,
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="The tasks.")],
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Its lease can be renewed no more. It is ready once its worker has learnt that, or once the lease has run out, and
    this attempt does not count.

    Examples:
        swarmctl queue release crawl https://example.org/
    """
    changed = run_on_swarm(inventory, lambda swarm: queues.change(swarm, name, "release", ids, None, None))
    _report(changed, "Took {} away. Each is ready once its worker has heard, or its lease has run out.", as_json)


def drop(
    name: NameArgument,
    ids: IdsArgument = None,
    prefix: PrefixOption = None,
    state: StateOption = None,
    yes: YesOption = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Their ids can then be put anew. Tasks that wait for them are cancelled. One that is running is left to its
    worker: cancel it first.

    Examples:
        swarmctl queue drop crawl https://example.org/
        swarmctl queue drop crawl --state dead --yes
    """
    _check_choice(ids, prefix)
    if ids and state:
        raise InvalidInput("Give ids or --state, not both.")
    if not ids:
        under = f" whose id starts with {prefix!r}" if prefix else ""
        output.confirm(f"Delete every {f'{state} ' if state else ''}task of {name!r}{under} for good?", yes)
    changed = run_on_swarm(
        inventory, lambda swarm: queues.change(swarm, name, "drop", ids or (), _named(state), prefix)
    )
    _report(changed, "Dropped {}.", as_json)


def pause(name: NameArgument, inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """Workers find it empty. Tasks can still be put, and those that are running go on.

    Examples:
        swarmctl queue pause crawl
    """
    paused = run_on_swarm(inventory, lambda swarm: queues.set_paused(swarm, name, True))
    if as_json:
        output.print_json(paused)
    else:
        already = "" if paused.changed else " already"
        output.say(f"{safe(name)} is paused{already}. It hands out nothing until `{command('queue', 'resume', name)}`.")


def resume(name: NameArgument, inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """Workers who are waiting get its tasks at once.

    Examples:
        swarmctl queue resume crawl
    """
    paused = run_on_swarm(inventory, lambda swarm: queues.set_paused(swarm, name, False))
    if as_json:
        output.print_json(paused)
    else:
        output.say(f"{safe(name)} {'hands out tasks again' if paused.changed else 'was not paused'}.")


def _check_choice(ids: list[str] | None, prefix: str | None) -> None:
    if ids and prefix is not None:
        raise InvalidInput("Give ids or --prefix, not both.")


def _named(state: State | None) -> ListedState | None:
    return state.value if state else None


def _report(changed: queues.TaskChanges, done: str, as_json: bool) -> None:
    if as_json:
        output.print_json(changed)
    else:
        output.say(done.format(count(len(changed.changed), "task")))
    by_reason = defaultdict[str, list[str]](list)
    for task_id in changed.unchanged:
        by_reason[changed.reasons[task_id]].append(task_id)
    for reason, ids in islice(by_reason.items(), 10):
        output.warn(safe(f"{reason[0].upper()}{reason[1:]}, so left alone: {some(ids, 10)}."))
    if any("*" in task_id for task_id in changed.unchanged):
        output.note("An id is taken as it is. For all that start alike, use --prefix.")
    if by_reason:
        raise typer.Exit(1)


def _show_one(task: TaskInfo) -> None:
    is_done = task.state == "done"
    facts = {
        "id": task.id,
        "state": _state(task),
        "attempts": str(task.attempts) if is_done else f"{task.attempts} of {task.max_attempts}",
        "result" if is_done else "value": brief(task.result if is_done else task.value, 200),
        "after": task.after and some([task_name(each) for each in task.after], 10),
        "timeout": task.timeout and duration(task.timeout),
        "forgotten": task.forgotten and f"in {duration(max(0.0, task.forgotten - time.time()))}",
        "last error": task.error,
    }
    for label, fact in facts.items():
        if fact:
            output.say(f"{label:<12}{safe(str(fact))}")
    if task.traceback:
        output.say()
        for line in task.traceback.splitlines():
            output.say(safe(line))


def _row(task: TaskInfo) -> tuple[str | None, ...]:
    return task.id, _state(task), f"{task.attempts} of {task.max_attempts}", brief(task.value, 40), task.error


def _state(task: TaskInfo) -> str:
    if task.state == "running":
        return f"running on {task.holder} for {duration(max(0.0, time.time() - (task.taken or 0.0)))}"
    if task.state == "delayed":
        return f"ready in {duration(max(0.0, (task.due or 0.0) - time.time()))}"
    if task.state == "blocked":
        return f"blocked, after {task_name(task.after[0]) if len(task.after) == 1 else count(len(task.after), 'task')}"
    return task.state


def _exit_if_stale(counts: list[Counts]) -> None:
    if is_stale := any(each.stale for each in counts):
        output.warn("No majority of the servers answers, so this is what one replica holds. See `swarmctl status`.")
    output.exit_if_unsettled(is_stale)
