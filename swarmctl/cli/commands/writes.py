"""`swarmctl put`, `incr`, `adjust`, `append`, `delete` and `resolve`."""

import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from swarmctl.cli.options import AgentOption, DryRunOption, InventoryOption, JsonOption, KeyArgument, YesOption, as_key
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import brief, count, safe, some
from swarmctl.cli.values import BytesOption, FileOption, StringOption, ValueArgument, piped_keys, quorum, read_value
from swarmctl.cli.views.siblings import sibling_table
from swarmctl.client.asynchronous import AsyncReceipt, AsyncSwarm
from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.inventory.durations import parse_duration
from swarmctl.model.encoding.text import spelt, unspelt
from swarmctl.model.errors import InvalidInput
from swarmctl.ops.inspect.listing import kind_of, no_such_key
from swarmctl.ops.keys.deletion import Deletion, apply_deletion, plan_deletion
from swarmctl.ops.keys.resolution import Resolution, find_dispute, settle
from swarmctl.ops.keys.writing import WriteOptions, WriteReport, adjust_as, write_as

WriteOption = Annotated[
    str | None,
    typer.Option(
        "--write", "-w", metavar="N", help="Copies to wait for: a number, majority or all. Default: quorum.write."
    ),
]
OpIdOption = Annotated[
    str | None,
    typer.Option(
        "--op-id", metavar="ID", help="Repeated with the same ID within 24 hours, the write takes effect once."
    ),
]
ContextOption = Annotated[
    str | None, typer.Option("--context", metavar="CONTEXT", help="Replace only what this `get --json` saw.")
]
IfMatchOption = Annotated[
    str | None, typer.Option(metavar="CONTEXT", help="Fail if the key has changed since this `get --json`. Atomic.")
]


def put(
    key: KeyArgument,
    value: ValueArgument = None,
    file: FileOption = None,
    as_string: StringOption = False,
    as_bytes: BytesOption = False,
    own: Annotated[bool, typer.Option("--own", help="Write this agent's own row of a per-agent key.")] = False,
    ttl: Annotated[
        str | None,
        typer.Option("--ttl", metavar="DURATION", help="The value expires after this long, such as 90s or 1h."),
    ] = None,
    context: ContextOption = None,
    if_match: IfMatchOption = None,
    if_absent: Annotated[bool, typer.Option("--if-absent", help="Fail if the key exists. Atomic.")] = False,
    write: WriteOption = None,
    agent: AgentOption = None,
    op_id: OpIdOption = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """It replaces all that the agent's replica holds of the key. Exit status 3 means pending: stored, and retried
    until it has its copies.

    Examples:
        swarmctl put config '{"model": "qwen"}'
        swarmctl put prompts/system --file prompt.txt --string
        swarmctl put leader agent-2 --string --if-absent
        swarmctl put cache/abc 42 --ttl 1h
        swarmctl put status idle --own --agent agent-2
    """
    content = read_value(value, file, as_string, as_bytes)
    seconds = _seconds(ttl)

    def send(client: AsyncSwarm) -> Awaitable[AsyncReceipt]:
        return client.put(
            key,
            content,
            context=context,
            if_match=if_match,
            if_absent=if_absent,
            own=own,
            ttl=seconds,
            w=quorum(write),
            op_id=op_id,
        )

    _write(send, agent, op_id, inventory, as_json)


def _seconds(ttl: str | None) -> float | None:
    return None if ttl is None else parse_duration(f"{ttl}s" if ttl[-1:].isdigit() else ttl)


def _number(typed: str) -> float:
    """A whole number stays one, and so exact."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(typed)
    raise typer.BadParameter(f"{typed!r} is no number that a counter can move by. Give one such as 512, -1 or 0.25.")


def incr(
    key: KeyArgument,
    by: Annotated[
        float, typer.Argument(metavar="[BY]", parser=_number, help="A number, which may be negative or a fraction.")
    ] = 1,
    write: WriteOption = None,
    agent: AgentOption = None,
    op_id: OpIdOption = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Increments never conflict, whoever makes them and wherever.

    Examples:
        swarmctl incr tasks/done
        swarmctl incr tokens 512 --op-id task-41
        swarmctl incr cost 0.25
        swarmctl incr running -1
    """
    _write(lambda client: client.incr(key, by, w=quorum(write), op_id=op_id), agent, op_id, inventory, as_json)


def adjust(
    key: KeyArgument,
    by: Annotated[float, typer.Argument(metavar="BY", parser=_number, help="A number, which may be negative.")],
    at_least: Annotated[
        float | None, typer.Option(metavar="N", parser=_number, help="Fail if the result would be less.")
    ] = None,
    at_most: Annotated[
        float | None, typer.Option(metavar="N", parser=_number, help="Fail if the result would be more.")
    ] = None,
    default: Annotated[float, typer.Option(metavar="N", parser=_number, help="What a new key starts from.")] = 0,
    ttl: Annotated[
        str | None, typer.Option("--ttl", metavar="DURATION", help="If this makes the key, it expires after so long.")
    ] = None,
    write: WriteOption = None,
    agent: AgentOption = None,
    op_id: OpIdOption = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """It prints the result, which no other `adjust` of the key gets at the same time. It needs a majority of the
    servers. Past a bound it writes nothing, and exits with 1.

    Examples:
        swarmctl adjust next_id 1
        swarmctl adjust budget -500 --at-least 0 --default 10000
        swarmctl adjust calls/today 1 --at-most 1000 --ttl 1d
    """
    seconds = _seconds(ttl)

    def send(client: AsyncSwarm) -> Awaitable[AsyncReceipt]:
        return client.adjust(
            key, by, at_least=at_least, at_most=at_most, default=default, ttl=seconds, w=quorum(write), op_id=op_id
        )

    report = run_on_swarm(inventory, lambda swarm: adjust_as(swarm, WriteOptions(agent, op_id=op_id), send))
    if as_json:
        output.print_json(report)
    else:
        print(report.value)  # it is decided, so it stands even while its copies are pending


def append(
    key: KeyArgument,
    value: ValueArgument = None,
    file: FileOption = None,
    as_string: StringOption = False,
    as_bytes: BytesOption = False,
    write: WriteOption = None,
    agent: AgentOption = None,
    op_id: OpIdOption = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Entries never conflict, and have the same order on every replica.

    Examples:
        swarmctl append events/llm '{"model": "qwen", "tokens": 512}'
    """
    content = read_value(value, file, as_string, as_bytes)
    _write(lambda client: client.append(key, content, w=quorum(write), op_id=op_id), agent, op_id, inventory, as_json)


def delete(
    typed: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY]...", help="The keys, or with --prefix the start of many. Default: those piped in."
        ),
    ] = None,
    prefix: Annotated[
        bool, typer.Option("--prefix", help="Delete every key that starts with KEY, after asking.")
    ] = False,
    everything: Annotated[bool, typer.Option("--all", help="Delete every key of the swarm, after asking.")] = False,
    context: ContextOption = None,
    if_match: IfMatchOption = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    write: WriteOption = None,
    agent: AgentOption = None,
    op_id: OpIdOption = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """It deletes what the agent's replica holds: a concurrent write survives. A deleted log keeps its summaries.

    Examples:
        swarmctl delete config
        swarmctl delete --prefix tasks/ --dry-run
        swarmctl delete --prefix tasks/ --yes
        swarmctl keys tasks/ | grep -v urgent | swarmctl delete --yes
    """
    keys, writer = list(map(unspelt, typed or ())), WriteOptions(agent, quorum(write), op_id)
    if prefix and keys == [""]:  # far more often an unset variable than a wish
        raise InvalidInput("The prefix is empty. Give at least one character, or --all to delete every key.")
    if everything:
        if keys or prefix:
            raise InvalidInput("--all deletes every key. Give it with no key and no --prefix.")
        keys, prefix = [""], True
    if (context, if_match) != (None, None) and (prefix or len(keys) != 1):
        raise InvalidInput("A context belongs to one key. Name just that key, without --prefix.")
    if len(keys) != 1 if prefix else not keys and sys.stdin.isatty():
        raise InvalidInput("Name the keys to delete, or pipe them in; or give --prefix and one prefix.")

    async def one(client: AsyncSwarm) -> AsyncReceipt:
        if not await kind_of(client, keys[0]):
            output.warn(await no_such_key(client, keys[0]))
        return await client.delete(keys[0], context=context, if_match=if_match, w=writer.w, op_id=op_id)

    async def many(swarm: SwarmAccess) -> Deletion:
        plan = await plan_deletion(swarm, writer, [] if prefix else keys, keys[0] if prefix else None)
        if dry_run:
            return plan
        if prefix and (found := plan.keys):
            output.confirm(f"Delete {count(len(found), 'key')}, from {found[0]!r} to {found[-1]!r}?", yes)
        with output.progress("Deleting") as step:
            return await apply_deletion(swarm, writer, plan, step)

    if len(keys) == 1 and not (prefix or dry_run):
        _write(one, agent, op_id, inventory, as_json)
        return
    if not keys:
        # Before reading: a script whose $KEY is empty must not lose whatever its standard input names.
        output.confirm("No key is named. Delete those on standard input?", yes or dry_run)
        keys = piped_keys()
    _show_deletion(run_on_swarm(inventory, many), as_json)


def resolve(
    key: KeyArgument,
    value: ValueArgument = None,
    keep: Annotated[
        str | None,
        typer.Option(metavar="SIBLING", help="Keep one: its number in `inspect key`, its writer, latest, or a kind."),
    ] = None,
    field: Annotated[
        str | None, typer.Option(metavar="NAME", callback=as_key, help="The field, if the key is a map.")
    ] = None,
    file: FileOption = None,
    as_string: StringOption = False,
    as_bytes: BytesOption = False,
    write: WriteOption = None,
    agent: AgentOption = None,
    op_id: OpIdOption = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Keep one sibling, or give the merged value. It reads from every replica that it can reach, and prints what it
    replaced. A key that was made as several kinds at once keeps the one that you name. Any other is left as it is.

    Examples:
        swarmctl resolve config --keep latest
        swarmctl resolve config --keep agent-3
        swarmctl resolve tasks/done --keep counter
        swarmctl resolve config '{"model": "qwen", "top_p": 0.9}'
    """
    given = value is not None or file is not None
    if given and keep is not None:
        raise InvalidInput("Give a value or --keep, not both.")
    merged = read_value(value, file, as_string, as_bytes) if given else None

    writer = WriteOptions(agent, quorum(write), op_id)

    async def resolved(swarm: SwarmAccess) -> Resolution | None:
        dispute = await find_dispute(swarm, writer, key, field)
        if not dispute.heard_all:
            output.warn("Some replicas did not answer. A sibling that only they hold will survive this.")
        if dispute.kinds and keep not in dispute.kinds:
            output.show(output.table(["kind", "value"], [(k, brief(v)) for k, v in dispute.kinds.items()]), stderr=True)
        elif dispute.siblings and not given and keep is None:
            output.show(sibling_table(dispute.siblings), stderr=True)
            raise InvalidInput("Choose one with --keep NUMBER, --keep WRITER or --keep latest, or give a new value.")
        if dispute.siblings or dispute.kinds:
            return await settle(swarm, writer, dispute, keep, merged)
        if as_json:
            output.print_json({"key": key, "value": dispute.read.value, "replaced": [], "committed": True})
        else:
            output.say(f"{safe(key)} has no siblings, and was left as it is: {brief(dispute.read.value)}")
        return None

    if done := run_on_swarm(inventory, resolved):
        if not as_json and done.replaced:
            output.say(f"Replaced these {len(done.replaced)} siblings with {brief(done.value)}")
            output.show(sibling_table(done.replaced))
        elif not as_json:
            dropped = " and ".join(f"the {kind} {brief(value)}" for kind, value in done.dropped_kinds.items())
            output.say(f"Kept the {keep} {brief(done.value)}, and deleted {dropped}.")
        _show_written(done, as_json)


def _write(
    send: Callable[[AsyncSwarm], Awaitable[AsyncReceipt]],
    agent: str | None,
    op_id: str | None,
    inventory: Path | None,
    as_json: bool,
) -> None:
    _show_written(
        run_on_swarm(inventory, lambda swarm: write_as(swarm, WriteOptions(agent, op_id=op_id), send)), as_json
    )


def _show_written(receipt: WriteReport, as_json: bool) -> None:
    if as_json:
        output.print_json(receipt)
    else:
        where = f"as {receipt.agent}: {count(receipt.copies, 'copy', 'copies')}, on {', '.join(receipt.servers)}."
        output.say(*((f"Committed {where}", "") if receipt.committed else (f"Pending {where}", "yellow")))
    if not receipt.committed:
        output.note("It is stored, and commits by itself when enough replicas answer.")
    output.exit_if_unsettled(not receipt.committed)


def _show_deletion(deletion: Deletion, as_json: bool) -> None:
    if as_json:
        output.print_json(deletion)
    elif deletion.dry_run:
        for key in deletion.keys:
            print(spelt(key))
        output.note(f"Would delete {count(len(deletion.keys), 'key')}.")
    else:
        output.say(f"Deleted {count(len(deletion.keys), 'key')}.")
    if deletion.missing:
        output.warn(f"Not found: {some(list(map(spelt, deletion.missing)), 5)}.")
    if deletion.pending:
        output.warn(f"Pending: {count(len(deletion.pending), 'delete')}. They commit when enough replicas answer.")
    output.exit_if_unsettled(deletion.pending)
