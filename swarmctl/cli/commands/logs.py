"""`swarmctl logs` and `swarmctl audit`."""

import json
import re
import sys
import time
from collections.abc import Sequence
from contextlib import aclosing
from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.completion import complete_agents_and_servers
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import moment, safe
from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.hosts.audit import read_audit
from swarmctl.fleet.inventory.durations import parse_duration
from swarmctl.model.errors import InvalidInput
from swarmctl.ops.inspect.logs import LogLine, LogReader
from swarmctl.ops.targets import Part, select

MAX_LINES = 100_000
LinesOption = Annotated[
    int, typer.Option("--lines", "-n", metavar="N", min=0, max=MAX_LINES, help="How many of the latest to print.")
]
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_STYLES = {"WARNING": "yellow", "ERROR": "red", "CRITICAL": "red"}


def logs(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME]...",
            autocompletion=complete_agents_and_servers,
            help="Groups, agents or servers. Default: all.",
        ),
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on printing lines as they come.")] = False,
    lines: Annotated[
        int | None,
        typer.Option(
            "--lines",
            "-n",
            metavar="N",
            min=0,
            max=MAX_LINES,
            help="How many of the latest. Default: 100, or all with --since.",
        ),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Only the lines of this last stretch, such as 15m.")
    ] = None,
    only: Annotated[Part | None, typer.Option("--only", metavar="PART", help="Only `agents`, or `replicas`.")] = None,
    grep: Annotated[
        str | None, typer.Option("--grep", metavar="REGEX", help="Only lines whose level or text match.")
    ] = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Lines of all servers are merged by time, in UTC. With --follow, --json prints one object a line.

    Examples:
        swarmctl logs -f
        swarmctl logs agent-7 -n 500
        swarmctl logs --since 1h --grep ERROR
        swarmctl logs fsn-2 --only agents --grep 'ERROR|Traceback'
    """
    try:
        pattern = re.compile(grep) if grep else None
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidInput(f"--grep is no regular expression: {error}. Put \\ before brackets.") from None
    seconds = None if since is None else parse_duration(since)
    most = lines if lines is not None else MAX_LINES if since else 100
    causes: dict[str, str] = {}

    def lost(server: str, cause: str) -> None:
        if causes.setdefault(server, cause) is cause:
            output.warn_unreachable({server: cause})

    async def read(swarm: SwarmAccess) -> None:
        chosen = select(swarm.config, targets or (), only)
        width = max(map(len, (*chosen.replicas, *chosen.agents)), default=0)
        reader = LogReader(swarm, chosen, pattern, lost, None if seconds is None else time.time() - seconds)
        past = await reader.last(most)
        if lines is None and len(past) == MAX_LINES:
            output.warn(f"These are only the last {MAX_LINES:,} lines. Name an agent, or a shorter stretch.")
        if as_json and not follow:
            output.print_json({"lines": list(map(_as_json, past)), "unreachable": sorted(causes), "causes": causes})
            return
        _print(past, width, as_json)
        if follow:
            async with aclosing(reader.follow()) as batches:
                async for batch in batches:
                    _print(batch, width, as_json)
        elif not past:
            output.note("No line matches." if pattern or since else "Nothing has been logged yet.")

    run_on_swarm(inventory, read)
    output.exit_if_unsettled(causes)


def audit(lines: LinesOption = 50, inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """Each server keeps its own copy; they are merged.

    Examples:
        swarmctl audit -n 10
    """
    entries, failures = run_on_swarm(inventory, lambda swarm: read_audit(swarm.hosts.values(), lines))
    causes = {server: str(failure) for server, failure in failures.items()}
    if as_json:
        output.print_json({"entries": entries, "unreachable": sorted(causes), "causes": causes})
    else:
        rows = [(moment(entry.time), entry.operator, entry.text) for entry in entries]
        output.show(output.table(["time", "operator", "change"], rows))
    output.warn_unreachable(causes)
    output.exit_if_unsettled(causes)


def _as_json(line: LogLine) -> dict[str, object]:
    return {name: getattr(line, name) for name in ("time", "server", "name", "source", "level", "text")}


def _print(lines: Sequence[LogLine], width: int, as_json: bool) -> None:
    """A line is never wrapped or cut."""
    for line in lines:
        head = f"{line.stamp:24} {line.name:{width}} {line.source:7} "
        text = safe(_COLOURS.sub("", line.text).expandtabs(4))
        text = text if line.level in ("OUT", "") else f"{line.level} {text}"
        if as_json:
            print(json.dumps(_as_json(line)))
        elif sys.stdout.isatty():
            styled = output.styled(head, "dim") + output.styled(text, f"not dim {_STYLES.get(line.level, '')}")
            output.console().print(styled, soft_wrap=True)
        else:
            print(head + text)
    sys.stdout.flush()
