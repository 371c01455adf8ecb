"""A server of the last release, whose agents shared the replicas' user, moves over with one `up`."""

import pytest

from tests.lab.desk import Operator
from tests.lab.hosts import temporary_lab, wait_for, why_no_lab
from tests.support.released import released_swarmctl, swarmctl_that_fails_on

pytestmark = pytest.mark.lab

COMMAND = """\
trap 'echo saved; exit' TERM
echo "$(id -un) $(cat /etc/swarmctl/lab/secret || echo refused)" | tee -a ~/seen
sleep 3600 & wait
"""


@pytest.fixture
def lab():
    if reason := why_no_lab():
        pytest.skip(reason)
    with temporary_lab([1]) as running:
        yield running


def test_agents_become_confined_and_the_secret_that_they_read_is_replaced(lab, tmp_path):
    (tmp_path / "old").mkdir()
    host, agents = lab.hosts["node-1"], "/var/lib/swarmctl/lab/_agents"
    swarmctl = Operator(lab, agents={"count": 1, "command": COMMAND, "probation": "200ms"})
    swarmctl.up(**released_swarmctl(tmp_path / "old"))
    seen = f"swarmctl-lab {host.sh('cat /etc/swarmctl/lab/secret')}"
    assert wait_for(lambda: host.sh(f"cat {agents}/home/seen || :"), "the agent's first line") == seen

    assert "rolled back" in swarmctl("up", status=1, **swarmctl_that_fails_on("agent-1", tmp_path / "bad")).stderr
    wait_for(lambda: host.sh(f"cat {agents}/home/seen").splitlines() == [seen] * 2, "the old agent to run again")

    swarmctl.up()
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
