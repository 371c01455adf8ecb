import json
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

# The clean-up is under test, not whether a busy machine finishes it before the deadline.
PATIENT = (
    "from swarmctl.cli import main; from swarmctl.cli.terminal import interrupts; "
    "interrupts.GRACE_SECONDS = 60; main.main()"
)
BRIEF = (
    "from swarmctl.cli import main; from swarmctl.cli.commands import demo; "
    "demo.ROUND_SECONDS = demo.BUDGET_SECONDS = 1; main.main()"
)
"""Each round takes all the CPU for as long as it lasts. The story is told at full length."""


def replicas_of(home):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if str(home).encode() in path.read_bytes():
                found.append(path.parent.name)
    return found


def leftovers(home):
    return [*replicas_of(home), *home.glob("*/swarmctl-demo-*")]


def test_it_tells_the_whole_story_and_cleans_up(cli, swarmctl_home):
    text = cli("demo", "--agents", "9").stdout
    story = ["none is lost", "shard tasks/done --as counter", "times the rate", "4. Before"]
    story += ["budget: use adjust", "would not keep the result", "were granted", "wrote nothing", "rollup"]
    positions = [text.index(part) for part in story]
    assert positions == sorted(positions)
    assert leftovers(swarmctl_home) == []


def test_its_figures_add_up_and_it_clears_away_a_demo_that_was_killed(cli, swarmctl_home):
    killed = cli.spawn("demo", "--agents", "3")
    wait_for(lambda: list(swarmctl_home.glob("swarms/*/servers/*/data/*/contention.sqlite3")), "a write", timeout=120)
    killed.kill()
    killed.wait()
    assert replicas_of(swarmctl_home)

    printed, complaints = (brief := cli.spawn("demo", "--agents", "9", "--json", program=("-c", BRIEF))).communicate()
    assert brief.returncode == 0, complaints
    result = json.loads(printed)
    before, after = result["before"], result["after"]
    assert (before["conflicts"], before["lost"], result["siblings"]) == (0, 0, 2)
    assert before["retries"] > 0
    assert (result["advice"], after["lost"], after["conflicts"], after["retries"]) == ("counter", 0, 0, 0)
    budget = result["budget"]
    assert (budget["advice"], budget["sharding_refused"], budget["granted"]) == ("adjust", True, budget["tokens"])
    assert result["events_rolled_up"] == result["events"] > 0
    assert leftovers(swarmctl_home) == []


@pytest.mark.parametrize("sign", ["config", "data/*/contention.sqlite3"], ids=["while starting", "while working"])
def test_ctrl_c_leaves_nothing_behind(cli, swarmctl_home, sign):
    process = cli.spawn("demo", "--agents", "6", program=("-c", PATIENT))
    wait_for(lambda: list(swarmctl_home.glob(f"swarms/*/servers/*/{sign}")), sign, timeout=120)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=120)[1], process.returncode) == ("", 130)
    assert leftovers(swarmctl_home) == []
