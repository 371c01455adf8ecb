"""`swarmctl rollup`."""

from collections import Counter
from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption, as_key
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import brief, count, duration, grouped, moment, safe
from swarmctl.fleet.inventory.durations import parse_duration
from swarmctl.model.keys.rollup import SummaryRow
from swarmctl.ops.keys.rollup import RollupReport, roll_up


def rollup(
    key: Annotated[
        str | None, typer.Argument(metavar="[KEY]", callback=as_key, help="One log. Default: all of them.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Print only the windows of this last stretch, such as 24h.")
    ] = None,
    all_rules: Annotated[bool, typer.Option("--all", "-a", help="Also print what earlier rules summarised.")] = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """The inventory's rollup rules say how; a log without a rule gets a count per hour. Entries past a rule's "keep"
    are pruned. However often this runs, each entry counts once.

    Examples:
        swarmctl rollup
        swarmctl rollup events/llm --since 24h --json
    """
    seconds = None if since is None else parse_duration(since)
    with output.progress("Rolling up") as step:
        report = run_on_swarm(inventory, lambda swarm: roll_up(swarm, key, seconds, all_rules, step))
    if as_json:
        output.print_json(report)
    else:
        show_rollup(report)
    output.warn_unreachable(report.causes, "Not counted yet: entries held only by")
    output.exit_if_unsettled(report.unreachable)


def show_rollup(report: RollupReport) -> None:
    if not report.logs:
        output.say("There are no logs. `swarmctl append KEY VALUE` starts one.")
    for number, log in enumerate(report.logs):
        if number:
            output.say()
        if not log.rows:
            output.say(f"{safe(log.key)}: no entries in this period")
        for rows in grouped(log.rows, lambda row: row.rule).values():
            entries = count(sum(row.count for row in rows), "entry", "entries")
            output.say(f"{safe(log.key)}: {entries}, in windows of {duration(rows[0].seconds)}", "bold")
            _show_rows(rows)
            for field, skipped in sum((Counter(row.skipped) for row in rows), Counter[str]()).items():
                lacking = count(skipped, "entry", "entries")
                output.say(f"Skipped: {safe(field)} is missing, or no number, in {lacking}.", "yellow")


def _show_rows(rows: list[SummaryRow]) -> None:
    """Further measures go on lines of their own, so that the table is no wider for having many."""
    groups = list(dict.fromkeys(field for row in rows for field in row.group))
    measured = any(row.measures for row in rows)
    lines: list[list[object]] = []
    for row in rows:
        start = [moment(row.window), *(_label(row.group.get(field)) for field in groups), row.count]
        if not row.measures:
            lines.append(start)
        for field, measure in row.measures.items():
            lines.append([*start, field, *map(_figure, (measure.sum, measure.min, measure.max))])
            start = [""] * len(start)
    headers = ["window", *groups, ">count", *(["measure", ">sum", ">min", ">max"] if measured else [])]
    output.show(output.table(headers, lines))


def _label(value: object) -> object:
    return value if value is None or isinstance(value, str) else brief(value, 30)


def _figure(number: float) -> str:
    return f"{number:,}" if isinstance(number, int) else f"{number:,.10g}"
