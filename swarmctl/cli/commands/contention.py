"""`swarmctl contention-report`."""

import math
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption
from swarmctl.cli.terminal import exits, output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.contention.findings import ENOUGH, WEEK, ContentionReport
from swarmctl.model.errors import InvalidInput


def contention_report(
    more_files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="More logs, after the one given with --from.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="How far back to look, or an ISO date. Default: 7d, and all of a --from log."
        ),
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, max=1000, help="How many keys to show in each list.")] = 10,
    group: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only the keys that this group of agents wrote.")
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--from",
            metavar="FILE",
            help="Read PostgreSQL's log, or an application's in JSON, logfmt or CSV; - is stdin.",
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ROLE=NAME",
            help="Where the log has time, key, writer, event or duration_ms: a name or a.dotted.path.",
        ),
    ] = None,
    event: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WORD=EVENT",
            help="What a word in the log means: write, retry, conflict, wait, deadlock, busy or ignore.",
        ),
    ] = None,
    time_format: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="How the log writes times, such as '%d/%m/%Y %H:%M:%S'.")
    ] = None,
    timezone: Annotated[
        str | None,
        typer.Option(
            metavar="ZONE", help="The log's zone, such as Asia/Kolkata, if it is not UTC and it does not say."
        ),
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a self-contained page, with heat maps.")
    ] = None,
    fail_above: Annotated[
        str | None,
        typer.Option(
            metavar="RATE",
            help=f"Exit 1 if a key with {ENOUGH} or more collisions has more than this many per write, such as 0.2; "
            "exit 2 if the log can't tell.",
        ),
    ] = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """A conflict is a write that a concurrent one overtook; a retry is a conditional write that was refused. Both are
    collisions. Each key comes with advice, and keys that are merely busy are listed apart.

    With --from it needs no swarm, and predicts what 2, 4, 8, 16 or one shard per writer would do.

    Examples:
        swarmctl contention-report
        swarmctl contention-report --since 1h --html report.html
        swarmctl contention-report --fail-above 0.2 --json
        swarmctl contention-report --from /var/log/postgresql/postgresql-15-main.log
        swarmctl contention-report --from monday.jsonl.gz tuesday.jsonl.gz
        swarmctl contention-report --from writes.csv --column key=row_id --event ok=write
    """
    if not files and (more_files or column or event or time_format or timezone):
        what = (
            f"{more_files[0]!r} is no option"
            if more_files
            else "--column, --event, --time-format and --timezone describe a log"
        )
        raise InvalidInput(f"{what}. To read another store's log, pass --from FILE.")
    if files and group:
        raise InvalidInput("--group is for a swarm's own report. Leave out either it or --from.")
    limit = None if fail_above is None else _rate(fail_above)
    start = None if since is None else start_of(since)
    paths = [*(files or ()), *(more_files or ())]
    if html:
        _check_page_path(html, paths)
    with output.progress("Reading the logs") as step:
        if paths:
            from swarmctl.contention.imported.report import report_on_files

            report = report_on_files(
                paths,
                top=top,
                since=start,
                columns=column or (),
                events=event or (),
                time_format=time_format,
                timezone=timezone,
                with_rivals=bool(html),
                progress=step,
            )
        else:
            from swarmctl.ops.inspect.contention import report_on_swarm

            begin = time.time() - WEEK if start is None else start
            named = str(inventory) if inventory else None
            report = run_on_swarm(
                inventory,
                lambda swarm: report_on_swarm(swarm, begin, top, group=group, inventory=named, with_rivals=bool(html)),
            )
    _print(report, as_json)
    if html:
        from swarmctl.cli.views.contention_page import render_page

        html.write_text(render_page(report), encoding="utf-8")
        output.note(f"Wrote {html}.")
    output.warn_unreachable(report.causes)
    if limit is not None and report.exceeds(limit):
        output.warn(
            f"{report.worst_key} has {report.worst_collisions_per_write:.3g} collisions per write: over {limit:g}."
        )
        raise typer.Exit(exits.FAILED)
    output.exit_if_unsettled(report.unreachable)


def _print(report: ContentionReport, as_json: bool) -> None:
    if as_json:
        output.print_json({name: value for name, value in vars(report).items() if not name.startswith("rivals")})
    else:
        from swarmctl.cli.views.contention_view import show_report

        show_report(report)
    if report.bad_line_count:
        from swarmctl.cli.views.contention_text import bad_line_lines

        output.warn("\n".join(bad_line_lines(report)))


def _rate(text: str) -> float:
    try:
        rate = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        rate = math.nan
    if not rate >= 0:
        raise InvalidInput(f"--fail-above {text} is no rate. Give collisions per write, such as 0.2 or 20%.")
    return rate


def start_of(since: str) -> float:
    from swarmctl.fleet.inventory.durations import parse_duration

    try:
        moment = datetime.fromisoformat(since)
    except ValueError:
        return time.time() - parse_duration(since)
    # UTC unless it says otherwise, like every time that swarmctl prints.
    return moment.timestamp() if moment.tzinfo else (moment - datetime(1970, 1, 1)).total_seconds()


def _check_page_path(page: Path, logs: list[str]) -> None:
    """Before the work, which can be long."""
    if page.is_dir() or not page.parent.is_dir():
        raise InvalidInput(f"--html {page} must name a file in a folder that exists.")
    if page.exists() and any(Path(log).exists() and page.samefile(log) for log in logs):
        raise InvalidInput(f"--html {page} would overwrite a log that is being read. Choose another name.")
