"""What the servers that answer say of one that does not."""

from collections.abc import Mapping

from swarmctl.fleet.hosts.concurrency import attempt_each
from swarmctl.fleet.hosts.host import Host
from swarmctl.fleet.hosts.replicas import Replicas
from swarmctl.fleet.observe.deployment import read_deployment
from swarmctl.model.errors import SwarmError


async def is_called_dead(server: str, witnesses: Mapping[str, Host]) -> bool:
    """Whether some witness knows its replicas, and none hears from any of them."""
    files, _ = await attempt_each(witnesses, lambda name: witnesses[name].read_files())
    try:
        deployment = read_deployment(files)
    except SwarmError:
        return False
    if deployment.config is None or not deployment.secrets:
        return False
    asked = [members[0].name for name, members in deployment.config.by_server.items() if name in files]
    async with Replicas(witnesses, deployment.config, deployment.secrets[0]) as replicas:
        statuses = (await replicas.ask_all(lambda admin: admin.status(), asked)).answers.values()
    states = {member.state for status in statuses for member in status.members if member.server == server}
    return bool(states) and "alive" not in states
