import csv
import io
import json
import re
import signal
from pathlib import Path

import pytest

from swarmctl.model.errors import InvalidInput
from swarmctl.ops.query.database import Scratch
from tests.support.specimens import write_specimens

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


def test_text_stays_text_in_a_table_and_in_csv(swarm):
    swarm.connect().put("=cmd\x1b[2J", -5)
    words = ("query", "select key, value, key from keys", "--prefix", "=")
    assert swarm.cli(*words).stdout.replace("\n", "").isprintable()
    [header, row] = csv.reader(io.StringIO(swarm.cli(*words, "--csv").stdout))
    assert (header, row[:2]) == (["key", "value", "key:3"], ["'=cmd\x1b[2J", "-5"])


@pytest.mark.parametrize(
    "sql",
    ["attach '{}' as other", "vacuum into '{}'", "delete from keys", "pragma query_only = 0", "select 1; select 2"],
)
def test_it_only_reads(tmp_path, sql):
    with pytest.raises(InvalidInput):
        list(Scratch(sql.format(tmp_path / "made")).run().rows)
    assert not list(tmp_path.iterdir())


def test_a_mistake_is_explained_before_any_swarm_is_asked(cli):
    assert "entries (key, time, writer, value)" in cli("query", "select vaule from keys", status=2).stderr


def test_memory_is_bounded_and_ctrl_c_ends_an_endless_query(swarm):
    assert "512 MiB" in swarm.cli("query", "select length(randomblob(900000000))", status=2).stderr
    endless = "with recursive n(i) as (select 1 union all select i + 1 from n) select i from n where i < 3"
    process = swarm.cli.spawn("query", endless, "--csv", env={"PYTHONUNBUFFERED": "1"})
    assert process.stdout.readline() == "i\n"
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
