"""Tests of the path to another server."""

import contextlib
import itertools
import os
import random
import select
import socket
import struct
import time
from collections.abc import Iterator, Mapping, Sequence

from swarmctl.fleet.remote.helper.layout import Layout

IP_MTU_DISCOVER, IP_PMTUDISC_PROBE = 10, 3  # from linux/in.h: never fragment, and ignore what is cached of the path
ECHO_HEADERS = 28
SMALLEST = 128
STEP = 16
"""WireGuard pads packets to a multiple of this."""
ROUNDS, ROUND_SECONDS = 3, 0.5


def carries_tcp(_: Layout, address: str, port: int, seconds: float) -> bool:
    """Something must listen there: a refusal may come from a firewall."""
    deadline = time.monotonic() + seconds
    while (started := time.monotonic()) < deadline:
        try:
            # A packet can set off a handshake, and two that cross both fail. So two servers must not retry in step.
            socket.create_connection((address, port), random.uniform(0.5, 1)).close()
        except ConnectionRefusedError:
            return False
        except OSError:
            time.sleep(max(0, started + 0.2 - time.monotonic()))
        else:
            return True
    return False


def exchange_datagrams(_: Layout, port: int, greeting: str, peers: Mapping[str, str], seconds: float) -> list[str]:
    """Before there is a mesh, servers run this at once on its port. Returns which `peers` (by greeting) were heard."""
    heard: set[str] = set()
    deadline = time.monotonic() + seconds
    found = (socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0] for host in peers.values())
    targets: set[tuple[int, tuple[object, ...]]] = {(family, address) for family, *_kinds, address in found}
    with contextlib.ExitStack() as sockets:
        probes = [sockets.enter_context(probe) for probe in _datagram_sockets(port)]
        while True:
            # Once more after the last peer is heard: only now is it known to be listening.
            for probe, (family, address) in itertools.product(probes, targets):
                if probe.family == family:
                    with contextlib.suppress(OSError):
                        probe.sendto(greeting.encode(), address)
            if heard >= peers.keys() or time.monotonic() > deadline:
                return sorted(heard)
            pause = time.monotonic() + 0.1
            while (left := pause - time.monotonic()) > 0:
                for probe in select.select(probes, [], [], left)[0]:
                    packet, source = probe.recvfrom(200)
                    if (text := packet.decode(errors="replace")) in peers:
                        heard.add(text)
                        targets.add((probe.family, source))  # WireGuard too answers where a peer is heard from


def _datagram_sockets(port: int) -> Iterator[socket.socket]:
    """One for each kind of address that this server has, as WireGuard listens."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            probe = socket.socket(family, socket.SOCK_DGRAM)
        except OSError:
            continue
        if family == socket.AF_INET6:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        probe.bind(("", port))
        yield probe


def largest_packet(_: Layout, address: str, mtu: int) -> int | None:
    """The largest that gets there and back, up to `mtu`. None if pings are not answered at all."""
    return _largest_answered(address, [mtu]) or _largest_answered(address, [*range(SMALLEST, mtu, STEP), mtu])


def _largest_answered(address: str, sizes: Sequence[int]) -> int | None:
    answered, mark = {0}, os.urandom(2)
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP) as probe:
        probe.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE)
        for _ in range(ROUNDS):
            for size in (size for size in sizes if size > max(answered)):
                with contextlib.suppress(OSError):
                    probe.sendto(_echo_request(mark, size), (address, 0))
            deadline = time.monotonic() + ROUND_SECONDS
            while sizes[-1] not in answered and (left := deadline - time.monotonic()) > 0:
                probe.settimeout(left)
                with contextlib.suppress(OSError):
                    packet = probe.recv(65535)
                    if packet[20] == 0 and packet[24:26] == mark:
                        answered.add(len(packet))
    return max(answered) or None


def _echo_request(mark: bytes, size: int) -> bytes:
    # The rest is zeros, so the checksum covers only the type and the mark.
    total = 0x0800 + int.from_bytes(mark, "big")
    checksum = ~((total & 0xFFFF) + (total >> 16)) & 0xFFFF
    return struct.pack(">BBH2sH", 8, 0, checksum, mark, 0) + bytes(size - ECHO_HEADERS)
