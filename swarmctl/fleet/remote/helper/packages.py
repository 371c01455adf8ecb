"""The distribution's packages that a swarm needs."""

import os
import shutil
import time
from collections.abc import Sequence

from swarmctl.fleet.machine.calls import CallFailed
from swarmctl.fleet.remote.helper.layout import Layout
from swarmctl.fleet.remote.helper.system import run

APT = ("apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300")
LOCK_SECONDS = 300
"""A new server often spends its first minutes updating itself."""

_EXACT_NAMES = ("-o", "APT::Cmd::Pattern-Only=true")
"""Or apt takes an unknown name with a dot or a plus for a regular expression."""
_BY_PROGRAM = {"wg": "wireguard-tools", "wg-quick": "wireguard-tools", "ip": "iproute2"}


def missing() -> list[str]:
    needed = {package for program, package in _BY_PROGRAM.items() if not shutil.which(program)}
    if not (shutil.which("wireguard-go") or _kernel_has_wireguard()):
        needed.add("wireguard-go")
    return sorted(needed)


def missing_of(layout: Layout, names: Sequence[str]) -> list[str]:
    listed = run("dpkg-query", "--show", "--showformat=${db:Status-Status} ${Package},${Provides}\n", check=False)
    installed = (line.removeprefix("installed ") for line in listed.splitlines() if line.startswith("installed "))
    provided = {name.split()[0] for line in installed for name in line.split(",") if name.strip()}
    return [name for name in names if name not in provided]


def install(layout: Layout, names: Sequence[str]) -> None:
    if needed := [*missing(), *(missing_of(layout, names) if names else ())]:
        # needrestart would restart the user's own services.
        os.environ.update(DEBIAN_FRONTEND="noninteractive", NEEDRESTART_SUSPEND="1")
        _update_lists()
        run(*APT, "install", "--yes", "--no-remove", "--no-install-recommends", *_EXACT_NAMES, *needed)


def _update_lists() -> None:
    """One broken source fails the update, and should not keep the packages from being installed."""
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        try:
            run(*APT, "update")
        except CallFailed as failure:
            if "Could not get lock" in str(failure):  # apt's own timeout does not cover this lock
                time.sleep(1)
                continue
        return


def _kernel_has_wireguard() -> bool:
    return os.path.isdir("/sys/module/wireguard") or bool(run("modinfo", "-F", "name", "wireguard", check=False))
