"""The cures that `status` prints for a replica in trouble. The last test sees that no kind of trouble is left out."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from swarmctl.fleet.health.problems import SENTENCES
from swarmctl.fleet.health.states import ORDINARY_LAG_SECONDS
from swarmctl.model.errors import SwarmError
from swarmctl.replica.server_files import UNFINISHED_FILE
from tests.faults.meddling import replica_command
from tests.support.cures import await_health, follow, troubles
from tests.support.waiting import wait_for

WEDGED = """
import os, sqlite3, threading, time
def wedge():
    while not os.path.exists({flag!r}):
        time.sleep(0.05)
    db = sqlite3.connect({store!r}, isolation_level=None, timeout=60)
    db.execute("BEGIN IMMEDIATE")
    os.unlink({flag!r})
    threading.Event().wait()
threading.Thread(target=wedge, daemon=True).start()
"""
"""On a flag, it takes its own store's lock for good. So nothing but its end can cure it."""
SLOW_LINK = """
import os
from swarmctl.protocol.replication.pull import Pulls
async def ask(pulls, *arguments, real=Pulls._ask, **options):
    await pulls._env.scheduler.sleep(2 * os.path.exists({flag!r}))
    return await real(pulls, *arguments, **options)
Pulls._ask = ask
"""
"""While the flag is there, each page of what it has missed takes 2 s."""


@pytest.fixture(scope="module")
def swarm(make_module_swarm):
    return make_module_swarm(3)


@contextmanager
def replica_with(swarm, name, fault="", flag=None):
    """Starts one that has stopped, from the release that the others run."""
    [release] = (swarm.home / "swarms" / swarm.name / "releases").iterdir()
    program = fault.format(store=str(swarm.store(name)), flag=str(flag))
    program += "import runpy; runpy.run_module('swarmctl.replica', run_name='__main__')"
    with subprocess.Popen([sys.executable, "-c", program, *replica_command(swarm, name)[3:]], cwd=release) as replica:
        try:
            yield replica
        finally:
            replica.terminate()
    swarm.up()


def test_a_restart_cures_a_stuck_replica(swarm, tmp_path):
    swarm.kill("agent-3", signal=signal.SIGTERM)
    with replica_with(swarm, "agent-3", WEDGED, flag := tmp_path / "wedge") as replica:
        await_health(swarm.cli)
        flag.touch()
        wait_for(lambda: not flag.exists(), "the replica to be wedged")
        assert swarm.connect().put("missed", 1, w=2).wait(30)
        follow(swarm.cli, "stuck")
        await_health(swarm.cli)
        assert replica.poll() is not None and swarm.connect("agent-3").get("missed").value == 1


def test_a_replica_that_lags_is_shown_how_far(swarm, tmp_path):
    swarm.kill("agent-3", signal=signal.SIGTERM)
    client = swarm.connect()
    for number in range(60):
        client.put(f"large/{number}", bytes(500_000), w=1)
    (flag := tmp_path / "slow").touch()
    with replica_with(swarm, "agent-3", SLOW_LINK, flag):

        def lag():
            with suppress(SwarmError):
                return swarm.admin("agent-3", "status").lag_seconds

        wait_for(lambda: (lag() or 0) > ORDINARY_LAG_SECONDS, "it to fall behind", 60)
        shown = json.loads(follow(swarm.cli, "lagging", "--json").stdout)
        assert [each["behind"] > 0 for each in shown["replicas"]] == [False, False, True]
        flag.unlink()
        await_health(swarm.cli)


def test_the_log_says_why_a_replica_cannot_store(make_swarm):
    swarm = make_swarm(3)
    pid, usual = swarm.pid("agent-2"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1 << 20, usual[1]))
    receipt = swarm.connect().put("too large", os.urandom(2 << 20), w="all")
    assert "refusing writes" in follow(swarm.cli, "cannot-store").stdout
    assert "not-voting" not in troubles(swarm.cli), "`up` would not bring its vote back"
    resource.prlimit(pid, resource.RLIMIT_FSIZE, usual)
    assert receipt.wait(60)
    await_health(swarm.cli)


def test_up_ends_a_drain_that_was_cut_short(swarm):
    (swarm.config_dir("s2") / UNFINISHED_FILE).touch()
    swarm.admin("agent-2", "drain")
    follow(swarm.cli, "draining")
    await_health(swarm.cli)


def test_a_drill_is_healed_and_a_key_of_two_kinds_explained(swarm):
    swarm.cut("s1")
    swarm.connect("agent-1").put("raced", 0, w=1)
    swarm.connect("agent-2").incr("raced", w=1)
    swarm.cut("s1", "s2")
    follow(swarm.cli, "drill")
    await_health(swarm.cli)
    assert "register and counter at once" in follow(swarm.cli, "several-kinds", status=(0, 3)).stdout


def test_sync_fills_a_new_store_and_names_the_replica_that_it_still_needs(make_swarm):
    swarm = make_swarm(3)
    assert swarm.connect().put("kept", 1, w="all").wait(30)
    swarm.kill("agent-2", "agent-3", signal=signal.SIGTERM)
    shutil.rmtree(swarm.data_dir("agent-3"))
    with replica_with(swarm, "agent-3"):
        assert "agent-2" in follow(swarm.cli, "syncing", status=3).stderr
        assert swarm.admin("agent-3", "slots", "kept")
        follow(swarm.cli, "no-majority")
        await_health(swarm.cli)


def test_up_brings_back_the_vote_of_a_server_that_alone_got_a_new_epoch(swarm):
    config = replace(swarm.config, number=swarm.config.number + 1, epoch=swarm.config.epoch + 1)
    (swarm.config_dir("s3") / "config.json").write_text(config.to_json())
    swarm.admin("agent-3", "reload")
    follow(swarm.cli, "not-voting")
    await_health(swarm.cli)


def test_the_log_shows_each_crash_of_a_replica(make_swarm):
    swarm = make_swarm(1, servers=1)
    for crashes in (1, 2, 3):
        swarm.kill("agent-1")
        swarm.up()
        if crashes == 1:
            assert follow(swarm.cli, "restarted").stdout.count("did not stop cleanly") == 1
    assert follow(swarm.cli, "replica-crash-loop").stdout.count("did not stop cleanly") == 3


def test_some_test_follows_the_cure_of_every_kind_of_trouble():
    tests = "".join(path.read_text() for path in Path(__file__).parents[2].rglob("test_*.py"))
    assert set(re.findall(r'\b(?:follow|cure_for)\([\w.]+, "([a-z-]+)"', tests)) == SENTENCES.keys()
