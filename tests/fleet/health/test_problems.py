"""Each trouble is named by its cause, with a cure that would be accepted just then."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from swarmctl.fleet.health.problems import SENTENCES, Judgement
from swarmctl.model.errors import AccessDenied, NewerFormat
from swarmctl.model.keys.task_listing import Counts
from swarmctl.model.swarm.reports import AlerterReport, LinkQuality, StopOrder
from swarmctl.model.swarm.status import MemberState
from tests.fleet.health.imagined import HEALTHY, agent, dark, down, replica, server, silent

UP, DOCTOR, LOGS = "swarmctl up", "swarmctl doctor", "swarmctl logs agent-3"
SET_CLOCK, DU = "sudo timedatectl set-ntp true", "sudo du -xh -d2 / | sort -h | tail"
DEAF = [MemberState("agent-1", "s1", "dead"), MemberState("agent-2", "s2", "alive")]
STOPPED, STARTED_EARLIER = {"agent": StopOrder(2, True)}, {"agent": StopOrder(1, False)}
FULL = server(replica(HEALTHY, "agent-3", storage_error="disk is full", pending=3), "s3", disk_free_bytes=4096)

TROUBLES = {
    "nothing": (HEALTHY, {}),
    "a dark server": (dark(HEALTHY, "s3"), {"server-down": DOCTOR}),
    "two dark servers": (dark(dark(HEALTHY, "s3"), "s2"), {"no-majority": DOCTOR, "server-down": DOCTOR}),
    "a dark server and a replica down": (
        down(dark(HEALTHY, "s3"), "agent-2"),
        {"no-majority": f"{UP} --skip s3", "server-down": DOCTOR, "replica-down": f"{UP} --skip s3"},
    ),
    "an unknown host key": (dark(HEALTHY, "s3", AccessDenied("s3: Unknown key."), "alive"), {"login-failed": DOCTOR}),
    "a full disk": (FULL, {"disk-full": DU}),
    "a full disk, on which nothing starts": (
        server(agent(down(HEALTHY, "agent-3"), "agent-3", state="waiting"), "s3", disk_free_bytes=0, unfinished=True),
        {"disk-full": DU},
    ),
    "an interrupted upgrade": (
        server(down(silent(HEALTHY, "agent-3", NewerFormat("")), "agent-2"), "s1", held=True, agents={}),
        {"unfinished": UP},
    ),
    "a replica that an upgrade missed": (silent(HEALTHY, "agent-3", NewerFormat("")), {"replica-down": UP}),
    "a hung replica": (silent(HEALTHY, "agent-3"), {"replica-hung": "swarmctl restart agent-3 --only replicas"}),
    "a drill": (replace(HEALTHY, cut=["s3"]), {"drill": "swarmctl drill heal"}),
    "a broken link": (replica(HEALTHY, "agent-3", members=DEAF), {"cut-off": DOCTOR}),
    "a failing disk": (replica(HEALTHY, "agent-3", storage_error="I/O error"), {"cannot-store": LOGS}),
    "a decider in another epoch": (replica(HEALTHY, "agent-3", votes=False), {"not-voting": UP}),
    "a crashing replica": (replica(HEALTHY, "agent-3", recent_restarts=3), {"replica-crash-loop": LOGS}),
    "a replica that crashed": (replica(HEALTHY, "agent-3", recent_restarts=1), {"restarted": LOGS}),
    "a stuck replica": (replace(HEALTHY, stuck=["agent-3"]), {"stuck": "swarmctl restart agent-3"}),
    "lag": (replica(HEALTHY, "agent-3", lag_seconds=99), {"lagging": "swarmctl inspect clocks"}),
    "a new store": (replica(HEALTHY, "agent-3", synced=False), {"syncing": "swarmctl sync"}),
    "a removal": (replica(HEALTHY, "agent-3", draining=True), {"draining": UP}),
    "pending writes": (replica(HEALTHY, "agent-3", pending=1), {"pending": "swarmctl inspect pending"}),
    "a crashing agent": (agent(HEALTHY, "agent-3", state="crash-loop"), {"agent-crash-loop": LOGS}),
    "no supervisor": (server(HEALTHY, "s3", agents={}), {"agent-stopped": UP}),
    "a stop that a server missed": (
        server(server(HEALTHY, "s1", groups=[], agents={}, stop_orders=STOPPED), "s3", stop_orders=STARTED_EARLIER),
        {"group-stopped": "swarmctl start agent"},
    ),
    "dead tasks": (replace(HEALTHY, queues=[Counts("jobs", dead=2)]), {"dead-tasks": "swarmctl queue retry jobs"}),
    "a wrong clock": (replica(HEALTHY, "agent-3", clock_offset=60), {"clock-off": SET_CLOCK}),
    "wrong clocks": (replica(HEALTHY, "agent-3", swarm_time="disputed"), {"clocks-disagree": SET_CLOCK}),
    "older code": (replica(HEALTHY, "agent-3", release="q"), {"behind": UP}),
    "a failed backup": (replica(HEALTHY, "agent-3", backup_error="No room."), {"backup-failed": DOCTOR}),
    "little room": (server(HEALTHY, "s3", disk_free_bytes=1 << 20), {"low-disk": DOCTOR}),
    "loss": (
        replica(HEALTHY, "agent-3", links=[LinkQuality("s3", "s1", 0.25, 0.001, 40)]),
        {"lossy-link": "swarmctl inspect mesh"},
    ),
    "no alerter": (server(HEALTHY, "s3", has_alerts=True), {"alerter-down": UP}),
    "a bad webhook": (server(HEALTHY, "s3", alerter=AlerterReport(error="It said 404.")), {"alerts-failing": UP}),
}


def found(seen):
    judgement = Judgement(seen)
    return [*judgement.problems(), *judgement.warnings()]


@pytest.mark.parametrize("trouble", TROUBLES)
def test_only_the_cause_is_named(trouble):
    seen, cures = TROUBLES[trouble]
    assert {problem.kind: problem.cure for problem in found(seen)} == cures


def test_skipping_is_advised_only_with_a_majority_left():
    assert "`swarmctl up --skip s3`" in found(TROUBLES["a dark server"][0])[0].text
    for trouble in ("two dark servers", "an unknown host key"):
        assert "--skip" not in str(found(TROUBLES[trouble][0]))


def test_a_few_dead_tasks_in_a_queue_that_works_are_only_a_warning():
    judgement = Judgement(replace(HEALTHY, queues=[Counts("jobs", ready=9, dead=2)]))
    assert judgement.problems() == [] and [each.kind for each in judgement.warnings()] == ["dead-tasks"]


def test_every_kind_is_tried_and_a_real_swarm_accepts_its_cure(swarm):
    """`test_cures.py` sees that some test also follows each, in real trouble."""
    problems = [problem for seen, _ in TROUBLES.values() for problem in found(seen)]
    assert {each.kind for each in problems} | {"agent-refused", "several-kinds", "not-added"} == SENTENCES.keys()
    swarm.connect().queue("jobs").put("work", w="all")
    printed = {each.cure for each in problems} | {
        it for each in problems for it in re.findall("`(swarmctl .*?)`", each.text)
    }
    for command in sorted(printed - {SET_CLOCK, DU, "swarmctl inspect mesh", "swarmctl start agent"}):
        arguments = shlex.split(command)[1:]
        swarm.cli(*arguments, *["--yes"] * ("drop" in arguments), status=(0, 3))


def test_the_manual_has_every_kind():
    manual = (Path(__file__).parents[3] / "docs/health.md").read_text()
    assert [kind for kind in SENTENCES if f"`{kind}`" not in manual] == []
