"""`swarmctl sync`."""

from typing import Annotated

import typer

from swarmctl.cli.options import DryRunOption, InventoryOption, JsonOption
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import count, names
from swarmctl.ops.sync import SyncReport, sync_swarm


def sync(
    dry_run: DryRunOption = False,
    deep: Annotated[
        bool, typer.Option("--deep", help="Check every row against its checksum, however long it takes.")
    ] = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Gossip does this by itself. This forces it, mends damaged rows, and says "converged" only when every replica
    holds every write accepted before it began. It is safe on a busy swarm.

    Examples:
        swarmctl sync
        swarmctl sync --dry-run --json
    """
    with output.progress("Syncing") as step:
        report = run_on_swarm(inventory, lambda swarm: sync_swarm(swarm, dry_run, deep, step))
    if as_json:
        output.print_json(report)
    else:
        show_sync(report)
    output.warn_unreachable(report.causes, "Could not sync with")
    output.exit_if_unsettled(report.unreachable)


def show_sync(report: SyncReport) -> None:
    for name, rows in report.damaged.items():
        output.say(f"{name} had {count(rows, 'damaged row')}.", "yellow")
    if report.repaired:
        verb = "Would repair at least" if report.dry_run else "Repaired"
        output.say(f"{verb} {count(report.repaired, 'slot')} on {names(report.repaired_by_replica)}.")
    total = len(report.replicas) + len(report.unreachable)
    if report.converged:
        output.say(f"Converged: every write is on {total} of {count(total, 'replica')}.", "green")
    elif report.unreachable:
        output.say(f"Not converged: only {len(report.replicas)} of {total} replicas could reach each other.", "yellow")
    else:
        output.say("Not converged. Nothing was changed.", "yellow")
