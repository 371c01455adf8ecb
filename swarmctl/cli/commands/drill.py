"""`swarmctl drill partition` and `swarmctl drill heal`."""

from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.completion import complete_servers
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import count, names
from swarmctl.fleet.inventory import load_inventory
from swarmctl.ops.lifecycle import drill


def partition(
    servers: Annotated[
        list[str],
        typer.Argument(metavar="SERVER...", autocompletion=complete_servers, help="The servers on the far side."),
    ],
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """The named servers still reach each other, and agents and this command still reach every replica. It replaces
    an earlier partition, and lasts until "drill heal". Only for local swarms.

    Examples:
        swarmctl drill partition local-3
    """
    drill.require_local(load_inventory(inventory))
    report = run_on_swarm(inventory, lambda swarm: drill.partition(swarm, servers))
    if as_json:
        output.print_json(report)
    else:
        output.say(
            f"Cut off {', '.join(report.cut)}, with {count(len(report.replicas), 'replica')}: {names(report.replicas)}."
        )
        output.note("`swarmctl drill heal` ends the partition.", "dim")


def heal(inventory: InventoryOption = None, as_json: JsonOption = False) -> None:
    """It returns when the replicas see each other again. Pending writes then commit by themselves.

    Examples:
        swarmctl drill heal
    """
    drill.require_local(load_inventory(inventory))
    with output.progress("Waiting for the replicas to find each other"):
        report = run_on_swarm(inventory, drill.heal)
    if as_json:
        output.print_json(report)
    else:
        output.say(f"Reconnected {', '.join(report.was_cut)}." if report.was_cut else "There was no partition.")
    if report.still_apart:
        output.warn(f"Still missing some of their peers: {names(report.still_apart)}. See `swarmctl inspect members`.")
    output.exit_if_unsettled(report.still_apart)
