"""One replica has trouble after trouble, and each time the cure that `status` prints is followed.

Agents write throughout, through that replica too. The last test holds the swarm to their ledger.
"""

import json
import time
from pathlib import Path

import pytest

from swarmctl.fleet.health.states import ORDINARY_LAG_SECONDS
from tests.lab.desk import Operator
from tests.lab.hosts import wait_for
from tests.lab.load import Load
from tests.support.cures import await_health, follow, troubles

pytestmark = [pytest.mark.lab, pytest.mark.long]

UNIT, CONFIG, FOLDER = "swarmctl-lab@agent-2", "/etc/swarmctl/lab", "/var/lib/swarmctl/lab/agent-2"
MAKE_AILING = f"""
cat > /srv/ailing.py
cd /etc/systemd/system
mkdir {UNIT}.service.d
start=$(sed -n '/^ExecStart=/s|-m swarmctl.replica|/srv/ailing.py|p' swarmctl-lab@.service)
printf '[Service]\\nExecStart=\\n%s\\n' "$start" > {UNIT}.service.d/ailing.conf
systemctl daemon-reload
systemctl restart {UNIT}
"""
WRITE_MUCH = """
import swarmctl
with swarmctl.connect(agent="agent-1") as swarm:
    for number in range(50):
        swarm.put(f"large/{number}", bytes(500_000), w=1)
    for _ in range(10):  # lag is counted in writes, and those that reach it meanwhile must not make up for these
        with swarm.batch() as batch:
            for _ in range(300):
                batch.incr("large/count", w=1)
"""
DRAIN = """
import asyncio, pathlib
from swarmctl.fleet.access import open_swarm
from swarmctl.fleet.inventory import load_inventory
async def drain():
    async with open_swarm(load_inventory(pathlib.Path("swarm.yaml"))) as swarm:
        await (await swarm.admin("agent-2")).drain()
asyncio.run(drain())
"""


@pytest.fixture(scope="module")
def swarmctl(lab):
    operator = Operator(lab, agents={"count": 3, "command": "exec sleep 3600", "probation": "100ms"})
    operator.up()
    lab.hosts["node-2"].sh(MAKE_AILING, input=Path(__file__).with_name("ailing_replica.py").read_text())
    return operator


@pytest.fixture(scope="module")
def load(swarmctl):
    with Load(swarmctl, "sick", ["agent-1", "agent-2", "agent-3"], pause=0.4) as running:
        yield running


@pytest.fixture
def host(lab, load):
    return lab.hosts["node-2"]


def pid(host):
    return host.sh(f"systemctl show -P MainPID {UNIT}")


def test_a_restart_cures_a_stuck_replica(swarmctl, host):
    host.sh(f"touch {FOLDER}/wedge")
    follow(swarmctl, "stuck")
    await_health(swarmctl)


def test_one_that_lags_is_shown_how_far_and_catches_up(swarmctl, host):
    host.sh(f"systemctl stop {UNIT}; touch {FOLDER}/slow")
    swarmctl.python(WRITE_MUCH)
    host.sh(f"systemctl start {UNIT}")
    time.sleep(ORDINARY_LAG_SECONDS)  # until then it is no problem, and each look would cost a second of CPU
    shown = json.loads(follow(swarmctl, "lagging", "--json").stdout)
    assert max(shown["replicas"], key=lambda each: each["behind"])["name"] == "agent-2"
    host.sh(f"rm {FOLDER}/slow")
    swarmctl("delete", "--prefix", "large/", "--yes")
    await_health(swarmctl)


def test_the_log_says_why_it_cannot_store(swarmctl, host):
    limit = f"setpriv --reuid swarmctl-lab --regid swarmctl-lab --clear-groups prlimit --pid {pid(host)} --fsize="
    host.sh(f"{limit}4096:")
    assert "refusing writes" in follow(swarmctl, "cannot-store").stdout.rpartition("listens on")[2]
    assert "not-voting" not in troubles(swarmctl), "`up` would not bring its vote back"
    host.sh(f"{limit}unlimited:")
    await_health(swarmctl)


def test_up_ends_a_drain_that_was_cut_short(swarmctl, host):
    host.sh(f"touch {CONFIG}/unfinished")
    swarmctl.python(DRAIN)
    follow(swarmctl, "draining")
    await_health(swarmctl)


def test_up_brings_back_the_vote_of_a_server_that_alone_got_a_new_epoch(swarmctl, host):
    config = json.loads(host.sh(f"cat {CONFIG}/config.json"))
    config |= {name: config[name] + 1 for name in ("number", "epoch")}
    host.sh(f"cat > {CONFIG}/config.json; kill -HUP {pid(host)}", input=json.dumps(config, indent=1) + "\n")
    follow(swarmctl, "not-voting")
    await_health(swarmctl)


def test_up_starts_its_agent(swarmctl, host):
    host.sh("systemctl stop swarmctl-lab.agent@agent-2")
    follow(swarmctl, "agent-stopped")
    await_health(swarmctl)


def test_sync_fills_a_new_store_that_one_peer_cannot_reach(swarmctl, host):
    swarmctl("put", "kept", "1", "--write", "all")
    with host.dropping("iifname sw-lab ip saddr 10.77.0.3"):
        host.sh(f"systemctl stop {UNIT}; rm {FOLDER}/store.sqlite3*; systemctl start {UNIT}")
        follow(swarmctl, "syncing", status=(0, 3))
        assert swarmctl.json("get", "kept", "--agent", "agent-2")["value"] == 1
    await_health(swarmctl)


def test_the_log_shows_each_crash(swarmctl, host):
    def crash():
        host.sh(f"kill -9 {pid(host)}")
        crashes[0] += 1
        wait_for(lambda: host.sh(f"journalctl -u {UNIT}").count("did not stop cleanly") == crashes[0], "its start")

    crashes = [earlier := host.sh(f"journalctl -u {UNIT}").count("did not stop cleanly")]
    crash()
    assert follow(swarmctl, "restarted").stdout.count("did not stop cleanly") == earlier + 1
    crash()
    crash()
    assert follow(swarmctl, "replica-crash-loop").stdout.count("did not stop cleanly") == earlier + 3


def test_nothing_that_was_acknowledged_is_lost(load):
    load.wait_for_writes()
    load.stop()
    load.assert_kept("agent-2")
