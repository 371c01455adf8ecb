"""What rented servers bring with them: volumes, other Pythons, no D-Bus, upgrades by night, and outages."""

import json
import re
import sys
from contextlib import ExitStack

import pytest

from swarmctl.fleet.remote.helper.layout import Layout
from tests.lab.desk import SWARMCTL, Operator
from tests.lab.hosts import OPERATOR_ADDRESS, REPOSITORY, wait_for
from tests.lab.load import Load, content, under_load

pytestmark = pytest.mark.lab

VOLUME = "/mnt/50% data"
ATTACH = f"""
mkdir -p /srv/disk/swarms '{VOLUME}'
printf '%s\\n' '/srv/disk /mnt/50%\\040data none bind,nofail 0 0' >> /etc/fstab
ln -s '{VOLUME}/swarms' /var/lib/swarmctl
systemctl daemon-reload
"""
LINK_INTO_HOME = """
chmod 700 /home/deploy; mkdir /home/deploy/swarm /var/lib/swarmctl; ln -s /home/deploy/swarm /var/lib/swarmctl/lab
"""
AGENTS = {
    "source": "agent",
    "env_file": ".env",
    "setup": "echo built > /dev/stderr; id -un > built-by",
    "command": "cat version > seen; exec sleep 3600",
    "probation": "100ms",
    "packages": ["python3-setuptools-whl"],
    "groups": {"agent": {"count": 3}, "b": {"count": 2, "servers": ["node-1", "node-2"]}},
}
WRITERS = ["agent-1", "agent-2", "agent-3"]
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
    """With node-1's data in a home, node-2's on a volume, and no wheels for node-3. Gives a refusal and the success."""
    lab.hosts["node-1"].sh(LINK_INTO_HOME)
    lab.hosts["node-2"].sh(ATTACH)
    refusal = swarmctl("up", "--accept-host-keys", status=1)
    assert not lab.hosts["node-2"].sh(f"ls '{VOLUME}'")
    lab.hosts["node-2"].sh(f"mount '{VOLUME}'")
    lab.hosts["node-1"].sh(re.search("`(chmod .*?)`", refusal.stderr)[1])
    return refusal, swarmctl("up", XDG_CACHE_HOME=swarmctl.folder / "cache", PIP_NO_INDEX=1)


def main_pid(host, unit):
    return host.sh(f"systemctl show -P MainPID {unit}")


def test_an_unmounted_volume_and_a_closed_home_are_refused(first_up):
    assert "node-1: The swarm's data is in /home/deploy/swarm, and its users can't pass" in first_up[0].stderr
    assert f"node-2: The swarm's data belongs on {VOLUME}, which is not mounted." in first_up[0].stderr


def test_up_names_the_server_with_pure_python_msgpack_and_mixed_pythons_agree(lab, swarmctl, first_up):
    assert "On node-3, replicas use the much slower pure-Python msgpack" in first_up[1].stdout + first_up[1].stderr
    assert [host.sh("python3 -V").split(".")[1] for host in lab.hosts.values()] == ["11", "11", "13"]
    swarmctl.python(WRITE_EVERYWHERE)
    swarmctl.python(READ_EVERYWHERE)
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


def running_agents(host):
    return len(host.sh("pgrep -x sleep -a | grep 3600 || :").splitlines())


def seen_by_agents(lab):
    seen = "for file in /var/lib/swarmctl/lab/_agents/folders/*/work/seen; do cat $file; echo; done"
    return {version for host in lab.hosts.values() for version in host.sh(seen).split("\n")}


def test_agents_are_built_once_without_dbus_and_systemd_reloads_only_for_a_changed_unit(lab, swarmctl, first_up):
    lab.hosts["node-3"].sh("systemctl stop bystander || :")
    for name in ("node-2", "node-3"):
        lab.hosts[name].remove_dbus()
    (swarmctl.folder / "agent").mkdir()
    (swarmctl.folder / "agent/version").write_text("1")
    (swarmctl.folder / ".env").write_text("KEY=a-secret-value\n")
    with under_load(swarmctl, "building"):
        swarmctl.edit(agents=AGENTS | {"setup": "python3 -m venv .venv"})
        assert "Add python3-venv to agents.packages" in swarmctl("up", status=1).stderr

        reloads = [host.reloads() for host in lab.hosts.values()]
        swarmctl.edit(agents=AGENTS)
        assert swarmctl("up").stderr.count("setup: built") == 3
        swarmctl("restart", "agent", "--only", "agents")
        (swarmctl.folder / "agent/version").write_text("1.1")
        swarmctl.up()
        wait_for(lambda: seen_by_agents(lab) == {"1.1"}, "the new source to run")
        swarmctl("rollback")
        wait_for(lambda: seen_by_agents(lab) == {"1"}, "the former source to run")
        assert [host.reloads() for host in lab.hosts.values()] == reloads and all(reloads)
        assert [running_agents(host) for host in lab.hosts.values()] == [2, 2, 1]
        assert all("install ok" in host.sh("dpkg --status python3-setuptools-whl") for host in lab.hosts.values())


def test_the_lock_of_an_up_that_lost_its_connections_ends_by_itself(lab, swarmctl):
    """Meanwhile `exec`, which needs no lock, shows each agent's surroundings."""
    (swarmctl.folder / "agent/version").write_text("2")
    swarmctl.edit(agents=AGENTS | {"probation": "1h"})
    with Load(swarmctl, "dropped", WRITERS) as load, ExitStack() as exits:
        with swarmctl.spawn(*SWARMCTL, "up") as first:
            try:
                assert any("starting agents" in line for line in first.stderr)
                sockets = swarmctl.run("ss", "-Htnp", "dport", "22").stdout.splitlines()
                ports = [line.split()[3].rpartition(":")[2] for line in sockets if f"pid={first.pid}," in line]
                for host in lab.hosts.values():
                    exits.enter_context(
                        host.dropping(f"ip saddr {OPERATOR_ADDRESS} tcp sport {{ {', '.join(ports)} }}")
                    )
            finally:
                first.kill()
        assert lab.hosts["node-2"].sh("flock -n /run/swarmctl-lab.lock true || echo held") == "held"

        refused = "cat /etc/swarmctl/lab/secret || touch /srv/x || fallocate -l 1M big"
        look = (
            f"id -un; echo $KEY > /dev/stdout; fallocate -l 1M /dev/shm/x && {{ {refused} || cat > mine; }}; cat mine"
        )
        for agent in WRITERS:
            with swarmctl.spawn(*SWARMCTL, "exec", agent, "--", "sh", "-c", look) as command:
                user, key, typed = command.communicate("typed", 60)[0].split()
            assert user.endswith(f"-{agent}") and (key, typed, command.returncode) == ("a-secret-value", "typed", 0)
        shell = f"import pty, sys; pty.spawn({[*SWARMCTL, 'exec', 'agent-3']!r})"
        with swarmctl.spawn(sys.executable, "-c", shell) as terminal:
            terminal.stdin.write("echo on-$(tty) > /dev/tty; exit\n")
            terminal.stdin.flush()
            assert any("on-/dev/pts/" in line for line in terminal.stdout)
            terminal.wait(60)

        swarmctl.edit(agents=AGENTS)
        # One that comes within seconds of the last heartbeat is refused. A later one waits for the rest of the 30 s.
        wait_for(lambda: "has been changing" not in swarmctl("up", status=None).stderr, "the lock to end")
        load.wait_for_writes()
    load.assert_kept("agent-3")
    states = [release["state"] for release in swarmctl.json("releases", "b")["releases"]]
    assert states == ["current", "rolled back", "earlier"]


def test_a_dark_server_is_waited_for_only_if_needed_and_only_until_the_others_call_it_dead(lab, swarmctl, first_up):
    # With this, a command that waited for it would outlast the test.
    (patient := swarmctl.folder / "patient").write_text(f"ConnectTimeout 3000\nInclude {lab.ssh}/config\n")
    with lab.hosts["node-1"].dropping("iifname eth0"):
        assert "agent-2" in swarmctl("logs", "agent-2", SWARMCTL_SSH_CONFIG=patient).stdout
        assert swarmctl.json("incr", "night", "--write", "2", SWARMCTL_SSH_CONFIG=patient)["committed"]
        assert "hear nothing from it" in json.dumps(swarmctl.json("status", status=3))
        assert "the other servers hear nothing from it" in swarmctl("up", status=1).stderr
        assert swarmctl.json("stop", "b", status=3)["unreachable"] == ["node-1"]


def test_a_stop_outlasts_a_reboot_and_reaches_the_server_that_was_dark(lab, swarmctl):
    lab.hosts["node-2"].reboot()
    wait_for(lambda: running_agents(lab.hosts["node-2"]), "its other agent")
    wait_for(lambda: running_agents(lab.hosts["node-1"]) == 1, "it to hear of the stop from the others")
    swarmctl.up(status=None)
    assert [running_agents(host) for host in lab.hosts.values()] == [1, 1, 1]


def test_a_colleague_is_told_what_two_reinstalled_servers_lose_and_needs_only_the_inventory(lab, swarmctl):
    colleague = Operator(lab, "colleague", agents=AGENTS)
    with Load(swarmctl, "before", WRITERS) as load:
        pass
    swarmctl("sync")
    with lab.hosts["node-3"].cut_off():
        assert swarmctl.json("put", "doomed", "1", "--agent", "agent-1", "--write", "2", status=None)["key"]
        for name in ("node-1", "node-2"):
            lab.hosts[name].destroy()
    lab.add_hosts(1, 2)

    assert "--keep-agents" in colleague("up", "--accept-host-keys", status=2).stderr
    question = colleague("up", "--accept-host-keys", "--keep-agents", status=2).stderr
    assert "committed writes and conditional writes that never reached node-3 are lost" in question
    colleague.up("--keep-agents", "--yes")
    load.operator = colleague
    load.assert_kept("agent-1")
    assert content(colleague, "agent-1", "doomed") == {}
    assert [running_agents(host) for host in lab.hosts.values()] == [1, 1, 1]
    assert colleague("exec", "b-1", "--", "sh", "-c", "cat version; echo $KEY").stdout == "2a-secret-value\n"
