"""Makes sure that a server is dead before it is dropped undrained. That we can't log in does not show it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection

from swarmctl.fleet.hosts.replicas import Replicas
from swarmctl.fleet.hosts.site import Site
from swarmctl.fleet.observe.survey import FleetSurvey
from swarmctl.model.errors import InvalidInput, Unavailable

SILENCE_SECONDS = 5.0
"""Replicas go on calling a peer alive for three seconds after its last word."""


async def check_dead(site: Site, survey: FleetSurvey, abandon: Collection[str]) -> None:
    config = survey.deployment.config
    if config is None:
        return
    gone = survey.gone | survey.replaced.keys()
    doubtful = sorted(gone - set(abandon))
    if not doubtful:
        return

    def refuse(server: str, sign: str) -> InvalidInput:
        cause = f" {survey.failures[server]}" if server in survey.failures else ""
        return InvalidInput(
            f"{server} can't be drained, {sign}.{cause}\n"
            f"Nothing was changed. Get it back within reach, or pass --abandon {server} to lose what only it holds."
        )

    for server in doubtful:
        if server in survey.failures and not isinstance(survey.failures[server], Unavailable):
            raise refuse(server, "but it does not seem to be dead")
        if server in config.by_server and config.by_server.keys() <= gone:
            raise refuse(server, "and no other server has a replica, so the swarm would start again empty")
    if not survey.deployment.secrets:
        return
    hosts = {name: site.host(server) for name, server in survey.servers.items() if name not in gone}
    witnesses = [member.name for member in config.members if member.server in hosts]
    deadline = time.monotonic() + SILENCE_SECONDS
    async with Replicas(hosts, config, survey.deployment.secrets[0]) as replicas:
        while True:
            asked = await replicas.ask_all(lambda admin: admin.status(), witnesses)
            if asked.outdated:
                raise refuse(doubtful[0], "and the others' older version can't be asked whether it is dead")
            statuses = asked.answers.values()
            heard = {member.server for status in statuses for member in status.members if member.state == "alive"}
            if heard.isdisjoint(doubtful):
                return
            if time.monotonic() > deadline:
                raise refuse(min(heard.intersection(doubtful)), "but the other servers still hear its replicas")
            await asyncio.sleep(0.5)
