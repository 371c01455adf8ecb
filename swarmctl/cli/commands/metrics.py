"""`swarmctl metrics`."""

from pathlib import Path
from typing import Annotated

import typer

from swarmctl.cli.options import InventoryOption, JsonOption
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.running import run_on_swarm
from swarmctl.cli.terminal.wording import command, count
from swarmctl.ops.inspect.metrics import swarm_metrics
from swarmctl.ops.inspect.prometheus import write_prometheus_files
from swarmctl.replica.metrics import exposition


def metrics(
    folder: Annotated[
        Path | None,
        typer.Option(
            "--prometheus",
            metavar="FOLDER",
            help="Instead, write what Prometheus needs to scrape the replicas: config, targets, token and alert rules.",
        ),
    ] = None,
    inventory: InventoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """In Prometheus's text format, labelled by replica. One that does not answer has `swarmctl_up` 0, and the exit
    status is then 3.

    Examples:
        swarmctl metrics | grep pending
        swarmctl metrics --prometheus monitoring
    """
    if folder is not None:
        _set_up(folder, inventory, as_json)
        return
    report = run_on_swarm(inventory, swarm_metrics)
    if as_json:
        samples = [sample._asdict() for sample in report.samples]
        output.print_json({"samples": samples, "unreachable": report.unreachable, "causes": report.causes})
    else:
        print(exposition(report.samples), end="", flush=True)
    output.warn_unreachable(report.causes)
    output.exit_if_unsettled(report.unreachable)


def _set_up(folder: Path, inventory: Path | None, as_json: bool) -> None:
    written = run_on_swarm(inventory, lambda swarm: write_prometheus_files(swarm, folder))
    if as_json:
        output.print_json(written)
        return
    names = ", ".join(path.name for path in written.files)
    output.say(f"Wrote {names} in {folder}, for {count(written.targets, 'replica')}.", "green")
    output.say("Run Prometheus on a machine that has replicas, since they listen only on the mesh or on loopback.")
    output.say(f"Run `{command('metrics', '--prometheus', str(folder))}` again when the members or the secret change.")
