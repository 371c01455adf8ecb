"""Agents in groups on real servers: what each can reach, and how groups change apart.

The lab has no memory, CPU or pids controller, so of those limits only what systemd was told is checked.
"""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.lab.desk import Operator
from tests.lab.hosts import wait_for
from tests.lab.load import under_load
from tests.support.cures import follow

pytestmark = pytest.mark.lab

DATA = "/var/lib/swarmctl/lab"
WRITERS = ("worker-1", "worker-2", "worker-3")
SETUP = """\
for path in /etc/swarmctl/lab/secret /var/lib/swarmctl/lab/_audit.log; do test ! -r $path; done
test ! -w /etc && test ! -e /var/lib/swarmctl/lab/probe-1 && id -un > built-by
python3 -m venv .venv && .venv/bin/pip install -r requirements.txt
"""


def write_wheel(path):
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("greeting.py", "TEXT = 'from the wheel'")
        wheel.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        wheel.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.dist-info/RECORD", "")


@pytest.fixture(scope="module")
def swarmctl(lab):
    """node-1 keeps its stores on a small disk."""
    lab.hosts["node-1"].sh(f"mkdir -p {DATA}; mount -t tmpfs -o size=512M tmpfs {DATA}")
    operator = Operator(lab)
    for name in ("agent", "wheeled"):
        (operator.folder / name).mkdir()
    shutil.copy(Path(__file__).with_name("prober.py"), operator.folder / "agent")
    write_wheel(operator.folder / "wheeled/greeting-1-py3-none-any.whl")
    (operator.folder / "wheeled/requirements.txt").write_text("./greeting-1-py3-none-any.whl\n")
    (operator.folder / "wheeled/once.py").write_text(
        "import greeting, swarmctl\nswarmctl.connect().put('greeting', [greeting.TEXT, open('built-by').read()])"
    )
    (operator.folder / ".env").write_text("KEY=sk-for-the-probes\n")
    limits = {"memory": "2G", "cpu": 1.5, "tasks": 512}
    groups = {
        "probe": {"count": 3, "env_file": ".env", "write": ["results/*", "orders/*"], "limits": limits},
        "worker": {"count": 3},
        "once": {
            "count": 1,
            "servers": ["node-2"],
            "source": "wheeled",
            "packages": ["python3-venv"],
            "setup": SETUP,
            "command": [".venv/bin/python", "once.py"],
        },
    }
    command = ["python3", "prober.py"]
    operator.edit(
        agents={"source": "agent", "command": command, "replicas": "per-server", "probation": "1s", "groups": groups}
    )
    operator.up()
    return operator


def agents_on(host):
    return json.loads(host.sh("cat /run/swarmctl/lab/agents.json"))["agents"]


def pids(swarmctl):
    found = {}
    for name, host in swarmctl.lab.hosts.items():
        found[name] = int(setting(host, f"swarmctl-lab@{name}", "MainPID"))
        found |= {agent: report["pid"] for agent, report in agents_on(host).items()}
    return found


def changed(before, after):
    return sorted(name for name in before if before[name] != after[name])


def on(swarmctl, server, group):
    (found,) = (each | {"name": name} for name, each in agents_on(swarmctl.lab.hosts[server]).items() if group in name)
    return found


def setting(host, unit, name):
    return host.sh(f"systemctl show -P {name} '{unit}'")


def assert_counts_on(host, agent):
    def counted():
        return host.sh(f"journalctl -t {agent}").count("counted")

    before = counted()
    wait_for(lambda: counted() > before, f"a committed write by {agent}")


def test_an_agent_with_a_dependency_from_a_local_wheel_starts_on_a_bare_host(lab, swarmctl):
    text, built_by = wait_for(lambda: swarmctl.json("get", "greeting", status=None).get("value"), "its write")
    assert text == "from the wheel" and built_by.endswith("-once-0\n")
    assert wait_for(lambda: on(swarmctl, "node-2", "once")["state"] == "finished", "its end")
    assert "python3-venv" not in lab.hosts["node-1"].sh("dpkg --get-selections")


@pytest.mark.parametrize("server", ["node-1", "node-3"])
def test_an_agent_reaches_only_what_is_its_own(lab, swarmctl, server):
    host, before = lab.hosts[server], pids(swarmctl)
    probe, worker = on(swarmctl, server, "probe")["name"], on(swarmctl, server, "worker")
    build = host.sh(f"ls -d {DATA}/_agents/builds/*.probe/").rstrip("/")
    neighbours = f"{DATA}/_agents/folders/{worker['name']}/work/prober.py"
    hidden = [f"{DATA}/{server}/store.sqlite3", f"{DATA}/_audit.log", neighbours, f"/proc/{worker['pid']}/environ"]
    closed = [f"/etc/swarmctl/lab/{name}" for name in ("secret", "launch.json", f"agents/{worker['name']}")]
    closed.append(f"/run/swarmctl/lab/{server}.witness")
    host.sh(f"ls {' '.join(hidden + closed)}")
    expected = {
        **{("read", path): "ENOENT" for path in hidden},
        **{("read", path): "EACCES" for path in closed},
        ("read", "/run/dbus/system_bus_socket"): "EACCES",
        ("put_as", worker["name"]): "AccessDenied",
        ("post_as", worker["name"]): 401,
        ("share_memory", 16 << 20): "shared",
        ("put", "plan"): "AccessDenied",
        ("kill", worker["pid"]): "EPERM",
        ("kill", before[server]): "EPERM",
        ("write", "prober.py"): "EROFS",
        ("write", f"{build}/new.py"): "EROFS",
        ("write", "/opt/swarmctl/lab/current/swarmctl/__init__.py"): "EROFS",
        ("write", "/run/lock/mine"): "EROFS",
        ("write", "/run/swarmctl/lab/mine.socket"): "EROFS",
        **{("write", path): "done" for path in ("mine", "/tmp/mine", "/dev/shm/mine", "../home/mine", "/dev/null")},
    }
    with under_load(swarmctl, f"probing-{server}", WRITERS):
        swarmctl("put", f"orders/{probe}", json.dumps(list(expected)))
        outcomes = wait_for(lambda: host.sh(f"cat {DATA}/_agents/folders/{probe}/work/outcomes || :"), "the outcomes")
    assert dict(zip(expected, json.loads(outcomes), strict=True)) == expected
    assert_counts_on(host, worker["name"])
    assert f"/run/swarmctl/lab/{server}.socket" in host.sh("ss -Hx state established")
    assert pids(swarmctl) == before
    assert swarmctl.json("status", status=None)["refusals"][probe] == 1
    assert "'plan'" in follow(swarmctl, "agent-refused").stdout
    host.sh("test ! -e /tmp/mine; test ! -e /dev/shm/mine")


def test_secrets_reach_no_log_and_no_other_group(lab, swarmctl):
    logs = swarmctl("logs", "probe", "--only", "agents", "--grep", "my key").stdout
    assert logs.count("my key is [KEY] and my token [SWARMCTL_TOKEN]") == 3 and "worker" not in logs
    host, worker = lab.hosts["node-1"], on(swarmctl, "node-1", "worker")
    seen = host.sh(f"journalctl -a; ps -efww; systemctl show 'swarmctl*'; cat /proc/{worker['pid']}/environ")
    assert "sk-for-the-probes" not in seen


def test_systemd_is_told_the_limits_and_to_kill_an_agent_before_a_replica(lab, swarmctl):
    host, (probe, worker) = lab.hosts["node-1"], (on(swarmctl, "node-1", group) for group in ("probe", "worker"))
    unit = f"swarmctl-lab.agent@{probe['name']}.service"
    settings = [setting(host, unit, name) for name in ("MemoryMax", "CPUQuotaPerSecUSec", "TasksMax", "Slice")]
    assert settings == [str(2 << 30), "1.500000s", "512", "swarmctl.lab.slice"]
    assert setting(host, "swarmctl.lab.slice", "MemoryMax").isdecimal()
    assert [setting(host, unit, name) for name in ("OOMPolicy", "LimitMEMLOCK")] == ["kill", "infinity"]
    scores = [int(host.sh(f"cat /proc/{pid}/oom_score_adj")) for pid in (worker["pid"], pids(swarmctl)["node-1"])]
    assert scores[0] == 500 and scores[1] <= 0


def test_an_agent_that_fills_the_disk_is_killed_while_the_others_write_on(lab, swarmctl):
    before, worker = pids(swarmctl), on(swarmctl, "node-1", "worker")["name"]
    probe = on(swarmctl, "node-1", "probe")["name"]
    swarmctl("put", f"orders/{worker}", json.dumps([["fill_disk", None]]))
    assert "filled the disk" in wait_for(lambda: on(swarmctl, "node-1", "worker")["last_exit"], "its end")
    for agent in (probe, worker):
        assert_counts_on(lab.hosts["node-1"], agent)
    assert changed(before, pids(swarmctl)) == [worker]
    assert "refusing writes" not in lab.hosts["node-1"].sh("journalctl -u swarmctl-lab@node-1")
    assert lab.hosts["node-1"].sh(f"cat {DATA}/_agents/folders/{probe}/work/mine") == "overwritten"


def test_the_end_of_a_flood_of_output_is_kept_and_the_gap_is_shown(swarmctl):
    worker = on(swarmctl, "node-3", "worker")["name"]
    with under_load(swarmctl, "flood", WRITERS):
        swarmctl("put", f"orders/{worker}", json.dumps([["flood", 120_000]]))
        wait_for(lambda: on(swarmctl, "node-3", "worker")["restarts"], "its end")

    def ending():
        shown = swarmctl("logs", worker, "--only", "agents", "--lines", "1500").stdout
        return "LookupError: the last words" in shown and shown

    shown = wait_for(ending, "the traceback")
    assert "line 119999" in shown and "lines are left out here" in shown

    def measured():
        return all(a["cpu_cores"] is not None and a["memory_bytes"] > 1 << 20 for a in running_agents(swarmctl))

    wait_for(measured, "each agent's CPU and memory")


def running_agents(swarmctl):
    return [agent for agent in swarmctl.json("status", status=None)["agents"] if agent["state"] != "finished"]


def test_up_mends_a_changed_build_and_a_changed_unit(lab, swarmctl):
    probe, worker = on(swarmctl, "node-1", "probe")["name"], on(swarmctl, "node-2", "worker")["name"]
    before, source = pids(swarmctl), f"{DATA}/_agents/folders/{probe}/work/prober.py"
    lab.hosts["node-1"].sh(f"echo broken >> {source}")
    lab.hosts["node-2"].sh(f"sed -i /^User=/d /etc/systemd/system/swarmctl-lab.agent@{worker}.service")
    assert sorted(change["action"] for change in swarmctl.up()) == ["mend", "restart", "restart"]
    assert changed(before, pids(swarmctl)) == [probe, worker]
    assert "broken" not in lab.hosts["node-1"].sh(f"cat {source}")


def test_one_group_is_rolled_back_while_another_deploys(swarmctl):
    before, groups = pids(swarmctl), swarmctl.inventory["agents"]["groups"]
    well = groups["probe"]
    groups["probe"] = well | {"command": "echo no such model; exit 7", "probation": "1m"}
    groups["worker"] |= {"env": {"MODEL": "new"}}
    swarmctl.edit()
    complaint = " ".join(swarmctl("up", status=1).stderr.split())
    assert "the group probe failed on node-1, and was rolled back" in complaint
    assert "exit status 7. no such model" in complaint and "The change to worker stays" in complaint
    first = on(swarmctl, "node-1", "probe")["name"]
    assert changed(before, pids(swarmctl)) == [first, "worker-1", "worker-2", "worker-3"]
    groups["probe"] = well
    swarmctl.edit()
    assert swarmctl.up() == []


def test_agents_that_leave_take_their_users_and_folders_with_them(lab, swarmctl):
    host = lab.hosts["node-2"]
    traces = f"cat /etc/passwd /etc/group; ls -R /etc/systemd/system /etc/swarmctl; ls {DATA}/_agents/folders"
    assert "once-1" in host.sh(traces)
    del swarmctl.inventory["agents"]["groups"]["once"]
    swarmctl.edit()
    swarmctl.up("--yes")
    assert "once-" not in host.sh(traces)
    swarmctl("down", "--purge", "--yes")
    assert "worker-" not in host.sh("cat /etc/passwd; ls -R /etc/systemd/system /run; ps -eo user:40")
