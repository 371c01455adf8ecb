import csv
import io
import json
import re
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.specimens import write_specimens
from tests.support.waiting import wait_for

MANUAL = (Path(__file__).parents[3] / "docs/query.md").read_text()


@pytest.fixture(scope="module")
def swarm(make_module_swarm):
    return make_module_swarm(3)


def rows(swarm, sql, *options):
    return [list(row.values()) for row in swarm.json("query", sql, *options)["rows"]]


def test_the_manuals_questions_are_answered(swarm):
    for agent, tokens in (("agent-1", 5), ("agent-2", 7), ("agent-1", 1)):
        swarm.connect(agent).append("events/llm", {"tokens": tokens}, w=1)
    swarm.connect("agent-3").put("failed/1", {"error": "x" * 5000}, w=1)
    swarm.connect().queue("crawl").put("page", id="poison")
    swarm.connect().queue("crawl").take().fail("why", retry=False)
    with swarm.connect("agent-2").claim("jobs/1", ttl=600):
        spent, failed, stuck, tasks, disk = (
            rows(swarm, sql) for sql in re.findall("```sql\n(.*?)```", MANUAL, re.DOTALL)
        )
    assert [(row[1], row[-1]) for row in tasks] == [("poison", "why")]
    assert [row[:2] for row in stuck] == [["jobs/1", "agent-2"]]
    assert spent == [["agent-2", 7], ["agent-1", 6]]
    assert failed == [["failed/1", "agent-3", "x" * 5000]]
    assert [row[:2] for row in disk] == [["failed", 1], ["events", 1]] and disk[0][2] > 5000
    swarm.cli("delete", "events/llm", "failed/1", "--write", "all")


def test_the_tables_hold_what_an_export_does(swarm):
    write_specimens(swarm)
    client = swarm.connect()
    client.put("long", [-1])
    client.shard("long", "log")
    with client.batch() as batch:
        for number in range(2000):
            batch.append("long", [number, "x" * 600])
    exported = map(json.loads, swarm.cli("export").stdout.splitlines())
    lines = {line["key"]: line for line in exported if "queue" not in line}
    logs = {key: line["value"] for key, line in lines.items() if line["kind"] == "log"}
    assert {
        key: (kind, value and json.loads(value))
        for key, kind, value in rows(swarm, "select key, kind, value from keys")
    } == {key: (line["kind"], None if key in logs else line.get("rows", line["value"])) for key, line in lines.items()}
    assert sorted(
        (key, json.dumps(json.loads(value))) for key, value in rows(swarm, "select key, value from entries")
    ) == sorted((key, json.dumps(value)) for key, values in logs.items() for value in values)
    assert rows(swarm, "select count(*) from keys join entries using (key)", "--prefix", "long") == [[2001]]


def test_a_query_agrees_with_a_scan_after_a_restore(swarm, make_swarm, tmp_path):
    swarm.connect().put("restored", 1)
    swarm.cli("backup", tmp_path / "backup")
    client = (copy := make_swarm(1, servers=1)).connect()
    assert client.query("select * from keys") == []
    copy.cli("restore", tmp_path / "backup")
    scanned = [{"key": read.key, "kind": read.kind} for read in client.scan()]
    assert client.query("select key, kind from keys order by key") == scanned != []


def test_the_manuals_example_runs(swarm):
    exec(re.search("```python\n(.*?)```", MANUAL, re.DOTALL)[1], {"swarm": swarm.connect()})
    swarm.cli("delete", "notes/1", "--write", "all")


def test_text_stays_text_in_a_table_and_in_csv(swarm):
    swarm.connect().put("=cmd\x1b[2J", -5)
    words = ("query", "select key, value, key from keys", "--prefix", "=")
    assert swarm.cli(*words).stdout.replace("\n", "").isprintable()
    [header, row] = csv.reader(io.StringIO(swarm.cli(*words, "--csv").stdout))
    assert (header, row[:2]) == (["key", "value", "key:3"], ["'=cmd\x1b[2J", "-5"])


def test_a_mistake_is_explained(swarm):
    assert "entries (key, time, writer, value)" in swarm.cli("query", "select vaule from keys", status=2).stderr
    assert "--where: That is not JSON" in swarm.cli("find", "--where", "topic=raft", status=2).stderr


def test_parameters_are_numbers_or_text(swarm):
    assert rows(swarm, "select ?, ?, ?, ?", "7", "1.5", "007", "'; --") == [[7, 1.5, "007", "'; --"]]


def test_the_operator_gets_more_than_an_agent_may(swarm):
    many = "with recursive n(i) as (select 1 union all select i + 1 from n limit 40) select i, zeroblob(1e6) from n"
    assert [row[0] for row in rows(swarm, many)] == list(range(1, 41))


def test_find_shows_the_best_first(swarm):
    for number, title in enumerate(["split brain \x1b[2J", "brain"]):
        swarm.connect().put(f"notes/{number}", {"title": title, "embedding": [1, number]}, w="all").wait(30)
    found = swarm.json("find", "notes/", "--near", "[1, 1]", "--where", '{"title": {"$gt": "a"}}')["reads"]
    assert [(read["key"], round(read["score"], 2)) for read in found] == [("notes/1", 1), ("notes/0", 0.71)]
    shown = swarm.cli("find", "--text", "split brains").stdout
    assert "notes/0" in shown and "notes/1" not in shown and "\x1b" not in shown


def test_ctrl_c_ends_an_endless_query(swarm):
    def cpu_seconds():
        return sum(worker.cpu_times().user for each in replicas for worker in each.children())

    replicas = [psutil.Process(swarm.pid(name)) for name in swarm.agents]
    before = cpu_seconds()
    endless = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"
    process = swarm.cli.spawn("query", endless, "--timeout", "100")
    wait_for(lambda: cpu_seconds() > before + 0.5, "the query to start")
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=30)[1], process.returncode) == ("", 130)


@pytest.mark.parametrize(
    "command", [("query", "select key, value from keys", "--csv", "--prefix", "names/"), ("keys", "names/")]
)
def test_what_goes_to_a_file_is_utf_8_whatever_the_locale(swarm, command):
    swarm.connect().put("names/Mië", "Mië")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    written = swarm.cli.spawn(*command, env=ascii_only, text=False).communicate(timeout=60)[0]
    assert "names/Mië".encode() in written and b"\\" not in written
