"""The alerters of a real local swarm, and a mock that hears them."""

import asyncio
import errno
import os
import shlex
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from swarmctl.fleet.alerts.alerter import Alerter
from swarmctl.fleet.alerts.turns import first_in_line
from swarmctl.fleet.local.daemons import holder_of
from swarmctl.fleet.supervisor.folders import ServerFolders
from swarmctl.model.swarm.reports import AlerterReport
from swarmctl.replica.server_report import last_alerter_report
from tests.support.cures import cure_for
from tests.support.waiting import wait_for
from tests.support.webhook import SECRET, mock_webhook


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    with mock_webhook(tmp_path_factory.mktemp("mock") / "notes") as running:
        yield running


@pytest.fixture(scope="module")
def swarm(make_module_swarm, mock, tmp_path_factory):
    agents = {"count": 3, "source": ".", "command": "env; ls; exec sleep 600", "probation": "100ms"}
    swarm = make_module_swarm(agents, up=False)
    swarm.edit(alerts=mock.write_urls(swarm.path.parent) | {"after": "2s"})
    swarm.link_release(tmp_path_factory.getbasetemp() / "releases")
    swarm.up()
    return swarm


def alerter(swarm, server):
    return holder_of(swarm.runtime_dir(server) / "_alerter.lock")


def hears(mock, word, **options):
    return wait_for(lambda: mock.messages(word, **options), f"the webhook to hear {word!r}", timeout=90)


def beats(mock):
    before = len(mock.requests("GET"))
    wait_for(lambda: len(mock.requests("GET")) > before, "a heartbeat", timeout=90)


def warnings(swarm):
    return {each["kind"]: each for each in swarm.json("status", status=(0, 3))["warnings"]}


def test_the_death_of_the_server_that_sends_is_told_once_and_its_cure_works(swarm, mock):
    beats(mock)
    assert swarm.up().changes == ()
    os.kill(alerter(swarm, "s1"), signal.SIGKILL)
    swarm.kill("agent-1")
    [message] = hears(mock, "PROBLEM replica-down")
    [problem] = [each for each in swarm.json("status", status=3)["problems"] if each["kind"] == "replica-down"]
    assert message == f"[{swarm.name}] PROBLEM replica-down: {problem['text']}\nRun `{problem['cure']}`"
    assert cure_for(swarm.cli, "alerter-down") == problem["cure"]
    swarm.cli(*shlex.split(problem["cure"])[1:])
    hears(mock, "OVER replica-down: agent-1")
    beats(mock)
    assert len(mock.messages(" replica-down")) == 2 and "alerter-down" not in warnings(swarm)


def test_a_failed_message_is_tried_again_and_the_heartbeat_waits_for_it(swarm, mock):
    mock.status = 503
    jobs = swarm.connect().queue("jobs")
    jobs.put("work")
    jobs.take(wait=30).fail("no such model", retry=False)
    wait_for(lambda: len(mock.messages(status=503)) >= 4, "a second server to try", timeout=90)
    before = len(mock.requests("GET"))
    wait_for(lambda: len(warnings(swarm)["alerts-failing"]["names"]) == 3, "all three to try", timeout=90)
    assert "answers 503" in warnings(swarm)["alerts-failing"]["text"]
    assert len(mock.requests("GET")) == before
    mock.status = 200
    hears(mock, "PROBLEM dead-tasks")
    beats(mock)
    wait_for(lambda: "alerts-failing" not in warnings(swarm), "the warning to go")


def test_an_alerter_that_cannot_look_says_so_and_gives_up_its_turn(swarm, tmp_path, monkeypatch):
    def failing_disk(*folders):
        raise OSError(errno.EIO, "Input/output error")

    async def first_complaint():
        running = asyncio.create_task(Alerter(ServerFolders(swarm.config_dir("s1"), tmp_path, tmp_path)).run())
        while not (report := last_alerter_report(tmp_path)).error and not running.done():
            await asyncio.sleep(0.05)
        return report

    monkeypatch.setattr("swarmctl.fleet.alerts.alerter.report_on_server", failing_disk)
    report = asyncio.run(first_complaint())
    assert "Input/output error" in report.error and first_in_line("s1", {"s1": report, "s2": AlerterReport()}) == "s2"


def test_the_urls_reach_no_agent_log_or_argument_list(swarm, mock):
    mock.write_urls(swarm.path.parent)
    (chat := swarm.path.with_name("chat.url")).write_text(chat.read_text().replace("chat", "other"))
    seen = [swarm.cli(*words.split(), status=(0, 3)) for words in ("up --dry-run", "up", "status --json", "metrics")]
    assert "alerts" in seen[0].stdout and SECRET not in str(seen)
    for path in (*swarm.server_dir("").rglob("*"), *swarm.runtime_dir("s1").parent.rglob("*")):
        with suppress(FileNotFoundError):
            assert not path.is_file() or (SECRET.encode() in path.read_bytes()) == (path.name == "alerts.json"), path
    for server in ("s1", "s2", "s3"):
        assert (swarm.config_dir(server) / "alerts.json").stat().st_mode & 0o077 == 0
        for part in ("cmdline", "environ"):
            assert SECRET.encode() not in Path(f"/proc/{alerter(swarm, server)}/{part}").read_bytes()


def test_down_stops_the_alerters_and_taking_them_out_asks(swarm):
    swarm.down()
    assert not any(alerter(swarm, server) for server in ("s1", "s2", "s3"))
    swarm.up()
    assert alerter(swarm, "s2")
    swarm.edit(alerts=None, agents={"count": 3})
    assert "nobody will be told" in swarm.cli("up", "--dry-run").stdout
    assert all(change.destructive for change in swarm.up().changes if change.name == "alerts")
    assert not alerter(swarm, "s2") and not (swarm.config_dir("s2") / "alerts.json").exists()
