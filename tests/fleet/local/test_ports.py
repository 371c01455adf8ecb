import asyncio
import socket
from contextlib import ExitStack
from pathlib import Path

from swarmctl.fleet.inventory import BUILT_IN
from swarmctl.fleet.local.ports import candidate_ports, ephemeral_ports, reserve_ports
from swarmctl.fleet.local.site import LocalSite


def test_ports_are_outside_the_range_of_outgoing_connections():
    assert not set(candidate_ports(Path("/a"), range(32768, 61000))) & set(range(32768, 61000))
    with socket.socket() as outgoing:
        outgoing.bind(("127.0.0.1", 0))
        assert outgoing.getsockname()[1] in ephemeral_ports()


def test_a_machine_whose_ports_are_all_ephemeral_still_gets_some():
    assert len(candidate_ports(Path("/a"), range(1024, 65536))) > 2000


def ports_on_offer():
    site = LocalSite(BUILT_IN)
    try:
        return site.ports
    finally:
        asyncio.run(site.close())


def test_a_port_in_use_is_passed_over():
    first = ports_on_offer()[0]
    with socket.create_server(("127.0.0.1", first)):
        assert first not in ports_on_offer()


def test_two_swarms_that_start_at_once_are_offered_different_ports():
    candidates = candidate_ports(Path("/a"))
    with ExitStack() as held:
        one, other = (reserve_ports(candidates, 100, held) for _ in range(2))
        assert len({*one, *other}) == 200
        socket.create_server(("127.0.0.1", one[0])).close()  # as its replica will
