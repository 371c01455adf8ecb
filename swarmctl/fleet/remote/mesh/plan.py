"""The full WireGuard mesh as it should be, and how a server differs from that. Pure."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from ipaddress import IPv4Address, ip_interface

from swarmctl.fleet.hosts.site import AbsentServers
from swarmctl.fleet.inventory.records import Mesh
from swarmctl.fleet.machine.facts import Interface, Peer, SystemFacts
from swarmctl.fleet.remote.helper.layout import MESH_HEADER, Layout
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput

DEFAULT_MTU = 1370
"""Fits the 1450 bytes of many clouds' private networks, even over IPv6."""
KEEPALIVE_SECONDS = 25
"""Holds NAT mappings open, and lets a rebooted server be found again sooner."""
SESSION_SECONDS = 180
"""WireGuard drops a session this old. With keepalives, a working link renews it well before."""


@frozen
class MeshNode:
    server: str
    address: str
    endpoint: str
    """host:port; empty for a server that has been removed."""
    public_key: str | None
    """None until the server has made its key."""

    @property
    def keepalive(self) -> int:
        return KEEPALIVE_SECONDS if self.endpoint else 0


@frozen
class MeshDesign:
    settings: Mesh
    nodes: Mapping[str, MeshNode]
    absent: tuple[MeshNode, ...] = ()

    @property
    def mtu(self) -> int:
        return self.settings.mtu or DEFAULT_MTU

    def peers_of(self, server: str) -> list[MeshNode]:
        return [node for name, node in sorted(self.nodes.items()) if name != server]

    def all_peers_of(self, server: str) -> list[MeshNode]:
        return sorted([*self.peers_of(server), *self.absent], key=lambda node: node.server)

    def with_keys(self, keys: Mapping[str, str]) -> MeshDesign:
        changed = {server: replace(self.nodes[server], public_key=key) for server, key in keys.items()}
        return replace(self, nodes={**self.nodes, **changed})

    def interface_address(self, server: str) -> str:
        # The whole prefix, so that one route serves every peer: `wg syncconf` adds none.
        return f"{self.nodes[server].address}/{self.settings.network.prefixlen}"

    def config(self, server: str, with_peers: bool = True) -> str:
        """The helper adds the private key."""
        lines = [MESH_HEADER + server, "[Interface]", f"Address = {self.interface_address(server)}"]
        lines += [f"ListenPort = {self.settings.port}", f"MTU = {self.mtu}"]
        for peer in self.all_peers_of(server) if with_peers else ():
            lines += ["", f"# {peer.server}", "[Peer]", f"PublicKey = {peer.public_key or '(yet to be made)'}"]
            lines += [f"AllowedIPs = {peer.address}/32", *[f"Endpoint = {peer.endpoint}"] * bool(peer.endpoint)]
            lines += [f"PersistentKeepalive = {peer.keepalive or 'off'}"]
        return "\n".join(lines) + "\n"


@frozen
class Drift:
    reason: str
    needs_restart: bool


def design_mesh(
    settings: Mesh, systems: Mapping[str, SystemFacts], taken: Mapping[str, str], absent: AbsentServers
) -> MeshDesign:
    """`taken` holds the addresses that the swarm's configuration gives out, also to servers that are leaving."""
    network = settings.network
    for server, address in taken.items():
        if IPv4Address(address) not in network:
            raise InvalidInput(
                f"{server} has the mesh address {address}, which is not in {network}. A swarm keeps its addresses: "
                "put `mesh.network` back, or restore a backup into a new swarm."
            )
    configured = {node.server: node for system in systems.values() for node in _configured_peers(system)}
    away = [node for name, node in configured.items() if name in absent.skipped]
    if stuck := [node.server for node in away if not node.endpoint.endswith(f":{settings.port}")]:
        raise InvalidInput(f"mesh.port can't change without {stuck[0]}, which would be cut off. Put it back for now.")
    away += [replace(node, endpoint="") for name, node in configured.items() if name in absent.removed - {*systems}]
    addresses = {node.server: node.address for node in away} | dict(taken)
    # A server with no replica yet is in no configuration, but its own file remembers.
    for server, system in sorted(systems.items()):
        kept = _configured_address(system)
        if kept and server not in addresses and kept in network and str(kept) not in addresses.values():
            addresses[server] = str(kept)
    free = (str(address) for address in network.hosts() if str(address) not in addresses.values())
    nodes = {}
    for server, system in sorted(systems.items()):
        if not (address := addresses.get(server) or next(free, "")):
            raise InvalidInput(f"{network} has no address left for {server}. Give `mesh.network` a shorter prefix.")
        host = f"[{system.endpoint}]" if ":" in system.endpoint else system.endpoint
        nodes[server] = MeshNode(server, address, f"{host}:{settings.port}", system.wireguard.public_key)
    return MeshDesign(settings, nodes, tuple(away))


def find_drift(design: MeshDesign, server: str, system: SystemFacts, layout: Layout) -> Drift | None:
    """The live interface counts as much as the file: either can be wrong while the other is right."""
    found, live = system.wireguard, system.wireguard.interface
    if live is None:
        return Drift("its interface is gone" if found.config else "", needs_restart=True)
    route = str(design.settings.network), layout.interface
    link_faults = {
        "its interface is down": not live.up,
        "its address is wrong": list(live.addresses) != [design.interface_address(server)],
        "its route is gone": route not in system.routes,
        f"its MTU is {live.mtu}, not {design.mtu}": live.mtu != design.mtu,
        "its service is stopped": not system.mesh_active,
        "nothing would bring its interface back": not system.mesh_watched,
    }
    other_faults = {
        "its peers differ": not _has_peers(live, design.all_peers_of(server)),
        "its live key is wrong": live.public_key is None or live.public_key != found.public_key,
        f"its port is {live.port}, not {design.settings.port}": live.port != design.settings.port,
        "its config differs": found.config != design.config(server),
        "its key is not stored safely": not found.key_is_kept,
        "it would not start at boot": not found.enabled,
    }
    reason = next((fault for fault, present in {**link_faults, **other_faults}.items() if present), None)
    # `wg syncconf` can't take a preshared key away.
    restart = any(link_faults.values()) or any(peer.has_preshared_key for peer in live.peers)
    return None if reason is None else Drift(reason, restart)


def live_peer(system: SystemFacts, address: str) -> Peer | None:
    peers = system.wireguard.interface.peers if system.wireguard.interface else ()
    return next((peer for peer in peers if peer.allowed == f"{address}/32"), None)


def handshake_age(system: SystemFacts, address: str) -> float | None:
    peer = live_peer(system, address)
    return max(0.0, system.time - peer.handshake) if peer and peer.handshake else None


def has_session(system: SystemFacts, address: str) -> bool:
    age = handshake_age(system, address)
    return age is not None and age < SESSION_SECONDS


def had_another_working_config(design: MeshDesign, server: str, system: SystemFacts) -> bool:
    """Whether there is something to go back to, should the design not work."""
    found, peers = system.wireguard, system.wireguard.interface.peers if system.wireguard.interface else ()
    in_touch = any(has_session(system, peer.allowed.removesuffix("/32")) for peer in peers)
    return in_touch and found.key_is_kept and found.config != design.config(server)


def _has_peers(live: Interface, wanted: list[MeshNode]) -> bool:
    """Endpoints are left out, since WireGuard follows a peer to wherever its packets come from."""
    found = {(peer.public_key, peer.allowed, peer.keepalive, peer.has_preshared_key) for peer in live.peers}
    return found == {(node.public_key, f"{node.address}/32", node.keepalive, False) for node in wanted}


def _configured_peers(system: SystemFacts) -> list[MeshNode]:
    peer = r"^# (\S+)\n\[Peer\]\nPublicKey = (\S+)\nAllowedIPs = (\S+)/32\n(?:Endpoint = (\S+)$)?"
    found = re.findall(peer, system.wireguard.config or "", re.MULTILINE)
    return [MeshNode(server, address, endpoint, key) for server, key, address, endpoint in found]


def _configured_address(system: SystemFacts) -> IPv4Address | None:
    line = re.search(r"^Address = (\S+)$", system.wireguard.config or "", re.MULTILINE)
    try:
        return IPv4Address(ip_interface(line[1]).ip) if line else None
    except ValueError:
        return None
