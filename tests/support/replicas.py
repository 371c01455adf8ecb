"""Real replica processes with none of the operator's code, so that their tests run on the servers' Python too."""

import asyncio
import json
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.client.asynchronous import AsyncSwarm
from swarmctl.client.blocking import Swarm
from swarmctl.client.transport.endpoint import Endpoint
from swarmctl.model.errors import Unavailable
from swarmctl.model.swarm.config import Member, Quorum, SwarmConfig
from swarmctl.replica.settings import read_settings
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]


class Replicas:
    """Replicas a, b and c on servers of the same names. Each serves two agents: "a1" and "a2", and so on."""

    names = ("a", "b", "c")

    def __init__(self, folder, rollups=()):
        self.folder = folder
        self._processes = {}
        self._clients = []
        self.environments = {}
        """By replica, the variables that it is started with besides ours."""
        ports = _free_ports(len(self.names))
        members = [
            Member(n, n, "127.0.0.1", port, (f"{n}1", f"{n}2")) for n, port in zip(self.names, ports, strict=True)
        ]
        config = SwarmConfig(os.urandom(8).hex(), "bare", 1, tuple(members), Quorum(2, timeout=4.0), tuple(rollups))
        (folder / "config.json").write_text(config.to_json())
        (folder / "secret").write_text(os.urandom(32).hex())

    def __enter__(self):
        try:
            self.start(*self.names)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for client in self._clients:
            client.close()
        self.stop(*self._processes)

    def endpoint(self, agent):
        settings = read_settings(self.folder)
        member = settings.config.by_agent[agent]
        return Endpoint(member.host, member.port, settings.config.swarm_id, member.name, settings.secrets[0])

    def start(self, *names):
        folders = ["--config", self.folder, "--data", self.folder / "data", "--runtime", self.folder / "run"]
        for name in names:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", "swarmctl.replica", *folders, name],
                cwd=ROOT,
                env={**os.environ, **self.environments.get(name, {})},
            )
        self._wait_until_whole()

    def stop(self, *names, how=signal.SIGKILL):
        for name in names:
            process = self._processes.pop(name)
            process.send_signal(how)
            process.wait(30)

    def cut(self, *servers):
        (self.folder / "cut.new").write_text(json.dumps(servers))
        (self.folder / "cut.new").replace(self.folder / "cut.json")
        for name in self._processes:
            self.admin(name, "reload")

    def heal(self):
        self.cut()
        self._wait_until_whole()

    def sync(self):
        for name, peer in (("a", "b"), ("a", "c"), ("b", "a"), ("c", "a")):
            self.admin(name, "reconcile", peer)

    def connect(self, agent, timeout=30.0):
        self._clients.append(Swarm(agent, lambda: self.endpoint(agent), timeout))
        return self._clients[-1]

    def connect_async(self, agent, timeout=30.0):
        return AsyncSwarm(agent, lambda: self.endpoint(agent), timeout)

    def admin(self, name, method, *arguments):
        async def call():
            async with ReplicaAdmin(self.endpoint(f"{name}1"), timeout=30) as admin:
                return await getattr(admin, method)(*arguments)

        return asyncio.run(call())

    def _wait_until_whole(self):
        def is_whole(name):
            try:
                status = self.admin(name, "status")
            except Unavailable:
                return False
            running = [member for member in status.members if member.name in self._processes]
            return status.synced and all(member.state == "alive" for member in running)

        wait_for(lambda: all(map(is_whole, self._processes)), "the replicas to see each other")


def _free_ports(count):
    """Below the range from which the kernel picks, so that no outgoing connection takes one meanwhile."""
    ports = set()
    while len(ports) < count:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(10_000, 20_000)))
            except OSError:
                continue
            ports.add(port)
    return sorted(ports)
