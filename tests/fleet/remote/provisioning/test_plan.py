"""Planning is pure. The lab's tests carry plans out."""

from dataclasses import replace
from ipaddress import IPv4Network

import pytest

from swarmctl.fleet.hosts.site import AbsentServers
from swarmctl.fleet.inventory import Mesh, Server
from swarmctl.fleet.machine.facts import Facts, Platform, SystemFacts, WireGuard
from swarmctl.fleet.remote.helper.layout import Layout
from swarmctl.fleet.remote.provisioning.plan import plan_provisioning
from swarmctl.model.errors import InvalidInput, SwarmError

PLATFORM = Platform("3.10", "x86_64", ".cpython-310-x86_64-linux-gnu.so", 35)


def bare(number, **changes):
    return replace(SystemFacts(f"203.0.113.{number}", PLATFORM, boot_id=str(number), missing_packages=()), **changes)


def plan(systems, addresses=None, absent=None, **mesh):
    facts = {Server(name): Facts(system=system) for name, system in systems.items()}
    return plan_provisioning(Layout("test"), Mesh(**mesh), facts, addresses or {}, absent or AbsentServers())


def test_the_order_of_servers_means_nothing():
    systems = {"b": bare(2), "a": bare(1), "c": bare(3)}
    assert plan(systems) == plan(dict(reversed(systems.items())))
    assert plan(systems).addresses == {"a": "10.77.0.1", "b": "10.77.0.2", "c": "10.77.0.3"}


def test_a_new_server_gets_no_address_that_is_given_out_even_to_a_dead_one():
    given = {"dead": "10.77.0.1", "z": "10.77.0.2"}
    assert plan({"a": bare(1), "z": bare(2)}, given).addresses == {"a": "10.77.0.3", "z": "10.77.0.2"}


def test_a_server_without_replicas_keeps_the_address_in_its_own_config():
    joined = bare(2, joined_as="z", wireguard=WireGuard("Address = 10.77.0.1/24\n"))
    assert plan({"a": bare(1), "z": joined}).addresses == {"a": "10.77.0.2", "z": "10.77.0.1"}


def test_a_full_or_moved_network_is_refused():
    with pytest.raises(InvalidInput, match="no address left for c"):
        plan({"a": bare(1), "b": bare(2), "c": bare(3)}, network=IPv4Network("10.77.0.0/30"))
    with pytest.raises(InvalidInput, match="keeps its addresses"):
        plan({"a": bare(1)}, {"a": "10.77.0.1"}, network=IPv4Network("10.78.0.0/24"))


def test_an_ipv6_endpoint_gets_brackets():
    changes = plan({"a": bare(1), "b": bare(2, endpoint="2001:db8::2")}).changes
    assert any("+Endpoint = [2001:db8::2]:51820" in change.diff for change in changes)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"has_systemd": False}, "systemd"),
        ({"has_apt": False, "missing_packages": ["wireguard-tools"]}, "lacks wireguard-tools"),
        ({"udp_ports": [51820]}, "mesh.port"),
        ({"routes": [["10.77.0.0/25", "wg0"]]}, "routes 10.77.0.0/25 to wg0"),
        ({"endpoint": "10.77.0.9"}, "inside the mesh"),
        ({"endpoint": "127.0.0.1"}, "endpoint:"),
        ({"endpoint": "203.0.113.1"}, "shares the address"),
        ({"boot_id": "1"}, "same machine as a"),
        ({"joined_as": "c"}, "joined the swarm as c"),
        ({"wireguard": WireGuard("[Interface]\n")}, "not written by swarmctl"),
        ({"disk_free_bytes": 2**20}, "1 MiB"),
    ],
)
def test_an_unfit_server_is_named_before_anything_is_done(fault, words):
    with pytest.raises(SwarmError, match=f"b: .*{words}"):
        plan({"a": bare(1), "b": bare(2, **fault)})


def test_a_wider_route_and_a_full_disk_under_a_running_swarm_stop_nothing():
    system = bare(1, routes=[["10.0.0.0/8", "ens10"]], joined_as="a", disk_free_bytes=0)
    assert plan({"a": system}).addresses == {"a": "10.77.0.1"}


def test_long_and_similar_names_get_interfaces_and_users_of_their_own():
    layouts = [Layout(name) for name in ("research", "Research", "a" * 32, "a" * 31 + "b")]
    assert len({layout.interface for layout in layouts}) == len({layout.user for layout in layouts}) == 4
    assert all(len(layout.interface) <= 15 and layout.user.islower() for layout in layouts)


def test_a_skipped_server_stays_in_the_mesh_and_a_removed_one_may_only_call_in():
    systems = {name: bare(n, wireguard=WireGuard(public_key=f"key-{name}")) for n, name in enumerate("abc", 1)}
    config = plan(systems).design.config("a")
    left = {"a": bare(1, joined_as="a", wireguard=WireGuard(config))}
    skipped = AbsentServers(skipped=frozenset("bc"))
    assert plan(left, absent=skipped).design.config("a") == config
    with pytest.raises(InvalidInput, match=r"mesh\.port can't change without b"):
        plan(left, absent=skipped, port=51999)
    design = plan({**left, "d": bare(4)}, absent=AbsentServers(removed=frozenset("b"))).design
    assert "key-b\nAllowedIPs = 10.77.0.2/32\nPersistentKeepalive = off\n" in design.config("d")
    assert "key-c" not in design.config("a") and design.nodes["d"].address == "10.77.0.3"
