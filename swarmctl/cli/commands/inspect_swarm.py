"""`swarmctl inspect members`, `inspect clocks` and `inspect pending`. Replicas that agree share a row."""

import time

from swarmctl.cli.options import InventoryOption, JsonOption
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import count, duration, grouped, names, some
from swarmctl.cli.views.clocks import actor_labels, shortfall
from swarmctl.ops.inspect.swarm import (
    ClocksReport,
    MembersReport,
    PendingReport,
    inspect_clocks,
    inspect_members,
    inspect_pending,
)


def members(inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """A replica silent for 3 s is suspect, and at 10 s dead; one that stopped cleanly has left. Exit status 3 unless
    all see all as alive.

    Examples:
        swarmctl inspect members
    """
    report = run_on_swarm(inventory, inspect_members)
    if as_json:
        output.print_json(report)
    else:
        _show_members(report)
    output.warn_unreachable(report.causes)
    output.exit_if_unsettled(not report.all_alive)


def clocks(inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """A replica's clock says, for each actor, up to which write it holds them all. An actor is one unbroken life of
    a replica's store. --json has every clock in full.

    Examples:
        swarmctl inspect clocks
    """
    report = run_on_swarm(inventory, inspect_clocks)
    if as_json:
        output.print_json(report)
    else:
        _show_clocks(report)
    output.warn_unreachable(report.causes)
    output.exit_if_unsettled(report.unreachable)


def pending(inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """A pending write is durable on its own replica, which retries it until it commits. Exit status 3 if there is any.

    Examples:
        swarmctl inspect pending
    """
    report = run_on_swarm(inventory, inspect_pending)
    if as_json:
        output.print_json(report)
    else:
        _show_pending(report)
    output.warn_unreachable(report.causes)
    output.exit_if_unsettled(report.total or report.unreachable)


def _show_members(report: MembersReport) -> None:
    rows: list[list[object]] = []
    for alike in grouped(report.members, lambda member: (member.server, repr(member.observers))).values():
        start = [names((member.name for member in alike), report.servers), alike[0].server]
        for state, observers in sorted(alike[0].observers.items()):
            everyone = len(observers) == len(report.members)
            shown = output.styled(state, {"alive": "green", "suspect": "yellow"}.get(state, "red"))
            rows.append([*start, shown, f"all {len(observers)}" if everyone else names(observers, report.servers)])
            start = ["", ""]
    output.show(output.table(["replicas", "server", "seen as", "by"], rows))


def _show_clocks(report: ClocksReport) -> None:
    writes = count(sum(report.latest.values()), "write")
    output.say(f"The swarm has taken {writes}, from {count(len(report.latest), 'actor')}.\n")
    labels = actor_labels(report.latest)
    rows = []
    for alike in grouped(
        sorted(report.replicas, key=lambda r: r.behind), lambda r: frozenset(r.clock.items())
    ).values():
        lacks = shortfall(alike[0].clock, report.latest, labels) or output.styled("nothing", "green")
        lag = duration(max(replica.lag_seconds for replica in alike))
        rows.append((names((replica.name for replica in alike), report.servers), alike[0].behind, lag, lacks))
    output.show(output.table(["replicas", ">behind", ">lag", "lacks (has/latest)"], rows))


def _show_pending(report: PendingReport) -> None:
    if not report.total:
        output.say("No write is pending" + " on the replicas that answered" * bool(report.unreachable) + ".")
        return
    output.say(f"Pending: {count(report.total, 'write')}. Each commits by itself when enough replicas answer.\n")
    rows = [
        (
            replica,
            sum(run.writes for run in runs),
            wanted,
            duration(time.time() - min(run.since for run in runs)),
            some(list(dict.fromkeys(key for run in runs for key in run.keys)), 3),
        )
        for (replica, wanted), runs in grouped(report.pending, lambda run: (run.replica, run.copies_wanted)).items()
    ]
    output.show(output.table(["replica", ">writes", ">copies wanted", ">oldest", "keys"], rows))
