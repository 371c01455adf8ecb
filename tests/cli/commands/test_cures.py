"""No kind of trouble is left without a test that follows its cure. Most of those are in the lab."""

import re
from pathlib import Path

from swarmctl.fleet.health.problems import SENTENCES
from tests.support.cures import await_health, follow

ON_SERVERS = ("clock-off", "clocks-disagree", "disk-full")
"""Their cures are no commands of swarmctl's."""


def test_the_cure_for_a_drill_works(swarm):
    """Only a local swarm can have one."""
    swarm.cut("s1")
    follow(swarm.cli, "drill")
    await_health(swarm.cli)


def test_some_test_follows_the_cure_of_every_kind_of_trouble():
    tests = "".join(path.read_text() for path in Path(__file__).parents[2].rglob("test_*.py"))
    assert set(re.findall(r'\bfollow\([\w.]+, "([a-z-]+)"', tests)) | set(ON_SERVERS) == SENTENCES.keys()
    assert all(re.search(rf'"ssh", .*cure_for\(swarmctl, "{kind}"\)', tests) for kind in ON_SERVERS)
