"""The mesh is planned from live state, and its failures are named."""

import re
from contextlib import ExitStack

import pytest

from tests.lab.desk import Operator
from tests.lab.hosts import wait_for
from tests.lab.load import under_load
from tests.support.cures import follow

pytestmark = pytest.mark.lab

FIRST_PEER = "$(wg show sw-lab peers | head -1)"
DRIFT = {
    "route": ("ip route delete 10.77.0.0/24", "its route is gone"),
    "address": ("ip address flush dev sw-lab", "its address is wrong"),
    "peer": (f"wg set sw-lab peer {FIRST_PEER} remove", "its peers differ"),
    "key": ("wg set sw-lab private-key /dev/null", "its live key is wrong"),
    "interface": ("systemctl stop wg-quick@sw-lab", "its interface is gone"),
    "service": ("systemctl stop wg-quick@sw-lab; wg-quick up sw-lab", "its service is stopped"),
    "config": ("rm /etc/wireguard/sw-lab.conf", "its config differs"),
    "boot": ("systemctl disable wg-quick@sw-lab", "it would not start at boot"),
    "unit": ("echo Nice=5 >> /etc/systemd/system/swarmctl-lab@.service", "they apply from the next restart"),
    "secret": ("chmod 644 /etc/swarmctl/lab/secret", "/etc/swarmctl/lab/secret"),
}


@pytest.fixture(scope="module")
def swarmctl(lab):
    lab.add_hosts(10)
    operator = Operator(lab, agents={"count": 4})
    operator.up()
    return operator


def test_a_link_that_loses_a_quarter_of_its_packets_is_named(lab, swarmctl):
    """It comes first, while no minute of good probes has to be outweighed."""

    def is_named():
        warnings = swarmctl.json("status", status=None)["warnings"]
        return [it for it in warnings if it["kind"] == "lossy-link" and it["names"] == ["node-2", "node-3"]]

    def advice():
        shown = follow(swarmctl, "lossy-link", status=None).stdout
        return re.search(r"node-[23] → node-[23] +up .* [1-9]\d?% +[\d.]+ ms", shown) and "mtr 198.18.0.1" in shown

    a_quarter = f"iifname eth0 ip saddr {lab.hosts['node-3'].address} numgen random mod 4 0"
    with under_load(swarmctl, "loss"), lab.hosts["node-2"].dropping(a_quarter):
        wait_for(is_named, "a warning", 180)
        wait_for(advice, "the cure to show the loss")
        wait_for(lambda: "were lost in the last minute" in str(swarmctl.json("doctor", status=None)), "doctor too")


def identities(swarmctl):
    servers = swarmctl.json("inspect", "mesh")["servers"]
    return {server["name"]: (server["address"], server["public_key"]) for server in servers}


@pytest.fixture(scope="module")
def at_first(swarmctl):
    return identities(swarmctl), swarmctl.pids()


@pytest.mark.parametrize("kind", DRIFT)
def test_drift_is_found_and_mended_and_the_next_plan_is_empty(lab, swarmctl, at_first, kind):
    damage, reason = DRIFT[kind]
    lab.hosts["node-2"].sh(damage)
    changes = swarmctl.up()
    assert [(change["server"], change["reason"]) for change in changes] == [("node-2", reason)]
    assert swarmctl.up("--dry-run") == []
    assert lab.hosts["node-2"].sh("ping -c1 -W5 10.77.0.1")


def test_mending_changed_no_key_and_restarted_no_replica(lab, swarmctl, at_first):
    lab.hosts["node-2"].sh("systemctl reload wg-quick@sw-lab")
    assert (identities(swarmctl), swarmctl.pids()) == at_first
    assert swarmctl.json("doctor")["healthy"]


def test_up_waits_for_wireguard_to_replace_a_dead_session(lab, swarmctl):
    lab.hosts["node-2"].sh(DRIFT["route"][0])
    with ExitStack() as fault:
        # Message type 4 is data, so handshakes still pass.
        fault.enter_context(lab.hosts["node-3"].dropping("udp dport 51820 @th,64,8 4"))
        with swarmctl.on_terminal("up") as (up, progress):
            assert any("replace a dead session" in line for line in progress)
            fault.close()
            last_words = list(progress)[-5:]
            assert up.wait() == 0, last_words
    assert swarmctl.up("--dry-run") == []


def test_a_new_port_that_a_firewall_blocks_is_taken_back(lab, swarmctl):
    swarmctl.edit(mesh={"port": 51999})
    try:
        with lab.hosts["node-3"].dropping("udp dport 51999"):
            assert "former WireGuard config is back" in swarmctl("up", status=1).stderr
            assert lab.hosts["node-3"].sh("ping -c1 -w20 10.77.0.1")
    finally:
        swarmctl.edit(mesh={"port": 51820})
    assert "configure" not in [change["action"] for change in swarmctl.up()]


def test_doctor_names_a_black_hole_and_a_size_that_cures_it(lab, swarmctl):
    with lab.hosts["node-3"].dropping(f"iifname eth0 ip saddr {lab.hosts['node-1'].address} ip length gt 1300"):
        failed = swarmctl.failed_checks()
        assert set(failed) == {("path-mtu", "node-1"), ("path-mtu", "node-3")}
        assert "between node-1 and node-3 drops packets over 1232 bytes" in failed["path-mtu", "node-1"]["detail"]
        assert "{mtu: 1232}" in failed["path-mtu", "node-1"]["cure"]
        swarmctl.edit(mesh={"mtu": 1232})
        swarmctl.up()
        assert swarmctl.json("doctor")["healthy"]


def test_doctor_tells_a_firewall_on_the_mesh_from_one_under_it(lab, swarmctl):
    for verdict in ("drop", "reject", "reject with tcp reset"):
        with lab.hosts["node-3"].dropping("iifname sw-lab tcp flags syn", verdict):
            assert "ufw allow in on sw-lab" in swarmctl.failed_checks()["handshake", "node-1"]["cure"]
    with lab.hosts["node-3"].dropping("udp dport 51820"):
        lab.hosts["node-3"].sh("systemctl restart wg-quick@sw-lab")
        assert "ufw allow 51820/udp" in swarmctl.failed_checks()["handshake", "node-3"]["cure"]
        links = swarmctl.json("inspect", "mesh", status=3)["links"]
        assert {link["state"] for link in links if link["server"] == "node-3"} == {"silent"}
    swarmctl.up()
    assert swarmctl.json("inspect", "mesh")["healthy"]


def test_an_unknown_host_key_is_named_and_its_cure_works(lab, swarmctl):
    with under_load(swarmctl, "stranger"):
        swarmctl.run("ssh-keygen", "-R", lab.hosts["node-2"].address, "-f", swarmctl.folder / "state/known_hosts")
        found = {problem["kind"]: problem for problem in swarmctl.json("status", status=3)["problems"]}
        assert "host key is not known" in found["login-failed"]["text"] and "server-down" not in found
        follow(swarmctl, "login-failed", "--accept-host-keys")
    swarmctl.wait_until_healthy()


def test_swapped_addresses_are_refused(swarmctl):
    servers = swarmctl.inventory["servers"]
    swarmctl.edit(servers={**servers, "node-2": "node-3", "node-3": "node-2"})
    try:
        assert "listed as node-2 belongs to the swarm as node-3" in swarmctl("up", "--yes", status=2).stderr
        assert ("identity", "node-2") in swarmctl.failed_checks()
    finally:
        swarmctl.edit(servers=servers)


def test_removing_node_1_beside_node_10_and_reordering_changes_nothing_else(lab, swarmctl):
    before, replicas = identities(swarmctl), swarmctl.replicas()
    swarmctl.edit(servers={name: name for name in ("node-10", "node-3", "node-2", "node-1")})
    assert swarmctl.up() == []

    swarmctl.edit(servers={name: name for name in ("node-3", "node-10", "node-2")})
    assert "Run `swarmctl up` first" in swarmctl("mesh", "rotate-keys", status=1).stderr
    assert "--yes" in swarmctl("up", status=2).stderr
    swarmctl.up("--yes")
    del before["node-1"]
    assert identities(swarmctl) == before
    now = swarmctl.replicas()
    for name, replica in replicas.items():
        if replica["server"] != "node-1":
            assert [now[name][f] for f in ("server", "address", "pid")] == [
                replica[f] for f in ("server", "address", "pid")
            ]
    assert not lab.hosts["node-1"].sh("ls /etc/wireguard; ls /var/lib | grep swarmctl || :")
    assert len(lab.hosts["node-10"].sh("wg show sw-lab peers").split()) == 2
