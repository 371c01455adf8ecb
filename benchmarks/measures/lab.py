"""`up` with nothing to do, on the lab's three servers."""

import asyncio
import json
import shlex
import shutil
import sys
from pathlib import Path

from benchmarks.failures import Failed, Missing, check_totals
from benchmarks.load import WRITERS
from benchmarks.processes import SWARMCTL, program, run, timed
from benchmarks.results import Row, at_most
from benchmarks.session import Sample, Session
from swarmctl.fleet.remote.helper.layout import UNITS, Layout
from tests.lab.hosts import Lab, temporary_lab, why_no_lab
from tests.lab.image import operator_cache

_LAYOUT = Layout("bench")
_PYINFRA_CURE = "Run `pipx install pyinfra`. It holds paramiko back, so keep it out of swarmctl's environment."
_AT_ONCE = 'for host; do {ssh} "$host" echo here & done; wait'
_ASYNCSSH = """\
import asyncio, sys, asyncssh

async def visit(host):
    async with asyncssh.connect(host, config=sys.argv[1]) as connection:
        print((await connection.run("echo here", check=True)).stdout, end="")

async def main():
    await asyncio.gather(*map(visit, sys.argv[2:]))

asyncio.run(main())
"""


async def idle_up(session: Session) -> list[Row]:
    if reason := why_no_lab():
        raise Missing(f"There is no figure for `up`: {reason}.")
    await asyncio.to_thread(operator_cache)  # it runs a loop of its own, once
    with temporary_lab() as lab:
        hosts, config, inventory = list(lab.hosts), lab.ssh / "config", lab.home / "swarm.yaml"
        servers = {name: name for name in hosts}
        inventory.write_text(json.dumps({"name": _LAYOUT.swarm, "servers": servers, "agents": {"count": WRITERS}}))
        (lab.ssh / "known_hosts").write_text("".join(f"{h.address} {h.host_key}\n" for h in lab.hosts.values()))
        up = lab.as_operator(*SWARMCTL, "up", "--json", "-i", inventory)
        run(*up)

        async def ours() -> Sample:
            milliseconds, output = timed(*up)
            if changes := json.loads(output)["changes"]:
                raise Failed(f"`up` made {len(changes)} changes. Was the code edited meanwhile? First: {changes[0]}")
            return {"ms": milliseconds}

        async def visit(*command: object) -> Sample:
            milliseconds, output = timed(*lab.as_operator(*command, *hosts))
            check_totals("the hosts that answered", len(hosts), {"SSH": output.count("here")})
            return {"ms": milliseconds}

        peers = {
            "`ssh` to each host at once": lambda: visit("sh", "-c", _AT_ONCE.format(ssh=_ssh(config)), "-"),
            "asyncssh to each host at once": lambda: visit(sys.executable, "-c", _ASYNCSSH, config),
            "pyinfra": lambda: _pyinfra(lab, inventory),
        }
        series = await session.interleave({"up": ours, **peers})
    label = "`up` with nothing to do, 50 replicas"
    return [
        Row(label, "ms", series["up"]["ms"], peer, series[peer]["ms"], at_most(0.5 if peer == "pyinfra" else 2))
        for peer in peers
    ]


def _ssh(config: Path) -> str:
    return shlex.join(["ssh", "-n", "-o", "BatchMode=yes", "-F", str(config)])


async def _pyinfra(lab: Lab, inventory: Path) -> Sample:
    pyinfra, folder = program("pyinfra", _PYINFRA_CURE), lab.home / "pyinfra"
    command = lab.as_operator(pyinfra, "--yes", "--json", "inventory.py", "deploy.py")
    if not folder.exists():
        _describe_for_pyinfra(lab, inventory, folder)
        run(*command, cwd=folder)  # uploads the archive of the code
    milliseconds, output = timed(*command, cwd=folder)
    totals = json.loads(output)["results"]["totals"]
    if totals["success"] or totals["error"] or not totals["no_change"]:
        raise Failed(f"pyinfra should have found everything in place: {totals}")
    return {"ms": milliseconds}


def _describe_for_pyinfra(lab: Lab, inventory: Path, folder: Path) -> None:
    """Copy what `up` left on each host, as the state for pyinfra to insist on."""
    layout, hosts = _LAYOUT, []
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("pyinfra_deploy.py"), folder / "deploy.py")
    run("tar", "czf", folder / "code.tar.gz", "--exclude=__pycache__", "swarmctl")
    replicas = json.loads(run(*lab.as_operator(*SWARMCTL, "status", "--json", "-i", inventory)))["replicas"]
    for name, host in lab.hosts.items():
        paths = [*host.sh(f"find {layout.config} -type f").split(), str(layout.mesh_config)]
        copies = {}
        for path in [*paths, *(str(UNITS / unit) for unit in layout.unit_files)]:
            copies[path] = f"{name}-{len(copies)}"
            (folder / copies[path]).write_text(host.sh(f"cat {path}; echo .").removesuffix("."))
        units = [layout.replica_unit(replica["name"]) for replica in replicas if replica["server"] == name]
        facts = {
            "account": layout.user,
            "folders": [str(layout.config), str(layout.data), str(layout.releases)],
            "copies": copies | {"/opt/code.tar.gz": "code.tar.gz"},
            "units": [layout.mesh_unit, *units],
            "ssh_key": str(lab.ssh / "id"),
            "ssh_config_file": str(lab.ssh / "config"),
        }
        hosts.append((name, facts))
    (folder / "inventory.py").write_text(f"servers = {hosts!r}\n")
