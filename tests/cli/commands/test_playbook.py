import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def shared(make_module_swarm):
    return make_module_swarm(3)


@pytest.fixture
def book(tmp_path):
    def write(text):
        (path := tmp_path / "book.yaml").write_text(text)
        return path

    return write


def test_a_failure_stops_the_steps_says_where_and_cleans_up(shared, book):
    path = book("""\
steps:
  - run: put failing/a 1
  - name: Check it
    run: get failing/a
    expect: {value: true}
  - run: put failing/b 1
cleanup:
  - run: get failing/missing
  - run: put failing/c 1
""")
    outcome = shared.cli("run", path, "--json", status=1)
    assert "book.yaml, line 3: step 2 of 3 (Check it) failed: value was 1, not true." in outcome.stderr
    assert [step["state"] for step in outcome.json["steps"]] == ["passed", "failed", "not-run"]
    assert [step["state"] for step in outcome.json["cleanup"]] == ["failed", "passed"]
    assert [info.key for info in shared.connect().keys("failing/")] == ["failing/a", "failing/c"]


def test_nothing_runs_in_a_dry_run_or_before_a_mistake(shared, book):
    steps = "steps:\n- run: put untouched 'a b'\n"
    assert "swarmctl put untouched 'a b'\n" in shared.cli("run", book(steps), "--dry-run").stdout
    assert "line 3" in shared.cli("run", book(steps + "- run: run nightly\n"), status=2).stderr
    assert not shared.connect().get("untouched", r="all").exists


def test_a_step_is_repeated_until_it_passes(shared, book):
    path = book("steps:\n- {run: get gate, expect: {value.open: true}, wait: 2m}\n")
    reads = shared.admin("agent-1", "status").counters.get("reads", 0)
    running = shared.cli.spawn("run", path)
    wait_for(lambda: shared.admin("agent-1", "status").counters.get("reads", 0) > reads, "a first try")
    shared.connect().put("gate", {"open": True})
    assert running.wait(timeout=60) == 0


def test_a_write_that_is_repeated_while_pending_counts_once(shared, book):
    shared.cut("s1")
    running = shared.cli.spawn("run", book("steps:\n- {run: incr repeated, wait: 2m}\n"))
    wait_for(lambda: shared.admin("agent-1", "pending"), "the increment to be pending")
    shared.heal()
    assert running.wait(timeout=120) == 0
    assert shared.connect().get("repeated").value == 1


def test_waiting_ends_even_if_the_command_does_not(shared, book):
    stderr = shared.cli("run", book("steps:\n- {run: watch nothing, wait: 1s}\n"), status=1).stderr
    assert "after 1s of waiting" in stderr


def test_an_interrupted_playbook_goes_to_its_clean_up(shared, book):
    shared.connect().put("interrupted/a", 1)
    path = book(
        "steps:\n- run: watch interrupted/\n- run: put interrupted/b 1\ncleanup:\n- run: delete interrupted/a\n"
    )
    running = shared.cli.spawn("run", path)
    assert "interrupted/a" in running.stdout.readline()
    running.send_signal(signal.SIGTERM)
    # The step shares the pipes, so this returns only when it has ended too.
    assert "[clean-up 1 of 1]" in running.communicate(timeout=30)[1]
    assert running.returncode == 143
    assert shared.connect().keys("interrupted/") == []


def test_ctrl_c_lets_a_slow_clean_up_finish(shared, book):
    swarm = shared.connect()
    swarm.put("slow/a", 1)
    path = book(
        "steps:\n- run: put slow/b 1\ncleanup:\n- run: watch slow/\n  wait: 4s\n"
        "- run: delete slow/a\n- run: delete slow/b\n"
    )
    running = shared.cli.spawn("run", path, start_new_session=True)
    assert any("[clean-up 1 of 3]" in line for line in iter(running.stderr.readline, ""))
    os.killpg(running.pid, signal.SIGINT)  # as a terminal does
    assert running.communicate(timeout=60)[1].count("[clean-up") == 2
    assert (running.returncode, swarm.keys("slow/")) == (130, [])


def test_a_second_ctrl_c_abandons_the_clean_up_and_it_can_be_run_later(shared, book):
    shared.connect().put("abandoned/a", 1)
    text = "steps:\n- run: put abandoned/b 1\ncleanup:\n- run: {}\n"
    running = shared.cli.spawn("run", book(text.format("watch abandoned/")))
    assert any("abandoned/a" in line for line in iter(running.stdout.readline, ""))
    wait_for(lambda: running.send_signal(signal.SIGINT) or running.poll() is not None, "it to give up")
    assert "--cleanup" in running.communicate(timeout=30)[1]  # which returns only once the step has ended too
    shared.cli("run", book(text.format("delete abandoned/b")), "--cleanup")
    assert [found.key for found in shared.connect().keys("abandoned/")] == ["abandoned/a"]


def test_the_manuals_example(shared, book):
    [example] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "playbooks.md").read_text(), re.DOTALL)
    shared.cli("run", book(example), "--var", "model=qwen 3")
    assert shared.connect("agent-3").get("config/model", fresh=True).value == "qwen 3"


def test_every_bundled_playbook_is_listed_documented_and_tested(cli):
    listed = [playbook["name"] for playbook in cli("run", "--json").json["playbooks"]]
    assert listed == sorted(path.stem for path in (ROOT / "playbooks").glob("*.yaml"))
    for name in listed:
        assert f"| `{name}` |" in (ROOT / "docs" / "playbooks.md").read_text()
        assert f"test_{name.replace('-', '_')}" in globals()


def test_rolling_restart(make_swarm):
    swarm = make_swarm(2, servers=2)
    before = set(map(swarm.pid, swarm.agents))
    swarm.cli("run", "rolling-restart")
    assert {None, *before}.isdisjoint(map(swarm.pid, swarm.agents))


def test_recover_partition(shared):
    shared.cut("s3")
    for agent in ("agent-1", "agent-3"):
        shared.connect(agent).put("torn", agent)
    shared.heal()
    assert "torn" in shared.cli("run", "recover-partition").stdout.splitlines()
    assert shared.connect("agent-2").get("torn").siblings == ["agent-1", "agent-3"]


def test_replace_server(swarm, tmp_path):
    swarm.connect("agent-3").incr("total", 7, w="all")
    swarm.edit(servers=["s1", "s2", "s4"])
    swarm.cli("run", "replace-server", "--yes", "--var", f"folder={tmp_path}")
    assert list(swarm.config.by_server) == ["s1", "s2", "s4"]
    assert swarm.connect(swarm.config.by_server["s4"][0].agents[0]).get("total").value == 7
    assert len(list(tmp_path.glob("*.backup"))) == 1


def test_contention_review(shared, tmp_path):
    for agent in shared.agents:
        shared.connect(agent).put("fought-over", agent, context="")
    shared.cli("run", "contention-review", "--var", f"folder={tmp_path}")
    [page] = tmp_path.glob("*.html")
    assert "fought-over" in page.read_text()


def test_nightly(shared, make_swarm, tmp_path):
    shared.connect().append("events", 1)
    shared.cli("run", "nightly", "--var", f"folder={tmp_path}")
    [backup] = tmp_path.glob("*.backup")
    fresh = make_swarm(1, servers=1)
    fresh.cli("restore", backup)
    assert [row.count for row in fresh.connect().summary("events")] == [1]


def test_partition_drill(make_swarm):
    swarm = make_swarm(2, servers=2)
    result = swarm.json("run", "partition-drill")
    assert [
        step["command"][2] for step in result["steps"] if step["command"][0] == "drill" and step["command"][2:]
    ] == ["s1", "s2"]
    assert swarm.json("status", status=None)["cut"] == []
    assert swarm.connect().keys() == []
