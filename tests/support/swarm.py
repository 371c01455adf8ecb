"""A real local swarm, and the means to meddle with it."""

import asyncio
import os
import signal as signals
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cache
from unittest.mock import patch

import yaml

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.client.blocking import Swarm
from swarmctl.client.transport.endpoint import Endpoint
from swarmctl.fleet.access import open_swarm
from swarmctl.fleet.hosts.code import copy_release, release_id
from swarmctl.fleet.inventory import load_inventory
from swarmctl.fleet.local.daemons import holder_of
from swarmctl.fleet.local.machine import LocalMachine
from swarmctl.fleet.observe.deployment import read_deployment
from swarmctl.ops.lifecycle.down import down
from swarmctl.ops.lifecycle.drill import heal
from swarmctl.ops.lifecycle.up import up
from tests.support.cli import Cli
from tests.support.forks import Forks
from tests.support.waiting import is_running, wait_for


class LocalSwarm:
    def __init__(self, folder, home, name):
        self.name, self.home, self.path = name, home, folder / "swarm.yaml"
        self.cli = Cli(folder, {"SWARMCTL_HOME": str(home), "SWARMCTL_INVENTORY": str(self.path)})
        self._fields = {"name": name}
        self._clients = []

    def edit(self, **fields):
        """Rewrite the inventory. `agents` may be a count; `servers` a count or names; None removes a field."""
        if isinstance(agents := fields.get("agents"), int):
            fields["agents"] = {**self._fields.get("agents", {}), "count": agents}
        if isinstance(fields.get("servers"), int):
            fields["servers"] = [f"s{number}" for number in range(1, fields["servers"] + 1)]
        if isinstance(fields.get("servers"), list | tuple):
            fields["servers"] = dict.fromkeys(fields["servers"], "local")
        self._fields = {name: value for name, value in {**self._fields, **fields}.items() if value is not None}
        self.path.write_text(yaml.safe_dump(self._fields, sort_keys=False))

    def link_release(self, shared):
        """`up` would copy a thousand files for this swarm. That and deleting them take half of its setting up."""
        copy_release(release := shared / release_id())
        (folder := self.home / "swarms" / self.name).mkdir(mode=0o700, parents=True, exist_ok=True)
        (own := folder / "releases" / release.name).mkdir(parents=True, exist_ok=True)
        for package in release.iterdir():
            with suppress(FileExistsError):
                (own / package.name).symlink_to(package)

    def up(self, **options):
        """As `swarmctl up --yes`, in this process and with forks for replicas, which is quicker."""
        with self._at_home(), patch.object(LocalMachine, "_run_module", _run_module):
            return asyncio.run(up(self.inventory, **{"confirm": lambda changes: True, **options}))

    def down(self, purge=False):
        with self._at_home():
            return asyncio.run(down(self.inventory, purge=purge, confirm=lambda changes: True))

    def json(self, *arguments, **options):
        return self.cli(*arguments, "--json", **options).json

    @property
    def inventory(self):
        return load_inventory(self.path)

    @property
    def config(self):
        return self._deployment().config

    @property
    def agents(self):
        return sorted(self.config.by_agent, key=lambda name: (len(name), name))

    def endpoint(self, name):
        deployment = self._deployment()
        member = _member(deployment.config, name)
        return Endpoint(member.host, member.port, deployment.config.swarm_id, member.name, deployment.secrets[0])

    def connect(self, agent="agent-1", timeout=30):
        self._clients.append(Swarm(agent, lambda: self.endpoint(agent), timeout=timeout))
        return self._clients[-1]

    def admin(self, name, method, /, *arguments, **options):
        async def call():
            async with ReplicaAdmin(self.endpoint(name), timeout=30) as admin:
                return await getattr(admin, method)(*arguments, **options)

        return asyncio.run(call())

    @asynccontextmanager
    async def open(self):
        with self._at_home():
            async with open_swarm(self.inventory) as swarm:
                yield swarm

    def cut(self, *servers):
        async def set_cut():
            async with self.open() as swarm:
                await swarm.set_cut(servers)

        asyncio.run(set_cut())

    def heal(self):
        """As `swarmctl drill heal`, which waits for the replicas to see each other. `cut()` does not."""

        async def reunite():
            async with self.open() as swarm:
                return await heal(swarm)

        asyncio.run(reunite())

    def pid(self, name):
        return holder_of(self.data_dir(name) / "lock")

    def kill(self, *names, signal=signals.SIGKILL):
        pids = [self.pid(name) for name in names]
        for pid in pids:
            os.kill(pid, signal)
        if signal in (signals.SIGKILL, signals.SIGTERM):
            wait_for(lambda: not any(map(is_running, pids)) and not any(map(self.pid, names)), f"{names} to die")

    def server_dir(self, server):
        return self.home / "swarms" / self.name / "servers" / server

    def config_dir(self, name):
        return self.server_dir(self._server(name)) / "config"

    def data_dir(self, name):
        """The replica's own folder."""
        member = _member(self.config, name)
        return self.server_dir(member.server) / "data" / member.name

    def runtime_dir(self, name):
        return self.home / "run" / self.name / self._server(name)

    def store(self, name):
        return self.data_dir(name) / "store.sqlite3"

    def close(self):
        while self._clients:
            self._clients.pop().close()
        self.cli.close()

    def _server(self, name):
        config = self.config
        return name if name in config.by_server else _member(config, name).server

    def _deployment(self):
        files = {}
        for path in self.server_dir("").glob("*/config/[!.]*"):
            with suppress(FileNotFoundError):
                files.setdefault(path.parts[-3], {})[path.name] = path.read_text()
        return read_deployment(files)

    @contextmanager
    def _at_home(self):
        with patch.dict(os.environ, SWARMCTL_HOME=str(self.home)):
            yield


def _run_module(machine, release, module, *arguments, real=LocalMachine._run_module):
    """Only a release that `link_release` made outlasts its swarm, and is worth loading ahead."""
    if module != "swarmctl.replica" or not (package := release / "swarmctl").is_symlink():
        return real(machine, release, module, *arguments)
    forks = _forks_of(package.resolve().parent)
    done = forks.run(["-m", module, *arguments], env=dict(os.environ), cwd=release, timeout=120)
    return done.returncode, done.stdout + done.stderr


@cache
def _forks_of(release):
    loading = f"import sys; sys.path.insert(0, {str(release)!r}); import swarmctl.replica.launch"
    return Forks(f"{loading}, swarmctl.replica.contention.store", [sys.executable, "-E", "-X", "utf8"])


def _member(config, name):
    return config.by_name.get(name) or config.by_agent[name]
