"""A swarm of the last release is upgraded. Then a server goes dark twice, while agents write and a ledger is kept."""

import json
import time
from functools import partial

import pytest

from swarmctl.fleet.alerts.settings import DEFAULT_AFTER
from tests.lab.desk import Operator
from tests.lab.hosts import wait_for
from tests.lab.load import Load, content, under_load
from tests.support import webhook as mocks
from tests.support.cures import follow
from tests.support.released import released_swarmctl, swarmctl_that_fails_on

pytestmark = pytest.mark.lab

STAYING = ["agent-1", "agent-2"]
AFTER = 8
"""The seconds for which a problem must last to be sent. The default would only add to the waiting."""
# Writes when the test asks, which it can by the console while the server is dark.
WORKER = """\
import os, pathlib, time, swarmctl
swarm = swarmctl.connect()
swarm.put(f"version/{swarm.agent}", VERSION)
while not pathlib.Path("/srv/write-now").exists():
    time.sleep(0.1)
print("committed:", swarm.put(f"lonely/{swarm.agent}", 1).committed, flush=True)
time.sleep(3600)
"""
MODPROBE = """\
#!/bin/sh
echo "$(id -un), beside $(pgrep -fc '[n]ight.py') agents: $*" >> /run/gpus
"""
CLAIM = """
import sys, swarmctl
with swarmctl.connect(agent=sys.argv[1], inventory="swarm.yaml") as swarm, swarm.claim(sys.argv[2], ttl=10) as lease:
    swarm.update(f"claimed/{sys.argv[2]}", lambda count: count + 1, default=0, merge=max)
    print(lease.token)
"""


@pytest.fixture(scope="module")
def swarmctl(lab):
    operator = Operator(
        lab, agents={"count": 6, "source": "agent", "command": ["python3", "night.py"], "probation": "100ms"}
    )
    (operator.folder / "agent").mkdir()
    write_worker(operator, 1)
    return operator


@pytest.fixture(scope="module")
def webhook(swarmctl):
    with swarmctl.webhook(after=f"{AFTER}s") as mock:
        yield mock


def write_worker(swarmctl, version):
    (swarmctl.folder / "agent/night.py").write_text(WORKER.replace("VERSION", str(version)))


def versions(swarmctl):
    return [version for _, version in sorted(content(swarmctl, "agent-1", "version/").items())]


def workers(host):
    return host.sh("pgrep -f 'python3 [n]ight.py' || :").split()


def claim(swarmctl, agent, key, **variables):
    return int(swarmctl.python(CLAIM, agent, key, **variables))


def test_the_first_releases_replicas_are_rolled_back_to_and_then_upgraded(lab, swarmctl, tmp_path):
    old = released_swarmctl(tmp_path)
    swarmctl.up(**old)
    swarmctl("incr", "spent", "5", **old)
    token = claim(swarmctl, "agent-1", "job", **old)
    assert "swarmctl up" in swarmctl("status", status=1).stderr

    assert (
        "was rolled back"
        in swarmctl("up", "--yes", status=1, **swarmctl_that_fails_on("agent-3", tmp_path / "bad")).stderr
    )
    assert {replica["state"] for replica in swarmctl.json("status", status=None, **old)["replicas"]} == {"alive"}
    swarmctl("incr", "spent", "2", **old)
    swarmctl("down", **old)
    lab.hosts["node-2"].reboot()

    swarmctl.up("--yes")
    assert swarmctl.json("get", "spent", "--agent", "agent-3")["value"] == 7
    assert claim(swarmctl, "agent-2", "job") > token
    assert [len(workers(host)) for host in lab.hosts.values()] == [2, 2, 2]
    assert swarmctl.up() == []


def test_a_fix_ships_past_a_dark_server_which_is_then_brought_level(lab, swarmctl, webhook):
    swarmctl.up()
    with Load(swarmctl, "skipping", STAYING) as load:
        with lab.hosts["node-3"].unplugged():
            lab.hosts["node-2"].sh("systemctl stop swarmctl-lab@agent-5")
            found = {problem["kind"]: problem for problem in swarmctl.json("status", status=3)["problems"]}
            assert found["server-down"]["names"] == ["node-3"]
            write_worker(swarmctl, 2)
            assert "--skip node-3" in swarmctl("up", status=1).stderr
            assert "--skip node-3" in found["replica-down"]["cure"]
            follow(swarmctl, "replica-down")
            wait_for(lambda: versions(swarmctl) == [2, 2, 1, 2, 2, 1], "the fix on two servers")
            load.wait_for_writes()
        assert "node-3" in str(swarmctl.json("status", status=3)["problems"])
        changes = json.loads(follow(swarmctl, "behind", "--json").stdout)["changes"]
        assert {change["server"] for change in changes} == {"node-3"}
        wait_for(lambda: versions(swarmctl) == [2] * 6, "the fix on all")
    load.assert_kept("agent-3")


def test_a_removed_server_stops_its_agents_and_is_salvaged(lab, swarmctl):
    host, servers = lab.hosts["node-3"], swarmctl.inventory["servers"]
    with Load(swarmctl, "removal", STAYING) as load:
        with host.unplugged():
            host.sh("touch /srv/write-now")
            said = "(journalctl -a; cat /var/lib/swarmctl/lab/_agents/logs/* || :) | grep -c 'committed: False' || :"
            wait_for(lambda: int(host.sh(said)) == 2, "two pending writes")
            host.sh("rm /srv/write-now")
            swarmctl.edit(servers={name: name for name in servers if name != "node-3"})
            swarmctl.up("--yes")
            load.wait_for_writes()
        wait_for(lambda: not workers(host), "its agents to stop")
        assert content(swarmctl, "agent-1", "lonely/") == {} and swarmctl.up() == []

        swarmctl.edit(servers=servers)
        swarmctl.up()
        assert content(swarmctl, "agent-2", "lonely/") == {"lonely/agent-3": 1, "lonely/agent-6": 1}
        assert swarmctl.json("status", status=None)["tolerates"] == 1
        swarmctl.up("--rebalance", "--yes")
        load.wait_for_writes()
    assert [len(workers(host)) for host in lab.hosts.values()] == [2, 2, 2]
    load.assert_kept("agent-6")


def test_each_server_in_turn_goes_dark_and_the_webhook_hears_of_it(lab, swarmctl, webhook):
    """No command runs meanwhile. Only SSH gets in, for the writers of the ledger."""
    swarmctl.up()
    earlier = len(webhook.messages(" server-down: "))

    def told(word=""):
        return [text.partition(".")[0] for text in webhook.messages(" server-down: ")[earlier:] if word in text]

    agents = {replica["server"]: name for name, replica in swarmctl.replicas().items()}
    with Load(swarmctl, "cuts", list(agents.values())) as load:
        for server, host in lab.hosts.items():
            others = [agent for home, agent in agents.items() if home != server]
            with host.dropping("iifname eth0 th dport != 22"):
                began = time.time()
                load.wait_for_writes([agents[server]], committed=False, each=1)
                load.wait_for_writes(others)
                assert claim(swarmctl, others[0], server) < claim(swarmctl, others[1], server)
                wait_for(partial(told, f"No answer from {server}."), f"the webhook to hear of {server}")
                heard = [it["time"] for it in webhook.requests("POST") if f"from {server}." in it["body"]]
                took = min(when for when in heard if when > began) - began
                print(f"{took:5.1f} s  until the webhook heard of {server}")
                assert took - AFTER + DEFAULT_AFTER < 60
            load.wait_for_writes()
    load.assert_kept("agent-1")
    wait_for(lambda: all(name in str(told("OVER")) for name in lab.hosts), "the webhook to hear that it is over")
    assert told("PROBLEM") == [f"[lab] PROBLEM server-down: No answer from {name}" for name in lab.hosts]
    assert str(told("OVER")).count("node-") == 3 and webhook.requests("GET")

    host = lab.hosts["node-1"]
    seen = "journalctl -a; ps -efww; systemctl show 'swarmctl*'; cat /proc/[0-9]*/environ /run/swarmctl/lab/*.json || :"
    assert mocks.SECRET not in host.sh(f"({seen}) | tr -cd '[:print:]'")
    holders = host.sh(f"grep -rls {mocks.SECRET} /etc/swarmctl /etc/systemd /var/lib/swarmctl /opt/swarmctl || :")
    assert host.sh(f"stat -c '%n %a %U %G' {holders}") == "/etc/swarmctl/lab/alerts.json 640 root swarmctl-lab"


def test_with_one_server_dark_and_a_second_rebooted_updates_and_claims_resume(lab, swarmctl):
    token = claim(swarmctl, "agent-2", "night")
    host = lab.hosts["node-2"]
    host.sh("cat > /usr/bin/nvidia-modprobe; chmod +x /usr/bin/nvidia-modprobe", input=MODPROBE)
    with under_load(swarmctl, "two-down"), lab.hosts["node-3"].unplugged():
        with host.unplugged():
            found = {problem["kind"]: problem for problem in swarmctl.json("status", status=3)["problems"]}
            assert "--skip" not in str(found) and found["server-down"]["names"] == ["node-2", "node-3"]
            assert found["no-majority"]["cure"] == found["server-down"]["cure"]
            checked = json.loads(follow(swarmctl, "server-down", "--json", status=3).stdout)
            assert checked["unreachable"] == ["node-2", "node-3"]
        host.reboot()
        wait_for(lambda: swarmctl.json("status", status=3)["tolerates"] == 0, "a majority")
        assert claim(swarmctl, "agent-1", "night") > token
    swarmctl.wait_until_healthy()
    assert swarmctl.json("get", "claimed/night", "--agent", "agent-2", "--fresh")["value"] == 2
    assert "root, beside 0 agents: --unified-memory --create-nvidia-device-file=0" in host.sh("cat /run/gpus")
    assert host.sh("systemctl is-active swarmctl-lab.alerts") == "active"


def test_a_scheduled_backup_brings_back_a_prefix_or_the_whole_swarm(lab, swarmctl):
    swarmctl.edit(backups={"every": "5s", "keep": 2})
    swarmctl.up()
    swarmctl("sync")
    held, since = content(swarmctl, "agent-1"), time.time() + 2
    wait_for(lambda: any(backup["time"] > since for backup in swarmctl.json("backups", "list")["backups"]), "a backup")
    swarmctl("backups", "fetch", file := swarmctl.folder / "scheduled.backup")
    swarmctl("delete", "--prefix", "cuts/", "--yes")
    wait_for(lambda: not content(swarmctl, "agent-1", "cuts/"), "the keys to be gone")
    with under_load(swarmctl, "restoring"):
        assert swarmctl.json("restore", file, "--prefix", "cuts/")["created"] > 3
    assert {key: it for key, it in content(swarmctl, "agent-2").items() if not key.startswith("restoring/")} == held

    local = Operator(lab, "local", name="copy", servers={"a": "local"}, agents={"count": 1})
    try:
        local.up()
        local("restore", file)
        assert content(local, "agent-1") == held
    finally:
        local("down", "--purge", "--yes")


def test_up_names_a_full_disk(lab, swarmctl, tmp_path):
    host, releases = lab.hosts["node-2"], "/opt/swarmctl/lab/releases"
    host.sh(
        f"cp -a {releases} /srv/releases; mount -t tmpfs -o size=64m none {releases}; cp -a /srv/releases/. {releases}"
    )
    host.sh(f"cat /dev/zero > {releases}/.filler || :")
    try:
        complaint = swarmctl("up", status=1, **swarmctl_that_fails_on("nobody", tmp_path)).stderr
    finally:
        host.sh(f"umount {releases}")
    assert f"node-2: Can't write to {releases}" in complaint and "Free some space" in complaint
