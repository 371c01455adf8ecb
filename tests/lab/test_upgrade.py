"""A server of each release moves over with one `up`, under load, also after a `setup` that failed."""

import pytest

from swarmctl.model.release import VERSION
from tests.lab.desk import Operator
from tests.lab.hosts import temporary_lab, wait_for, why_no_lab
from tests.lab.load import Load
from tests.support import upgrading
from tests.support.released import released_swarmctl, swarmctl_that_fails_on

pytestmark = pytest.mark.lab

COMMAND = """\
trap 'echo saved; exit' TERM
echo "$(id -un) $(cat /etc/swarmctl/lab/secret || echo refused)" | tee -a ~/seen
sleep 3600 & wait
"""


@pytest.fixture(scope="module")
def lab():
    if reason := why_no_lab():
        pytest.skip(reason)
    with temporary_lab([1]) as running:
        yield running


def upgrade_with_a_failing_setup(swarmctl, old):
    """It changes nothing that runs, or that would after a reboot."""
    host, agents = swarmctl.lab.hosts["node-1"], swarmctl.inventory["agents"]
    state = "pgrep -f 'swarmctl[.]replica|[s]leep.3600'; cat /etc/systemd/system/swarmctl*.service"
    before = host.sh(state)
    swarmctl.edit(agents=agents | {"setup": "echo no such wheel > /dev/stderr; exit 1"})
    assert "exit status 1.\n  no such wheel" in swarmctl("up", "--yes", status=1).stderr
    assert host.sh(state) == before
    swarmctl.edit(agents=agents)
    assert swarmctl.up(**old) == []


def test_agents_become_confined_and_the_secret_that_they_read_is_replaced(lab, tmp_path):
    """In 0.1 they shared the replicas' user."""
    host, agents = lab.hosts["node-1"], "/var/lib/swarmctl/lab/_agents"
    swarmctl = Operator(lab, agents={"count": 1, "command": COMMAND, "probation": "200ms"})
    old = released_swarmctl(tmp_path / "old", "0.1")
    swarmctl.up(**old)
    stored = swarmctl.python(upgrading.STORE, **old)
    seen = f"swarmctl-lab {host.sh('cat /etc/swarmctl/lab/secret')}"
    assert wait_for(lambda: host.sh(f"cat {agents}/home/seen || :"), "the agent's first line") == seen

    with Load(swarmctl, "upgrade", ["agent-1"], **old) as load:
        upgrade_with_a_failing_setup(swarmctl, old)
        broken = swarmctl_that_fails_on("agent-1", tmp_path / "bad")
        assert "rolled back" in swarmctl("up", "--yes", status=1, **broken).stderr
        swarmctl.up(**old)
        wait_for(lambda: host.sh(f"cat {agents}/home/seen").splitlines() == [seen] * 2, "the old agent to run again")
        load.wait_for_writes()
        swarmctl.edit(agents=swarmctl.inventory["agents"] | {"setup": "pwd > built-in"})
        swarmctl.up("--yes")
    load.assert_kept("agent-1")
    assert swarmctl("exec", "agent-1", "--", "sh", "-c", "ls $(cat built-in)").stdout == "built-in\n"
    swarmctl.python(upgrading.CHECK, stored)
    confined = wait_for(lambda: host.sh(f"cat {agents}/folders/agent-1/home/seen || :"), "the confined agent's line")
    assert confined.endswith("-agent-1 refused")
    assert seen.split()[1] not in host.sh("cat /etc/swarmctl/lab/secret")
    assert seen in host.sh(f"cat {agents}/unconfined/home/seen") and not host.sh("pgrep -u swarmctl-lab sleep || :")

    host.sh("systemctl stop swarmctl-lab.agent@agent-1")
    wait_for(lambda: swarmctl.json("status", status=None)["agents"][0]["state"] == "stopped", "status to say so")
    assert [change["action"] for change in swarmctl.up()] == ["restart"]
    host.sh("journalctl --sync")
    log = swarmctl("logs", "--only", "agents").stdout
    assert log.count("started, pid") == 2 and "saved" in log and "INFO stopped" in log


def test_confined_agents_are_rolled_back_to_and_then_get_the_new_client(lab, tmp_path):
    agents = {"count": 1, "command": ["python3", "-c", upgrading.AGENT], "probation": "200ms"}
    swarmctl = Operator(lab, "second", name="second", agents=agents, mesh={"network": "10.78.0.0/24", "port": 51821})
    old = released_swarmctl(tmp_path / "old", "0.2")
    swarmctl.up(**old)
    stored = swarmctl.python(upgrading.STORE, **old)

    with Load(swarmctl, "upgrade", ["agent-1"], **old) as load:
        upgrade_with_a_failing_setup(swarmctl, old)
        broken = swarmctl_that_fails_on("agent-1", tmp_path / "bad")
        assert "rolled back" in swarmctl("up", "--yes", status=1, **broken).stderr
        wait_for(
            lambda: swarmctl.json("status", status=None, **old)["agents"][0]["state"] == "running", "the old agent"
        )
        load.wait_for_writes()
        swarmctl.up("--yes")
    load.assert_kept("agent-1")
    swarmctl.python(upgrading.CHECK, stored)
    wait_for(lambda: swarmctl.json("get", "runs")["value"] == VERSION, "the agent to import the new client")
    assert swarmctl.up() == []
    assert "(rolled back)" in swarmctl("audit").stdout
    owners = lab.hosts["node-1"].sh("cd /var/lib/swarmctl/second; stat -c %U _audit.log agent-1/* | sort -u")
    assert owners == "swarmctl-second", "what root does in the data folder, it does as the swarm's user"
