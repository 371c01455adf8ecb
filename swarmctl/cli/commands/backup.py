"""`swarmctl backup`, `restore`, `backups list` and `backups fetch`."""

from pathlib import Path
from typing import Annotated

import typer

from swarmctl.cli.options import DryRunOption, InventoryOption, JsonOption, OverwriteOption
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.running import run, run_on_swarm
from swarmctl.cli.terminal.wording import count, moment, names, size
from swarmctl.model.errors import InvalidInput
from swarmctl.ops.backup.checking import BackupReport, verify_backup
from swarmctl.ops.backup.fetching import fetch_backup, list_backups
from swarmctl.ops.backup.restoring import restore_backup
from swarmctl.ops.backup.taking import back_up

FileArgument = Annotated[Path, typer.Argument(metavar="FILE", help="The backup file.")]


def backup(
    file: FileArgument,
    overwrite: OverwriteOption = False,
    verify: Annotated[bool, typer.Option("--verify-only", help="Only check an existing FILE. Needs no swarm.")] = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """It holds every write accepted before it began, and agents go on writing meanwhile. If a replica is away, the
    file is still written, without the writes that only that replica has, and the exit status is 3.

    Examples:
        swarmctl backup monday.backup
        swarmctl backup monday.backup --verify-only
    """
    if str(file) == "-":
        raise InvalidInput("A backup is read back to verify it, so it can't go through a pipe. Name a file.")
    with output.progress("Verifying" if verify else "Backing up") as step:
        if verify:
            report = run(verify_backup(file, step))
        else:
            report = run_on_swarm(inventory, lambda swarm: back_up(swarm, file, overwrite, step))
    if as_json:
        output.print_json(report)
    else:
        what = _contents(report)
        output.say(f"{file} is whole: {what}." if verify else f"Wrote and verified {file}: {what}.", "green")
    if not report.point_in_time:
        output.warn("An earlier swarmctl took it, and it has only some of the writes that were made meanwhile.")
    if verify:
        if report.unreachable:
            output.warn(f"It was taken without {names(report.unreachable)}.")
    else:
        output.warn_unreachable(report.causes, "It lacks any writes that are only on")
        output.exit_if_unsettled(report.unreachable)


def restore(
    file: FileArgument, dry_run: DryRunOption = False, inventory: InventoryOption = None, as_json: JsonOption = False
) -> None:
    """The swarm must be up and never written to. It may have any name and size, and be local or on servers. The file
    is verified before anything is loaded. If a restore is interrupted, run it again.

    Examples:
        swarmctl restore monday.backup -i copy.yaml
        swarmctl restore monday.backup --dry-run
    """
    with output.progress("Restoring") as step:
        report = run_on_swarm(inventory, lambda swarm: restore_backup(swarm, file, dry_run, step))
    what = f"{report.swarm} as of {moment(report.time)} ({count(report.slots, 'slot')})"
    if as_json:
        output.print_json(report)
    elif dry_run:
        output.say(f"Would restore {what}. The file is whole, and the swarm can take it.")
    else:
        output.say(f"Restored {what} on {count(len(report.replicas), 'replica')}.", "green")
    if report.missing_rules:
        output.warn(
            f"The summaries of {', '.join(report.missing_rules)} are kept, but show only under the rollup rules that "
            "made them. Copy `rollups` from the old inventory, and run `swarmctl up`."
        )
    output.warn_unreachable(report.causes, "Gossip has yet to bring it to")
    output.exit_if_unsettled(report.unreachable)


def list_(inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """`backups` in the inventory sets how often each server takes one, and how many it keeps.

    Examples:
        swarmctl backups list
    """
    listing = run_on_swarm(inventory, list_backups)
    if as_json:
        output.print_json(listing)
    elif listing.backups:
        rows = [(each.name, moment(each.time), size(each.size_bytes)) for each in listing.backups]
        output.show(output.table(["backup", "taken", ">size"], rows))
    elif listing.scheduled:
        output.say("No backup has been taken yet. The first comes within minutes of the first write.")
    if not listing.scheduled:
        output.note("None is scheduled. Add `backups: {every: 1d, keep: 7}` to the inventory, and run `swarmctl up`.")
    output.warn_unreachable(listing.causes)
    output.exit_if_unsettled(listing.unreachable)


def fetch(
    file: FileArgument,
    name: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="BACKUP", help="One that `backups list` names, or a server. Default: the newest."
        ),
    ] = None,
    overwrite: OverwriteOption = False,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """It is verified on arrival, and `swarmctl restore` takes it. No replica needs to be up.

    Examples:
        swarmctl backups fetch latest.backup
        swarmctl backups fetch monday.backup --from fsn-2/41
    """
    with output.progress("Fetching") as step:
        report = run_on_swarm(inventory, lambda swarm: fetch_backup(swarm, name, file, overwrite, step))
    if as_json:
        output.print_json(report)
    else:
        output.say(f"Fetched and verified {file}: {_contents(report)}.", "green")
    if report.unreachable:
        output.warn(f"It was taken without {names(report.unreachable)}.")
    output.warn_unreachable(report.causes, "There may be a newer one on")
    output.exit_if_unsettled(report.causes)


def _contents(report: BackupReport) -> str:
    return f"{report.swarm} as of {moment(report.time)} ({count(report.slots, 'slot')}, {size(report.size_bytes)})"
