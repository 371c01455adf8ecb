"""The example's workers on real servers, through kills and a partition, and the replicas' HTTP side there."""

import pytest
import yaml

from tests.examples.workload import EXAMPLES, LEASE_LINES, assert_done, inventory_fields, put_tasks
from tests.lab.desk import Operator
from tests.lab.hosts import wait_for

pytestmark = pytest.mark.lab

TASKS = 120
SCRAPE = """python3 -c '
import urllib.request as web
print(web.urlopen(web.Request("http://{}/metrics", headers={{"Authorization": "Bearer " + input()}})).read().decode())'
"""


@pytest.fixture(scope="module")
def swarmctl(lab):
    """Each server has a model server of its own, on loopback."""
    for host in lab.hosts.values():
        start = "cat > /srv/stand_in.py; systemd-run --unit model python3 /srv/stand_in.py --seconds 0.3"
        host.sh(start, input=(EXAMPLES / "stand_in.py").read_text())
    operator = Operator(lab)
    fields = inventory_fields(operator.folder, 6, "http://127.0.0.1:8000/v1")
    (operator.folder / ".env").write_text("OPENAI_API_KEY=sk-for-the-lab\n")
    fields["agents"] |= {"env_file": ".env", "setup": "id -un > built-by"}
    operator.edit(**fields)
    operator.up()
    return operator


def add_tasks(swarmctl, numbers):
    swarmctl(*put_tasks(swarmctl.folder / "tasks.jsonl", numbers))


def workers(host):
    return host.sh("pgrep -f 'observed_[w]orker' || :").split()


def test_agents_are_built_and_run_unprivileged_with_their_secrets_kept_close(lab, swarmctl):
    host = lab.hosts["node-1"]
    pid = workers(host)[0]
    user, builder = host.sh(f"stat -c %U /proc/{pid}; cat /proc/{pid}/cwd/built-by").split()
    assert user.endswith("-" + host.sh(f"grep -z ^SWARMCTL_AGENT= /proc/{pid}/environ")[15:-1])
    assert builder.endswith("-agent-0")
    assert "OPENAI_API_KEY=sk-for-the-lab" in host.sh(f"cat /proc/{pid}/environ")
    assert host.sh("stat -c %a $(grep -rl sk-for-the-lab /etc /run/swarmctl /var/lib/swarmctl) | sort -u") == "600"
    assert "sk-for-the-lab" not in host.sh("journalctl -a; ps -efww")


def test_every_task_is_done_and_no_two_leases_overlap(lab, swarmctl):
    def finished_on(server):
        log = "journalctl -u 'swarmctl-lab.agent@*'"
        return lab.hosts[server].sh(log).count("lease released")

    # In two lots, so that however quick the workers are, there is work during the partition.
    add_tasks(swarmctl, range(TASKS // 2))
    wait_for(lambda: finished_on("node-3"), "a first task")
    lab.hosts["node-2"].sh(f"kill -9 {' '.join(workers(lab.hosts['node-2']))}")
    with lab.hosts["node-3"].cut_off():
        before = finished_on("node-1")
        add_tasks(swarmctl, range(TASKS // 2, TASKS))
        lab.hosts["node-1"].sh(f"kill -9 {workers(lab.hosts['node-1'])[0]}")
        wait_for(lambda: finished_on("node-1") >= before + 5, "the majority to go on working")
    wait_for(lambda: len(swarmctl.json("keys", "results/")["keys"]) == TASKS, "every result", seconds=240)

    pids = swarmctl.pids()
    swarmctl.edit(agents=swarmctl.inventory["agents"] | {"command": "exec sleep 3600"})  # so the figures stand still
    swarmctl.up()
    assert swarmctl.pids() == pids
    assert_done(TASKS, swarmctl("export").stdout, swarmctl.json("rollup"), swarmctl(*LEASE_LINES).stdout)


def test_one_server_scrapes_every_replica_over_the_mesh(lab, swarmctl):
    swarmctl("metrics", "--prometheus", folder := swarmctl.folder / "monitoring")
    for target in yaml.safe_load((folder / "swarmctl-targets.yml").read_text()):
        text = lab.hosts["node-1"].sh(SCRAPE.format(*target["targets"]), input=(folder / "swarmctl-token").read_text())
        assert f'replica="{target["labels"]["replica"]}"' in text


def test_agents_come_back_after_a_reboot(lab, swarmctl):
    host = lab.hosts["node-2"]
    host.reboot()
    running = "systemctl list-units --no-legend --state=running 'swarmctl-lab.agent@*'"
    wait_for(lambda: len(host.sh(running).splitlines()) == 2, "its two agents")
    swarmctl.wait_until_healthy()
