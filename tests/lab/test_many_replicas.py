"""Many replicas on three servers that start bare, and what they live through."""

import json
import re
import signal
import subprocess

import pytest

from tests.lab.desk import SWARMCTL, Operator
from tests.lab.hosts import run, wait_for
from tests.lab.load import Load
from tests.support.sizes import AGENTS

pytestmark = [pytest.mark.lab, pytest.mark.sized]

WRITERS = ["agent-1", "agent-2", "agent-3"]
LAST = f"agent-{AGENTS}"

CONTEND = """
import swarmctl, sys
with swarmctl.connect(agent="agent-1", inventory="swarm.yaml") as one:
    with swarmctl.connect(agent=sys.argv[1], inventory="swarm.yaml") as other:
        for turn in range(30):
            context = one.get("hot").context
            one.put("hot", turn, context=context)
            other.put("hot", -turn, context=context)
            one.append("events/llm", {"model": "qwen", "tokens": 10})
"""


@pytest.fixture(scope="module")
def swarmctl(lab):
    """node-2 forbids TCP forwarding, and node-3 is reached as a user with sudo."""
    lab.hosts["node-2"].configure_sshd("AllowTcpForwarding no")
    servers = {"node-1": "node-1", "node-2": f"root@{lab.hosts['node-2'].address}", "node-3": "deploy@node-3"}
    rollups = [{"log": "events/*", "window": "1h", "by": ["model"], "measure": ["tokens"]}]
    operator = Operator(lab, servers=servers, agents={"count": AGENTS}, rollups=rollups)
    operator.up()
    return operator


def writers_on(swarmctl, server):
    agents = [name for name, replica in swarmctl.replicas().items() if replica["server"] == server and name in WRITERS]
    assert agents
    return agents


def test_up_returns_with_every_replica_alive_and_seen(swarmctl):
    status = swarmctl.json("status")
    assert status["healthy"] and [replica["state"] for replica in status["replicas"]] == ["alive"] * AGENTS
    assert all(set(member["seen_as"]) == {"alive"} for member in swarmctl.json("inspect", "members")["members"])


def test_the_four_headline_commands_work(swarmctl):
    swarmctl.python(CONTEND, LAST)
    assert swarmctl.json("sync")["converged"]
    key = swarmctl.json("inspect", "key", "hot")
    assert key["converged"] and {sibling["writer"] for sibling in key["siblings"]} == {"agent-1", LAST}
    assert [len(version["replicas"]) for version in key["versions"]] == [AGENTS]
    [log] = swarmctl.json("rollup", "events/llm")["logs"]
    assert sum(row["measures"]["tokens"]["sum"] for row in log["rows"]) == 300
    [hot] = swarmctl.json("contention-report")["contended"]
    assert (hot["key"], hot["writes"], hot["writers"]) == ("hot", 60, 2)


def test_a_second_up_changes_and_restarts_nothing_even_from_another_machine(lab, swarmctl):
    pids = swarmctl.pids()
    elsewhere = Operator(lab, "elsewhere", **swarmctl.inventory)
    assert swarmctl.up() == elsewhere.up() == []
    assert elsewhere.pids() == pids
    assert elsewhere.json("put", "from-elsewhere", "1", "--agent", "agent-2")["committed"]


def test_a_command_needs_one_ssh_connection_a_server_and_no_descriptor_for_each_replica(lab, swarmctl):
    before = [host.logins() for host in lab.hosts.values()]
    done = swarmctl.run("prlimit", "--nofile=40", *SWARMCTL, "status", "--json")
    assert json.loads(done.stdout)["healthy"] and not done.stderr
    assert [host.logins() - 1 for host in lab.hosts.values()] == before


def test_replicas_are_unprivileged_hardened_and_only_on_the_mesh(lab, swarmctl):
    for host in lab.hosts.values():
        listening = {line.split()[3].rpartition(":")[0] for line in host.sh("ss -Hltn not sport 22").splitlines()}
        assert listening == {f"10.77.0.{host.name[-1]}"}
    host, pid = lab.hosts["node-1"], swarmctl.pids()["agent-1"]
    assert host.sh(f"stat -c %U /proc/{pid}") == "swarmctl-lab"
    status = dict(line.split(":\t") for line in host.sh(f"grep -E '^(Cap|No|Sec)' /proc/{pid}/status").splitlines())
    assert (int(status["CapBnd"], 16), status["NoNewPrivs"]) == (0, "1")
    assert float(re.search(r": ([\d.]+) ", host.sh("systemd-analyze security swarmctl-lab@agent-1 | tail -1"))[1]) < 2
    assert "_cmsgpack" in host.sh(f"cat /proc/{pid}/maps")


def test_the_underlay_carries_only_wireguard_and_ssh(lab, swarmctl):
    capture = lab.folder / "underlay.pcap"
    command = ["ip", "netns", "exec", lab.switch, "tcpdump", "-Z", "root", "--immediate-mode", "-i", "switch", "-w"]
    with subprocess.Popen([*command, capture], stderr=subprocess.PIPE) as tcpdump:
        try:
            assert b"listening" in tcpdump.stderr.readline()
            swarmctl("put", "marked", "in-the-clear", "--agent", "agent-3")
            swarmctl("sync")
        finally:
            tcpdump.send_signal(signal.SIGINT)

    def packets(match):
        return run("tcpdump", "-nr", capture, match).stdout.splitlines()

    assert len(packets("udp port 51820")) > 100 and packets("tcp port 22")
    assert packets("not (udp port 51820 and udp[8] <= 4 or tcp port 22 or arp)") == []
    assert b"in-the-clear" not in capture.read_bytes()


def test_a_killed_replica_comes_back_by_itself(lab, swarmctl):
    pid = swarmctl.pids()["agent-1"]
    lab.hosts["node-1"].sh(f"kill -9 {pid}")
    wait_for(lambda: swarmctl.pids()["agent-1"] not in (None, pid), "systemd to restart it")
    swarmctl.wait_until_healthy()


def test_keys_rotate_under_load_with_nothing_lost(swarmctl):
    def keys():
        return {server["public_key"] for server in swarmctl.json("inspect", "mesh")["servers"]}

    old, pids = keys(), swarmctl.pids()
    with Load(swarmctl, "rotation", WRITERS) as load:
        new = {key["public_key"] for key in swarmctl.json("mesh", "rotate-keys")["rotated"]}
        load.wait_for_writes()
    load.assert_kept(LAST)
    assert keys() == new and len(new | old) == 6
    assert swarmctl.pids() == pids


def test_a_partition_under_load_heals_with_nothing_lost(lab, swarmctl):
    cut = writers_on(swarmctl, "node-3")
    with Load(swarmctl, "partition", WRITERS) as load:
        with lab.hosts["node-3"].cut_off():
            load.wait_for_writes(cut, committed=False)
            wait_for(lambda: "dead" in swarmctl("inspect", "members", "--json", status=None).stdout, "a verdict")
            load.wait_for_writes(set(WRITERS) - set(cut))
        load.wait_for_writes()
    swarmctl.wait_until_healthy()
    assert not any(replica["pending"] for replica in swarmctl.replicas().values())
    load.assert_kept(LAST)


def test_a_rebooted_server_rejoins_by_itself(lab, swarmctl):
    with Load(swarmctl, "reboot", WRITERS) as load:
        lab.hosts["node-2"].reboot()
        load.wait_for_writes()
    swarmctl.wait_until_healthy()
    load.assert_kept(LAST)
    assert swarmctl.up() == []


def test_a_destroyed_server_takes_no_committed_write_with_it(lab, swarmctl):
    lost = writers_on(swarmctl, "node-1")
    with Load(swarmctl, "destruction", WRITERS) as load:
        load.wait_for_writes(each=20)
        lab.hosts["node-1"].destroy()
        load.wait_for_writes(set(WRITERS) - set(lost))
    status = swarmctl("status", status=3)
    assert "node-1" in status.stdout + status.stderr

    swarmctl.edit(servers={name: ssh for name, ssh in swarmctl.inventory["servers"].items() if name != "node-1"})
    swarmctl.up("--yes")
    load.assert_kept(LAST, lost_agents=lost)
    assert len(swarmctl.replicas()) == AGENTS
