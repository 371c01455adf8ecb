"""`swarmctl doctor`."""

from collections.abc import Iterable

from swarmctl.cli.options import InventoryOption, JsonOption
from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.host_keys import AcceptHostKeysOption, asking_for_trust
from swarmctl.cli.terminal.running import run
from swarmctl.cli.terminal.wording import count, names
from swarmctl.fleet.inventory import load_inventory
from swarmctl.ops.doctor.checks import Check
from swarmctl.ops.doctor.run import Diagnosis, diagnose

STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


def doctor(
    accept_host_keys: AcceptHostKeysOption = False, inventory: InventoryOption = None, as_json: JsonOption = False
) -> None:
    """It checks SSH, sudo, Python, the UDP port, handshakes, path MTU, clock skew and disk, and changes nothing on
    the servers. It works before the first `up`, too. The exit status is 3 if a check fails.

    Examples:
        swarmctl doctor
        swarmctl doctor --accept-host-keys --json
    """
    diagnosis = run(diagnose(load_inventory(inventory), asking_for_trust(accept_host_keys)))
    if as_json:
        output.print_json(diagnosis)
    else:
        _show(diagnosis)
    output.exit_if_unsettled(not diagnosis.healthy)


def _show(diagnosis: Diagnosis) -> None:
    rows = []
    for check, servers in _alike(diagnosis.checks):
        finding = output.styled(check.detail, "")
        if check.cure:
            finding.append("\n").append(output.styled(check.cure, "bold"))
        rows.append((output.styled(check.state, STYLES[check.state]), check.name, names(servers), finding))
    output.show(output.table(["", "check", "servers", "finding"], rows))
    output.say()
    failed, warned = ({c.name for c in diagnosis.checks if c.state == state} for state in ("failed", "warning"))
    if failed:
        output.say(f"{count(len(failed), 'check')} failed.", "red")
    else:
        output.say(f"No check failed; {count(len(warned), 'warning')}." if warned else "All is well.", "green")


def _alike(checks: Iterable[Check]) -> Iterable[tuple[Check, list[str]]]:
    """One row for the servers with the same finding."""
    groups: dict[tuple[str, str], tuple[Check, list[str]]] = {}
    for check in checks:
        groups.setdefault((check.name, check.detail), (check, []))[1].append(check.server)
    return groups.values()
