"""Loopback ports for local replicas."""

import socket
import zlib
from contextlib import ExitStack
from itertools import groupby, islice
from pathlib import Path

LOOPBACK = "127.0.0.1"
_LOWEST = 10000
"""Above the ports that databases and model servers take by default."""
_BLOCK = 64


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        # As a replica binds, so that the closed connections of its last life don't count.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def candidate_ports(swarm_folder: Path, ephemeral: range | None = None) -> list[int]:
    """Those that no outgoing connection can take while a replica restarts. Each swarm begins at its own place."""
    ephemeral = ephemeral or ephemeral_ports()
    ports = [*range(_LOWEST, ephemeral.start), *range(max(ephemeral.stop, _LOWEST), 65536)]
    if len(ports) < 2000:
        ports = list(range(_LOWEST, 65536))
    start = zlib.crc32(bytes(swarm_folder)) % len(ports)
    return ports[start:] + ports[:start]


def reserve_ports(candidates: list[int], wanted: int, held: ExitStack) -> list[int]:
    """Free ones that no other swarmctl, of any user, will hand out until `held` is closed.

    Holding a TCP port would keep the replica out too. So a block's first UDP port stands for the block.
    """
    ports: list[int] = []
    for block, members in groupby(candidates, lambda port: port - port % _BLOCK):
        if len(ports) >= wanted:
            break
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((LOOPBACK, block))
        except OSError:
            claim.close()
        else:
            held.enter_context(claim)
            ports += islice(filter(is_free, members), wanted - len(ports))
    return ports


def ephemeral_ports() -> range:
    try:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    except (OSError, ValueError):
        low, high = 32768, 65535
    return range(low, high + 1)
