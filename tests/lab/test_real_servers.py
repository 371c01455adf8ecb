"""What rented servers bring with them: volumes, other Pythons, upgrades by night, and outages."""

import json
import re
import sys

import pytest

from swarmctl.fleet.remote.helper.layout import Layout
from tests.lab.desk import Operator
from tests.lab.hosts import REPOSITORY, wait_for

pytestmark = pytest.mark.lab

VOLUME = "/mnt/50% data"
ATTACH = f"""
mkdir -p /srv/disk/swarms '{VOLUME}'
printf '%s\\n' '/srv/disk /mnt/50%\\040data none bind,nofail 0 0' >> /etc/fstab
ln -s '{VOLUME}/swarms' /var/lib/swarmctl
systemctl daemon-reload
"""
WRITE_EVERYWHERE = """
import swarmctl
for agent in ("agent-1", "agent-2", "agent-3"):
    with swarmctl.connect(agent=agent, inventory="swarm.yaml") as swarm:
        value = {"by": agent, "numbers": [2**63 - 1, -0.1, 1e300], "text": "\\u00e9\\U0001f41d", "raw": b"\\xff"}
        assert swarm.put(f"mixed/{agent}", value, w="all").committed
        swarm.incr("mixed/count", w="all")
        swarm.add("mixed/set", value["numbers"], w="all")
        swarm.append("mixed/log", value, w="all")
        swarm.set_field("mixed/map", agent, value, w="all")
        swarm.claim(f"mixed/lease-{agent}", ttl=30).release()
"""
READ_EVERYWHERE = """
import swarmctl
seen = []
for agent in ("agent-1", "agent-2", "agent-3"):
    with swarmctl.connect(agent=agent, inventory="swarm.yaml") as swarm:
        seen.append([swarm.get(f"mixed/{key}").value for key in ("count", "agent-1", "agent-3", "set", "log", "map")])
assert seen[0] == seen[1] == seen[2] and seen[0][0] == 3 and seen[0][2]["raw"] == b"\\xff", seen
"""


@pytest.fixture(scope="module")
def swarmctl(lab):
    return Operator(lab)


@pytest.fixture(scope="module")
def first_up(lab, swarmctl):
    """With node-2's data on a volume, and no wheels for node-3. Gives a refusal, and then the success."""
    lab.hosts["node-2"].sh(ATTACH)
    refusal = swarmctl("up", "--accept-host-keys", status=1)
    assert not lab.hosts["node-2"].sh(f"ls '{VOLUME}'")
    lab.hosts["node-2"].sh(f"mount '{VOLUME}'")
    return refusal, swarmctl("up", XDG_CACHE_HOME=swarmctl.folder / "cache", PIP_NO_INDEX=1)


def main_pid(host, unit):
    return host.sh(f"systemctl show -P MainPID {unit}")


def test_an_unmounted_volume_is_refused(first_up):
    assert f"node-2: The swarm's data belongs on {VOLUME}, which is not mounted." in first_up[0].stderr


def test_up_names_the_server_with_pure_python_msgpack_and_mixed_pythons_agree(lab, swarmctl, first_up):
    assert "On node-3, replicas use the much slower pure-Python msgpack" in first_up[1].stdout + first_up[1].stderr
    assert [host.sh("python3 -V").split(".")[1] for host in lab.hosts.values()] == ["11", "11", "13"]
    swarmctl.run(sys.executable, "-c", WRITE_EVERYWHERE)
    swarmctl.run(sys.executable, "-c", READ_EVERYWHERE)
    assert swarmctl.json("inspect", "key", "mixed/map")["converged"]

    mended = swarmctl("up")
    assert "msgpack's C extension" in mended.stdout and "pure-Python" not in mended.stdout + mended.stderr
    assert "On node-3, `query` and `find` won't work" in first_up[1].stdout + first_up[1].stderr
    for server in ("node-1", "node-3"):
        assert swarmctl.json("find", "mixed/map", "--agent", server)["reads"]


def test_a_replica_never_starts_on_the_bare_mount_point(lab, first_up):
    host = lab.hosts["node-2"]
    host.sh(f"systemctl stop '{VOLUME}'")
    assert main_pid(host, "swarmctl-lab@agent-2") == "0"
    host.sh(f"systemctl start swarmctl-lab@agent-2; mountpoint '{VOLUME}'")


@pytest.mark.parametrize(("server", "signal"), [("node-1", "KILL"), ("node-3", "TERM")])
def test_wireguard_go_comes_back(lab, first_up, server, signal):
    host = lab.hosts[server]
    pid = host.sh("pgrep -x wireguard-go")
    host.sh(f"kill -s {signal} {pid}")
    wait_for(lambda: host.sh("pgrep -x wireguard-go || :") not in ("", pid), "another wireguard-go")
    wait_for(lambda: "1 received" in host.sh("ping -c1 -W1 10.77.0.2 || :"), "the mesh")


def test_needrestart_leaves_our_units_alone(lab, first_up):
    host, agent = lab.hosts["node-3"], Layout("lab").agent_unit("stand-in")
    units = [agent, "swarmctl-lab@agent-3", "wg-quick@sw-lab", "bystander"]
    host.sh(f"for unit in {agent} bystander; do systemd-run --unit $unit -p Type=exec sleep 3600; done")
    before = [main_pid(host, unit) for unit in units]
    upgrade = "libc=$(echo /usr/lib/*/libc.so.6); cp -p $libc $libc.new; mv $libc.new $libc"
    only_these = "$nrconf{blacklist_rc} = [qr(^(?!swarmctl|wg-quick|bystander))];"
    host.sh(f"cat > /etc/needrestart/conf.d/lab.conf; {upgrade}; needrestart -l -r a", input=only_these)
    assert [main_pid(host, unit) == pid for unit, pid in zip(units, before, strict=True)] == [True] * 3 + [False]
    host.sh(f"systemctl stop {agent}")


def test_a_failed_start_is_explained_by_its_own_last_line(lab, swarmctl, first_up):
    host, folder = lab.hosts["node-1"], "/etc/systemd/system/swarmctl-lab@agent-1.service.d"
    talkative = "[Service]\nExecStart=\nExecStart=/bin/sh -c 'seq 30; echo the real cause; sleep 0.2; exit 1'\n"
    host.sh(f"mkdir {folder}; cat > {folder}/lab.conf; systemctl daemon-reload", input=talkative)
    try:
        assert "agent-1 stopped as it started: the real cause" in swarmctl("restart", "agent-1", status=1).stderr
    finally:
        host.sh(f"rm -r {folder}; systemctl daemon-reload")
    wait_for(lambda: swarmctl.pids()["agent-1"], "systemd to start it again")
    swarmctl.up()


def test_the_manuals_drop_in_adds_a_containers_bridge_and_up_leaves_it(lab, swarmctl, first_up):
    """systemd can't enforce the list in the lab, so this goes only as far as what it would enforce."""
    host = lab.hosts["node-2"]
    [drop_in] = re.findall(
        r"```ini\n(.*?IPAddressAllow.*?)```", (REPOSITORY / "docs/servers.md").read_text(), re.DOTALL
    )
    folder = "/etc/systemd/system/swarmctl-lab@.service.d"
    host.sh(f"mkdir {folder}; cat > {folder}/override.conf; systemctl daemon-reload", input=drop_in)
    assert swarmctl.up() == []
    allowed = host.sh("systemctl show -P IPAddressAllow swarmctl-lab@agent-2").split()
    assert sorted(allowed) == ["10.77.0.0/24", "172.17.0.0/16"]


def test_a_dark_server_is_waited_for_only_if_needed_and_only_until_the_others_call_it_dead(lab, swarmctl, first_up):
    # With this, a command that waited for it would outlast the test.
    (patient := swarmctl.folder / "patient").write_text(f"ConnectTimeout 3000\nInclude {lab.ssh}/config\n")
    with lab.hosts["node-1"].dropping("iifname eth0"):
        assert "agent-2" in swarmctl("logs", "agent-2", SWARMCTL_SSH_CONFIG=patient).stdout
        assert swarmctl.json("incr", "night", "--write", "2", SWARMCTL_SSH_CONFIG=patient)["committed"]
        verdict = "the other servers hear nothing from it"
        assert verdict in json.dumps(swarmctl.json("status", status=3))
        assert verdict in swarmctl("up", status=1).stderr
