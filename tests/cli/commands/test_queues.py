import json

import pytest

import swarmctl
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def swarm(make_module_swarm):
    return make_module_swarm(3)


def counts(swarm, name):
    [found] = [each for each in swarm.json("queue", "list")["queues"] if each["name"] == name]
    return [found[state] for state in ("ready", "delayed", "running", "dead")]


def test_a_file_is_put_whole_or_not_at_all_and_only_once(swarm, tmp_path):
    (path := tmp_path / "urls.txt").write_text("a\r\n\r\nb\r\na\r\n", encoding="utf-16")
    assert "Line 1 of" in swarm.cli("queue", "put", "file", "--file", path, status=2).stderr
    assert swarm.json("queue", "put", "file", "--file", path, "--string")["added"] == 3
    again = swarm.json("queue", "put", "file", "--file", "-", "--string", input="b\nc\na\n")
    assert (again["added"], again["known"]) == (1, 2)
    assert [swarm.connect().queue("file").take().value for _ in range(4)] == ["a", "b", "a", "c"]
    assert "file" in swarm.cli("queue", "show", "fiel", status=2).stderr


def test_tasks_are_shown_retried_and_dropped(swarm):
    queue = swarm.connect().queue("jobs")
    for name in ("dead", "dead too", "running", "ready"):
        queue.put({"n": name}, id=name)
    swarm.cli("queue", "put", "jobs", "later", "--id", "later", "--delay", "1h")
    for _ in range(2):
        queue.take().fail("it \x1b[2Jbroke", retry=False)
    queue.take(ttl=600)
    shown = swarm.cli("queue", "show", "jobs").stdout
    assert "running on agent-1" in shown and "broke" in shown and "\x1b" not in shown
    assert [each["name"] for each in swarm.json("top", "--interval", "200ms")["queues"]].count("jobs") == 1
    assert 'queue="jobs",state="dead"} 2' in swarm.cli("metrics").stdout
    stuck = "select id, value ->> 'n' as n from tasks where state = 'dead' and attempts > 0 order by 1"
    assert swarm.json("query", stuck, "--prefix", "jobs")["rows"][0] == {"id": "dead", "n": "dead"}
    assert swarm.json("queue", "retry", "jobs", "dead", "ready", status=1)["changed"] == ["dead"]
    assert counts(swarm, "jobs") == [2, 1, 1, 1]
    swarm.cli("queue", "drop", "jobs", status=2)
    assert swarm.json("queue", "drop", "jobs", "--yes", status=1)["unchanged"] == ["running"]
    assert not queue.put("anew", id="dead").repeated


def test_a_job_is_paused_released_cancelled_and_dropped_and_its_queue_then_goes(swarm):
    queue = swarm.connect().queue("flow")
    queue.put_many({"j1/a": 1, "j1/b": 2})
    swarm.cli("queue", "put", "flow", "3", "--id", "sum", "--after", "j1/a", "--after", "j1/b", "--timeout", "10m")
    with pytest.raises(KeyError), queue.take():
        raise KeyError("choices")
    assert 'raise KeyError("choices")' in swarm.cli("queue", "show", "flow", "j1/a").stdout
    held = queue.take(ttl=600)
    swarm.cli("queue", "pause", "flow")
    shown = swarm.cli("queue", "show", "flow").stdout
    assert "flow (paused)" in shown and "blocked, after 2 tasks" in shown
    refused = swarm.cli("queue", "drop", "flow", "j1/*", held.id, status=1).stderr
    assert "Not in the queue, so left alone: j1/*" in refused and f"Running, so left alone: {held.id}" in refused
    assert swarm.json("queue", "release", "flow", held.id)["changed"] == [held.id]
    with pytest.raises(swarmctl.LeaseLost):
        held.done()
    assert swarm.json("queue", "cancel", "flow", "--prefix", "j1/")["changed"] == ["j1/a", "j1/b"]
    assert queue.wait("sum", 60).state == "cancelled"
    assert swarm.json("queue", "resume", "flow")["changed"]
    swarm.cli("queue", "drop", "flow", "--yes")
    wait_for(lambda: all(each["name"] != "flow" for each in swarm.json("queue", "list")["queues"]), "it to go")


@pytest.mark.parametrize("out, back", [("backup", "restore"), ("export", "import")])
def test_tasks_survive_in_backups_and_exports(swarm, make_swarm, tmp_path, out, back):
    queue = swarm.connect().queue(out)
    for name in ("done", "dead", "running", "ready"):
        queue.put(name.encode(), id=name, priority=1)
    queue.put("later", id="later", delay=3600)
    queue.put("join", id="join", after=["done", "ready"], timeout=600)
    queue.put("follower", id="follower", after=["gone"])
    queue.put("gone", id="gone")
    assert queue.cancel("gone") and queue.wait("follower", 60).state == "cancelled"
    queue.take().done({"n": 1})
    results = f"select id, result ->> 'n' as n from tasks where queue = '{out}' and state = 'done'"
    wait_for(lambda: swarm.json("query", results)["rows"] == [{"id": "done", "n": 1}], "the result")
    queue.take().fail("why", retry=False)
    held = queue.take(ttl=2)
    swarm.cli(out, path := tmp_path / "file")
    other = make_swarm(1, servers=1)
    other.cli(back, path)
    copy = other.connect().queue(out)
    assert copy.put("again", id="done").repeated
    taken = {task.value: task for task in (copy.take(600, wait=30), copy.take(600, wait=30))}
    assert taken.keys() == {b"running", b"ready"}
    assert counts(other, out) == [0, 1, 2, 1]
    assert [each.error for each in copy.tasks() if each.state == "dead"] == ["why"]
    assert (copy.get("done").result, copy.get("join").state, copy.get("join").timeout) == ({"n": 1}, "blocked", 600)
    taken[b"ready"].done()
    assert copy.take(wait=60).id == "join"
    assert copy.retry("gone") and copy.get("follower").state == "blocked"
    if back == "restore":
        assert taken[b"running"].token > held.token
    else:
        assert other.json("import", path)["tasks"] == 0
        bad = json.dumps({"queue": "q", "id": "a", "value": 1, "priorty": 2})
        assert "priority" in other.cli("import", "-", input=bad, status=2).stderr


def test_a_put_right_after_a_cut_goes_to_the_side_that_can_commit_it_and_a_done_names_the_majority(make_swarm):
    swarm = make_swarm(3, quorum={"timeout": "3s"})
    for server in ("s1", "s3"):
        swarm.cli("drill", "partition", server)
        assert swarm.json("queue", "put", "cut", server, "--string")["committed"]
        swarm.cli("drill", "heal")

    (queue := swarm.connect("agent-1").queue("held")).put("work")
    task = queue.take(ttl=3600, wait=30)
    swarm.cli("drill", "partition", "s1")
    with pytest.raises(swarmctl.Unavailable, match="agent-1 reaches no majority"):
        task.done()
    swarm.cli("drill", "heal")
    wait_for(lambda: not queue.counts().unfinished, "the `done` to get through")
