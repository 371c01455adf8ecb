"""Checks a swarm's machines, before the first `up` or at any time after. It changes nothing on them."""

import platform
import shutil

from swarmctl.fleet.hosts.home import state_home
from swarmctl.fleet.hosts.site import Trust
from swarmctl.fleet.inventory import Inventory
from swarmctl.model.encoding.frozen import frozen
from swarmctl.ops.doctor.checks import ORDER, Check, check_disk


@frozen
class Diagnosis:
    healthy: bool
    """No check failed. There may be warnings."""
    checks: list[Check]
    unreachable: list[str]
    causes: dict[str, str]


async def diagnose(inventory: Inventory, trust: Trust | None = None) -> Diagnosis:
    if inventory.is_local:
        checks = _check_this_machine()
    else:
        from swarmctl.ops.doctor.server_checks import check_servers

        checks = await check_servers(inventory, trust)
    checks = sorted(dict.fromkeys(checks), key=lambda check: (ORDER.index(check.name), check.server))
    failed = [check for check in checks if check.state == "failed"]
    causes = {check.server: check.detail for check in failed if check.name == "ssh"}
    return Diagnosis(not failed, checks, list(causes), causes)


def _check_this_machine() -> list[Check]:
    import msgpack

    home = next(folder for folder in (state_home(), *state_home().parents) if folder.exists())
    if msgpack.Packer.__module__ == "msgpack.fallback":
        cure = "Reinstall msgpack from a wheel, and unset MSGPACK_PUREPYTHON."
        packer = Check("msgpack", "local", "warning", "It runs as pure Python, which is much slower.", cure)
    else:
        packer = Check("msgpack", "local", "ok", "C extension")
    python = Check("python", "local", "ok", platform.python_version())
    return [python, check_disk("local", shutil.disk_usage(home).free, state_home()), packer]
