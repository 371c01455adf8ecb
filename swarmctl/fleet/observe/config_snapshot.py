"""The configuration folders of a swarm's servers, at one moment. It is all that most commands need."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable, Mapping
from dataclasses import field

from swarmctl.fleet.hosts.concurrency import attempt_each
from swarmctl.fleet.hosts.host import Host
from swarmctl.fleet.hosts.site import Site
from swarmctl.fleet.inventory.records import Inventory, Server
from swarmctl.fleet.observe.deployment import Files, read_deployment
from swarmctl.fleet.observe.survey import never_started, unlisted_servers
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import SwarmError, Unavailable
from swarmctl.model.swarm.config import SwarmConfig

GRACE_SECONDS = 0.5
"""Once enough servers have answered, the others get as long again, and at least this."""


@frozen
class ConfigSnapshot:
    config: SwarmConfig
    secret: str = field(repr=False)
    cut: tuple[str, ...]
    hosts: Mapping[str, Host]
    files: Mapping[str, Files] = field(repr=False)
    failures: Mapping[str, SwarmError]
    """A host in neither of these two has not answered yet. Whoever needs it waits for it then."""


async def take_snapshot(site: Site, inventory: Inventory) -> ConfigSnapshot:
    hosts: dict[str, Host] = {}
    files: dict[str, Files] = {}
    failures: dict[str, SwarmError] = {}

    async def read_one(name: str) -> None:
        found, failed = await attempt_each([name], lambda _: hosts[name].read_files())
        files.update(found)
        failures.update(failed)

    async def read(servers: Iterable[Server]) -> None:
        more, began = {server.name: site.host(server) for server in servers}, time.monotonic()
        hosts.update(more)
        pending = set(tasks := [asyncio.create_task(read_one(name)) for name in more])
        try:
            while pending and not _show_the_newest(files):
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            if pending:
                _, pending = await asyncio.wait(pending, timeout=max(GRACE_SECONDS, time.monotonic() - began))
        finally:
            for task in pending:
                task.cancel()
        await asyncio.gather(*(task for task in tasks if task not in pending))

    await read(inventory.servers)
    await read(unlisted_servers(site, inventory, read_deployment(files)).values())
    deployment = read_deployment(files)
    if deployment.config is None:
        raise next((failures[name] for name in hosts if name in failures), never_started(inventory))
    if not deployment.secrets:
        raise Unavailable(f"No server holds the secret of {inventory.name!r}. Run `swarmctl up` to make a new one.")
    return ConfigSnapshot(deployment.config, deployment.secrets[0], deployment.cut, hosts, files, failures)


def _show_the_newest(files: Mapping[str, Files]) -> bool:
    """A change goes to a majority of the servers, so any half of them include one that has it."""
    config = read_deployment(files).config
    return config is not None and 2 * sum(bool(files.get(name)) for name in config.by_server) >= len(config.by_server)
