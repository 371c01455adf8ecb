"""Trying the links of the mesh, and saying what is wrong with those that fail."""

import asyncio
import itertools
from collections.abc import Mapping

from swarmctl.fleet.hosts.concurrency import attempt_each
from swarmctl.fleet.remote.helper import probes, sockets
from swarmctl.fleet.remote.helper.layout import Layout
from swarmctl.fleet.remote.host import RemoteHost
from swarmctl.fleet.remote.mesh.plan import MeshDesign, has_session
from swarmctl.model.encoding.frozen import frozen

REPLICA_PORTS = range(7700, 8700)
"""Below the range from which Linux picks the ports of outgoing connections."""
LEAST_MTU = 576


@frozen
class LinkTrial:
    source: str
    target: str
    carries_tcp: bool
    has_session: bool
    largest_packet: int | None
    """None if the link does not answer pings."""


@frozen
class LinkFault:
    check: str
    cause: str
    cure: str


async def try_links(hosts: Mapping[str, RemoteHost], design: MeshDesign, seconds: float) -> list[LinkTrial]:
    """Each way between each two hosts. A link that works answers at once; a dead one takes `seconds`."""

    async def trial(source: str, target: str) -> LinkTrial:
        host, address = hosts[source], design.nodes[target].address
        if await host.call(probes.carries_tcp, address, REPLICA_PORTS[0], seconds):
            largest = await host.call(probes.largest_packet, address, design.mtu)
            return LinkTrial(source, target, True, True, largest)
        return LinkTrial(source, target, False, has_session((await host.observe()).system, address), None)

    # Where this fails, a replica has the port, or the address is missing and the trial will show it.
    listeners, _ = await attempt_each(
        hosts, lambda name: hosts[name].call(sockets.listen, design.nodes[name].address, REPLICA_PORTS[0])
    )
    try:
        return list(await asyncio.gather(*itertools.starmap(trial, itertools.permutations(sorted(hosts), 2))))
    finally:
        await attempt_each(listeners, lambda name: hosts[name].call(sockets.close, listeners[name]))


def link_fault(trial: LinkTrial, design: MeshDesign, layout: Layout) -> LinkFault | None:
    port, pair = design.settings.port, " and ".join(sorted((trial.source, trial.target)))
    if not trial.has_session:
        endpoints = " and ".join(design.nodes[name].endpoint for name in sorted((trial.source, trial.target)))
        return LinkFault(
            "handshake",
            f"{pair} get no WireGuard handshake.",
            f"Let UDP through between {endpoints}, in your provider's firewall and in the servers' own "
            f"(`ufw allow {port}/udp`). If those addresses are wrong, set `endpoint:` in the inventory.",
        )
    if not trial.carries_tcp:
        return LinkFault(
            "handshake",
            f"{trial.source} can't reach {trial.target} through the mesh, though they have shaken hands.",
            f"Let the mesh in on {trial.target} (`ufw allow in on {layout.interface}`), and check that UDP port {port} "
            "still gets through.",
        )
    if trial.largest_packet is not None and trial.largest_packet < design.mtu:
        cure = f"Set `mesh: {{mtu: {trial.largest_packet}}}` in the inventory and run `swarmctl up`."
        return LinkFault(
            "path-mtu",
            f"The link between {pair} drops packets over {trial.largest_packet} bytes; the mesh sends {design.mtu}.",
            cure if trial.largest_packet >= LEAST_MTU else "That is too small to use. Ask your provider.",
        )
    return None
