"""Schedules on a real local swarm."""

import re

NIGHTLY = {"queue": "reports", "cron": "0 3 29 2 *", "timezone": "Asia/Tokyo", "value": {"kind": "leap"}}


def test_a_schedule_is_added_without_a_restart_fires_and_is_shown(make_swarm):
    swarm = make_swarm(3, schedules=[NIGHTLY])
    assert re.search(r"0 3 29 2 \* in Asia/Tokyo.*leap", swarm.cli("queue", "show", "reports").stdout)
    (shown,) = swarm.json("queue", "show", "reports")["schedules"]
    assert shown["next"] % 86400 == 18 * 3600

    pid = swarm.pid("agent-1")
    swarm.edit(schedules=[NIGHTLY, {"queue": "ticks", "every": "1s", "value": [1], "max_attempts": 2}])
    assert [change.subject for change in swarm.up().changes] == ["schedule of ticks"]
    task = swarm.connect().queue("ticks").take(wait=30)
    assert (task.value, task.max_attempts) == ([1], 2) and re.fullmatch(r"[-0-9]+T[0-9:]+Z/\w{8}", task.id)
    assert swarm.pid("agent-1") == pid and not swarm.up().changes
