"""Troubles that take minutes to show, and that nobody is watching for. This file mostly waits."""

import re
import shlex

import pytest

from tests.lab.desk import Operator
from tests.lab.hosts import wait_for
from tests.lab.load import under_load
from tests.support.cures import await_health, follow, troubles
from tests.support.webhook import SECRET

pytestmark = [pytest.mark.lab, pytest.mark.long]

WORKER = """\
import os, swarmctl
jobs = swarmctl.connect().queue("jobs")
while True:
    if task := jobs.take(ttl=60, wait=60):
        task.done() if os.environ["MODEL"] == "qwen" else task.fail("no such model", retry=False)
"""


def test_an_agent_that_crashes_every_33_seconds_and_a_dead_queue_are_problems_and_alerts(lab):
    def hears(words):
        return wait_for(lambda: webhook.messages(words), f"the webhook to hear {words!r}", 240)

    leaky = {"count": 1, "command": "sleep 33; echo out of handles; exit 1"}
    worker = {"count": 2, "command": ["python3", "-c", WORKER], "env": {"MODEL": "qwne"}}
    swarmctl = Operator(lab, agents={"probation": "100ms", "groups": {"leaky": leaky, "worker": worker}})
    with swarmctl.webhook(after="2s") as webhook:
        url = (file := swarmctl.folder / "chat.url").read_text()
        file.write_text(url.replace(SECRET, "mistyped"))
        swarmctl.up()
        with under_load(swarmctl, "night", ["leaky-1", "worker-1", "worker-2"]):
            for number in range(3):
                swarmctl("queue", "put", "jobs", number)
            wait_for(lambda: webhook.messages("dead-tasks", status=404), "a message to be turned down")
            file.write_text(url)
            follow(swarmctl, "alerts-failing", status=(0, 3))
            assert "Run `swarmctl queue retry jobs`" in hears("PROBLEM dead-tasks")[0]
            [alert] = hears("PROBLEM agent-crash-loop")

            found = troubles(swarmctl)
            assert alert.endswith(f"{found['agent-crash-loop']['text']}\nRun `{found['agent-crash-loop']['cure']}`")
            assert "out of handles" in follow(swarmctl, "agent-crash-loop").stdout
            show = re.search("`swarmctl (queue show.*?)`", found["dead-tasks"]["text"])[1]
            assert "no such model" in swarmctl(*shlex.split(show)).stdout

            leaky["command"], worker["env"] = "exec sleep 3600", {"MODEL": "qwen"}
            swarmctl.edit()
            lab.hosts["node-3"].sh("systemctl stop swarmctl-lab.alerts")
            follow(swarmctl, "alerter-down")
            follow(swarmctl, "dead-tasks")
            for kind in ("dead-tasks", "agent-crash-loop"):
                hears(f"OVER {kind}")
        await_health(swarmctl)
        assert not {"alerts-failing", "alerter-down"} & troubles(swarmctl).keys()
        wait_for(lambda: swarmctl.json("queue", "show", "jobs", status=None).get("tasks") == [], "the tasks to be done")
