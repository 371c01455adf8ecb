"""A month in the life of one swarm: an upgrade, outdated checkouts, a partition, a full disk and wrong clocks.

Agents write throughout, and where `status` prints a cure, it is followed.
"""

import json
import os
import shlex
import signal
import time
from contextlib import contextmanager

import pytest

from tests.lab.desk import SWARMCTL, Operator
from tests.lab.hosts import wait_for
from tests.lab.load import Load, content, under_load
from tests.support.cures import await_health, cure_for, follow, troubles
from tests.support.released import edited_swarmctl, released_swarmctl

pytestmark = [pytest.mark.lab, pytest.mark.long]

DATA = "/var/lib/swarmctl/lab"
WRITERS = ["agent-1", "agent-2", "agent-3"]
AGENTS = {"count": 3, "source": "agent", "env_file": ".env", "command": ["sh", "main.sh"], "probation": "100ms"}
VARIABLES = "KEY=first\nMODEL=qwen\n"
# Its child is an orphan, so that systemd hears of its end, as it would hear of a kill from the kernel.
PROGRAM = """\
trap 'exit 0' TERM
(sleep 7200 &)
echo "{version} $KEY $MODEL" > runs
sleep 3600 & wait
"""
WRONG_CLOCK = """\
mkdir -p /etc/systemd/system/swarmctl-lab@.service.d /etc/systemd/ntp-units.d
cd /etc/systemd
echo +0 > /etc/faketimerc
cat > system/swarmctl-lab@.service.d/clock.conf << END
[Service]
Environment=LD_PRELOAD=$(echo /usr/lib/*/faketime/libfaketimeMT.so.1) FAKETIME_CACHE_DURATION=1 FAKETIME_DISABLE_SHM=1
Environment=FAKETIME_DONT_FAKE_MONOTONIC=1 FAKETIME_FORCE_MONOTONIC_FIX=0
END
cat > system/lab-ntp.service << END
[Service]
ExecStart=/bin/sh -c 'echo +0 > /etc/new; mv /etc/new /etc/faketimerc'
[Install]
WantedBy=multi-user.target
END
echo lab-ntp.service > ntp-units.d/lab.list
systemctl daemon-reload
systemctl restart 'swarmctl-lab@*'
"""
RACE = """
import swarmctl
with swarmctl.connect(agent="agent-1") as one, swarmctl.connect(agent="agent-3") as other:
    one.incr("raced", w=1), other.put("raced", 0, w=1)
"""
CAP_SYS_TIME = 1 << 25


@pytest.fixture(scope="module")
def swarmctl(lab):
    """node-1 keeps its stores on a small disk."""
    lab.hosts["node-1"].sh(f"mkdir -p {DATA}; mount -t tmpfs -o size=256M tmpfs {DATA}")
    operator = Operator(lab, agents=AGENTS)
    check_out(operator, 1)
    return operator


def check_out(swarmctl, version, variables=VARIABLES):
    (swarmctl.folder / "agent").mkdir(exist_ok=True)
    (swarmctl.folder / "agent/main.sh").write_text(PROGRAM.format(version=version))
    (swarmctl.folder / ".env").write_text(variables)


def pids(lab):
    return [pid for host in lab.hosts.values() for pid in host.sh("pgrep -fx 'sh main.sh' || :").split()]


def await_running(lab, expected):
    def running():
        return [host.sh(f"cat {DATA}/_agents/folders/*/work/runs || :") for host in lab.hosts.values()]

    wait_for(lambda: running() == [expected] * 3 and len(pids(lab)) == 3, f"every agent to run {expected}")


def test_an_upgrade_whose_setup_fails_on_one_server_and_which_is_then_cut_short_ends_as_status_says(
    lab, swarmctl, tmp_path
):
    old = released_swarmctl(tmp_path / "old", "0.2")
    check = "        await _check(hosts, step, max("
    die = f"        import os; os.kill(os.getpid(), 9)\n{check}"
    dying = edited_swarmctl(tmp_path / "dying", "fleet/apply/switch.py", check, die)
    swarmctl.up(**old)
    await_running(lab, "1 first qwen")
    with Load(swarmctl, "upgrade", WRITERS, pause=0.4, **old) as load:
        before = pids(lab)
        swarmctl.edit(agents=AGENTS | {"setup": "test $SWARMCTL_SERVER != node-2"})
        assert "node-2: agents.setup failed" in swarmctl("up", "--yes", status=1).stderr
        assert pids(lab) == before
        load.wait_for_writes()

        swarmctl.edit(agents=AGENTS)
        assert "migrate" in swarmctl("up", status=2).stderr
        swarmctl("up", "--yes", status=-signal.SIGKILL, **dying)
        assert list(troubles(swarmctl, warnings=False)) == ["unfinished"] and pids(lab) == []
        finished = follow(swarmctl, "unfinished")
    await_health(swarmctl)
    load.assert_kept("agent-3")
    await_running(lab, "1 first qwen")
    [backup] = (swarmctl.folder / "state/backups").iterdir()
    assert backup.name in finished.stdout + finished.stderr


def test_an_older_source_with_a_missing_variable_needs_a_yes_and_rollback_undoes_it(lab, swarmctl):
    with under_load(swarmctl, "releases") as load:
        check_out(swarmctl, 2, VARIABLES.replace("first", "second"))
        swarmctl.up()
        await_running(lab, "2 second qwen")

        before, colleague = pids(lab), Operator(lab, "colleague", agents=AGENTS)
        check_out(colleague, 1, "KEY=first\n")
        os.utime(colleague.folder / "agent/main.sh", (time.time() - 86400,) * 2)
        question = " ".join(colleague("up", "--accept-host-keys", status=2).stderr.split())
        assert "drop MODEL" in question and "it is that of release" in question and pids(lab) == before
        colleague.up("--yes")
        await_running(lab, "1 first")
        load.wait_for_writes()

        for name in ("agent/main.sh", ".env"):
            (colleague.folder / name).unlink()
        colleague("rollback")
        await_running(lab, "2 second qwen")


def test_a_stopped_group_stays_so_through_up_and_starts_as_status_says(lab, swarmctl):
    with under_load(swarmctl, "stop"):
        swarmctl("stop", "agent")
        check_out(swarmctl, 3)
        swarmctl.up()
        assert pids(lab) == []
        follow(swarmctl, "group-stopped")
        await_running(lab, "3 first qwen")
    assert "group-stopped" not in troubles(swarmctl)
    audit = swarmctl("audit").stdout
    assert audit.index("rollback") < audit.index("stop:") < audit.index("start:")


def test_an_agent_whose_child_is_killed_for_memory_is_restarted_and_shown(lab, swarmctl):
    """The lab has no memory controller. So the test kills the child, and tells systemd why as systemd-oomd does."""

    def agent():
        return next(each for each in swarmctl.json("status", status=None)["agents"] if each["name"] == "agent-2")

    host = lab.hosts["node-2"]
    child = wait_for(lambda: host.sh("pgrep -fx 'sleep 7200' || :"), "its child")
    [cgroup] = host.cgroup.rglob("swarmctl-lab.agent@agent-2.service")
    with under_load(swarmctl, "memory"):
        os.setxattr(cgroup, "user.oomd_ooms", b"1")
        host.sh(f"kill -9 {child}")
        wait_for(lambda: (now := agent())["restarts"] and now["state"] == "running", "a restart")
    assert agent()["last_exit"] == "out of memory"


def test_status_is_silent_about_tombstones_and_does_not_wait_out_a_hung_replica(lab, swarmctl):
    with under_load(swarmctl, "hung"):
        swarmctl("delete", "--prefix", "stop/", "--yes")
        assert "tombstone" not in swarmctl("status", status=(0, 3)).stdout
        lab.hosts["node-3"].sh("systemctl kill --signal STOP swarmctl-lab@agent-3")
        verdict = "its peers hear nothing"  # and not that of a timeout
        wait_for(lambda: verdict in str(swarmctl.json("status", status=3)["causes"]), "a verdict")
        follow(swarmctl, "replica-hung")
    await_health(swarmctl)


def test_in_a_partition_the_most_complete_backup_is_fetched_and_partial_ones_are_marked(lab, swarmctl):
    def newest(server):
        return [each for each in swarmctl.json("backups", "list")["backups"] if each["server"] == server][-1:]

    def taken_after(server, instant):
        return wait_for(lambda: [each for each in newest(server) if each["time"] > instant], "a backup", 180)[0]

    swarmctl.edit(backups={"every": "3s", "keep": 5})
    swarmctl.up()
    with under_load(swarmctl, "partition") as load, lab.hosts["node-3"].cut_off():
        load.wait_for_writes(["agent-3"], committed=False, each=1)
        load.wait_for_writes(WRITERS[:2])
        committed, since = {entry["key"] for entry in load.entries() if entry.get("committed")}, time.time()
        checked = json.loads(follow(swarmctl, "cut-off", "--json", status=3).stdout)["checks"]
        assert any(check["state"] == "failed" and "node-3" in check["detail"] for check in checked)
        assert "agent-3" in follow(swarmctl, "pending", status=3).stdout
        swarmctl.python(RACE)

        # So that the cut-off server's is the newest of all, the others take no more.
        for server in ("node-1", "node-2"):
            taken_after(server, since)
        with frozen_replicas(lab.hosts["node-1"], lab.hosts["node-2"]):
            assert taken_after("node-3", time.time())["taken_without"] == WRITERS[:2]
            assert "partial: without agent-1, agent-2" in swarmctl("backups", "list").stdout
            fetched = swarmctl.json("backups", "fetch", file := swarmctl.folder / "best.backup", status=3)
        assert not fetched["name"].startswith("node-3") and fetched["unreachable"] == ["agent-3"]
    await_health(swarmctl)
    assert "register and counter at once" in follow(swarmctl, "several-kinds", status=(0, 3)).stdout
    swarmctl("delete", "--prefix", "partition/", "--yes")
    swarmctl("restore", file, "--prefix", "partition/")
    assert committed <= content(swarmctl, "agent-3", "partition/").keys()


@contextmanager
def frozen_replicas(*hosts):
    for host in hosts:
        host.sh("systemctl kill --signal STOP 'swarmctl-lab@*'")
    try:
        yield
    finally:
        for host in hosts:
            host.sh("systemctl kill --signal CONT 'swarmctl-lab@*'")


def test_with_a_full_disk_status_leads_to_what_fills_it_and_room_is_the_cure(lab, swarmctl):
    def names_the_disk(doctor):
        checks = json.loads(doctor.stdout)["checks"]
        return ("disk", "node-1") in {(each["name"], each["server"]) for each in checks if each["state"] == "failed"}

    host = lab.hosts["node-1"]
    assert names_the_disk(follow(swarmctl, "low-disk", "--json", status=3))
    with under_load(swarmctl, "full") as load:
        fill = f"while :; do yes >> {DATA}/dumps/core; sleep 0.1; done"  # again and again, since old backups give way
        host.sh(f"mkdir {DATA}/dumps; systemd-run --unit filler sh -c '{fill}'")
        wait_for(lambda: "disk is full" in swarmctl("put", "big", "x" * 100_000, status=None).stderr, "a refusal")
        assert names_the_disk(follow(swarmctl, "backup-failed", "--json", status=3))
        assert "swarmctl up" not in {each["cure"] for each in troubles(swarmctl).values()}
        largest = swarmctl.run("ssh", *lab.ssh_options, "node-1", cure_for(swarmctl, "disk-full")).stdout
        assert f"{DATA}/dumps" in largest.split()[-3:]
        load.wait_for_writes(WRITERS[1:])
        host.sh(f"systemctl stop filler; rm -r {DATA}/dumps")
    await_health(swarmctl)
    swarmctl.edit(backups=None)
    swarmctl.up("--yes")


def test_turning_ntp_on_cures_wrong_clocks(lab, swarmctl):
    """`sudo timedatectl` and systemd-timedated are real. The hosts share this machine's clock, and have no right to set
    it. So libfaketime stands in for a replica's clock, and a unit that zeroes its offset for the NTP daemon."""
    one, two = hosts = lab.hosts["node-1"], lab.hosts["node-2"]
    for host in hosts:
        assert not int(host.sh("grep CapBnd /proc/1/status").split()[1], 16) & CAP_SYS_TIME
        host.sh(WRONG_CLOCK)
    with under_load(swarmctl, "clocks"):
        one.sh("echo +3h > /etc/new; mv /etc/new /etc/faketimerc")
        wait_for(lambda: "node-1 is 3 h fast" in str(troubles(swarmctl)), "the clock to be named")
        two.sh("echo -1h > /etc/new; mv /etc/new /etc/faketimerc")
        swarmctl.run("ssh", *lab.ssh_options, "deploy@node-2", cure_for(swarmctl, "clocks-disagree"))
        wait_for(lambda: "clocks-disagree" not in troubles(swarmctl), "two clocks to agree")
        swarmctl.run("ssh", *lab.ssh_options, "deploy@node-1", cure_for(swarmctl, "clock-off"))
    await_health(swarmctl)


def test_an_agent_moves_only_with_a_yes_and_gets_its_files_again_as_the_manual_says(lab, swarmctl):
    swarmctl("exec", "agent-3", "--", "sh", "-c", "echo mine > notes")
    with under_load(swarmctl, "move"):
        swarmctl.edit(servers={name: name for name in ("node-1", "node-2")})
        assert "set aside the folder of agent-3" in swarmctl("up", status=2).stderr
        swarmctl.up("--yes")
        assert lab.hosts["node-3"].sh(f"ls {DATA}; ls /etc/wireguard") == "_moved"
        swarmctl.edit(servers={name: name for name in lab.hosts})
        follow(swarmctl, "not-added")
    assert not {"not-added", "behind"} & troubles(swarmctl).keys()
    fetch = ["ssh", *map(str, lab.ssh_options), "node-3", f"cd {DATA}/_moved/agent-3.*/work && tar -c notes"]
    unpack = [*SWARMCTL, "exec", "agent-3", "--", "tar", "-x"]
    swarmctl.run("sh", "-c", f"{shlex.join(fetch)} | {shlex.join(unpack)}")
    assert swarmctl("exec", "agent-3", "--", "cat", "notes").stdout == "mine\n"
