import asyncio
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from datetime import datetime, timedelta, timezone
from itertools import count
from pathlib import Path

import pytest

from swarmctl.model.errors import InvalidInput, NewerFormat, SwarmError, Unavailable
from swarmctl.ops.backup.fetching import ServerBackup, most_complete
from swarmctl.ops.backup.restoring import restore_backup
from swarmctl.ops.backup.taking import back_up
from swarmctl.protocol.wire.snapshots import ReadSnapshot, TakeSnapshot
from swarmctl.replica.backup.archive import ArchiveReader
from swarmctl.replica.backup.schedule import is_turn_of
from tests.support.specimens import content, entries, write_specimens
from tests.support.waiting import wait_for

RULE = {"log": "events/*", "measure": ["tokens"], "every": "1h"}


@pytest.fixture(scope="module")
def source(make_module_swarm):
    swarm = make_module_swarm(3, rollups=[RULE], name="source")
    write_specimens(swarm)
    swarm.connect("agent-3").incr("spent", 3, op_id="task-41")
    swarm.admin("agent-1", "rollup")
    wait_for(lambda: swarm.connect().claim("job", ttl=0.1), "a lease")
    swarm.cli("backup", "specimens.backup")
    return swarm


@pytest.fixture
def backup(source):
    return source.path.with_name("specimens.backup")


def run_on(swarm, work):
    async def opened():
        async with swarm.open() as access:
            return await work(access)

    return asyncio.run(opened())


def fill(client, keys):
    """With enough for several pages."""
    with client.batch() as batch:
        for number in range(keys):
            batch.put(f"bulk/{number}", os.urandom(4000))


def test_a_swarm_of_another_size_gets_the_same_content_and_goes_on_from_it(source, backup, make_swarm):
    assert backup.stat().st_mode & 0o777 == 0o600
    copy = make_swarm(4, servers=2, rollups=[RULE])
    assert "Would restore" in copy.cli("restore", backup, "--dry-run").stdout
    assert copy.connect().keys() == []

    assert len(copy.json("restore", backup)["replicas"]) == 4
    old, new = source.connect(), copy.connect("agent-4")
    assert content(new) == content(old)
    assert entries(new, "events/llm") == entries(old, "events/llm")
    assert new.summary("events/llm") == old.summary("events/llm") != []

    assert copy.connect("agent-3").incr("spent", 3, op_id="task-41").repeated
    assert copy.connect("agent-3").get("spent").value == 3

    namesake = copy.connect("agent-1")
    namesake.incr("counter")
    namesake.append("events/llm", {"tokens": 5})
    copy.admin("agent-1", "rollup")
    assert namesake.get("counter").value == 43
    assert sum(row.measures["tokens"].sum for row in namesake.summary("events/llm")) == 15
    assert wait_for(lambda: new.claim("job"), "a lease").token > old.get("job").lease.token
    assert copy.admin("agent-1", "status").actor != source.admin("agent-1", "status").actor
    assert copy.json("sync")["converged"] and copy.json("status")["healthy"]
    assert "restored there already" in copy.cli("restore", backup, status=2).stderr


def test_a_backup_that_the_first_release_took_of_the_specimens_restores(source, make_swarm):
    copy = make_swarm(2, servers=1, rollups=[RULE])
    copy.cli("restore", Path(__file__).parents[2] / "faults/stores/format-1.backup")
    client, expected = copy.connect(), content(source.connect())
    del expected["spent"]
    assert content(client) == expected
    assert sum(row.measures["tokens"].sum for row in client.summary("events/llm")) == 10
    assert [client.incr("counter", op_id="new").repeated for _ in range(2)] == [False, True]


def test_a_swarm_with_data_or_with_a_replica_away_is_refused(backup, make_swarm):
    target = make_swarm(2, servers=1)
    target.connect("agent-2").put("mine", 1)
    assert "has data" in target.cli("restore", backup, status=2).stderr
    target.kill("agent-2")
    assert "agent-2 is away" in target.cli("restore", backup, status=1).stderr
    assert list(content(target.connect())) == ["mine"]


def test_a_backup_under_load_is_one_instant_and_an_interrupted_restore_finishes(make_swarm, tmp_path):
    swarm, path, stop = make_swarm(2, servers=2), tmp_path / "busy.backup", threading.Event()
    client = swarm.connect()
    client.put("first", 0)
    fill(client, 600)

    def write_pairs():
        for number in count(1):
            with client.batch() as batch:
                batch.put("first", number)
                batch.incr("second")
            if stop.is_set():
                return

    (writer := threading.Thread(target=write_pairs)).start()
    try:
        before = wait_for(lambda: client.get("second").value, "a write")
        assert swarm.json("backup", path)["point_in_time"]
    finally:
        stop.set()
        writer.join()

    copy = make_swarm(2, servers=1)

    def kill_midway(text):
        if text.startswith("Loading") and copy.pid("agent-1"):
            copy.kill("agent-1")

    with pytest.raises(SwarmError, match="Run it again"):
        run_on(copy, lambda access: restore_backup(access, path, False, kill_midway))
    copy.up()
    copy.cli("restore", path)
    restored = copy.connect("agent-2")
    assert restored.get("first").value == restored.get("second").value >= before
    assert [read.value for read in restored.scan("bulk/")] == [read.value for read in client.scan("bulk/")]


def test_a_backup_is_one_instant_though_writes_and_pruning_outrun_the_copy(make_swarm, tmp_path):
    rules = [{**RULE, "keep": "1ms"}]
    swarm, path, rounds = make_swarm(1, servers=1, rollups=rules), tmp_path / "b", count()
    client = swarm.connect()

    def write_round():
        number = next(rounds)
        with client.batch() as batch:
            for key in range(10):
                batch.put(f"bulk/{key}", [number, bytes(300_000)])

    def meddle(text):
        if text.startswith("Copying"):
            assert client.get("bulk/0").value[0] < 30, "The copy never ends."
            write_round()
            if client.entries("events/llm").entries:
                swarm.cli("rollup")
            assert client.entries("events/llm").entries == []

    write_round()
    client.append("events/llm", {"tokens": 7})
    assert run_on(swarm, lambda access: back_up(access, path, False, meddle)).point_in_time
    assert next(rounds) > 3
    wal = Path(f"{swarm.store('agent-1')}-wal")
    wait_for(lambda: write_round() or wal.stat().st_size <= 8 * 2**20, "the WAL to start over")
    assert "checking every row" not in (swarm.data_dir("agent-1") / "replica.log").read_text()

    copy = make_swarm(1, servers=1)
    assert copy.json("restore", path)["missing_rules"] == ["events/*"]
    assert [read.value[0] for read in copy.connect().scan("bulk/")] == [0] * 10
    assert [entry.value for entry in copy.connect().entries("events/llm")] == [{"tokens": 7}]


def test_a_snapshot_waits_until_a_pull_of_many_pages_is_whole(make_swarm):
    swarm = make_swarm(2, servers=2, quorum={"write": 1})
    swarm.cut("s2")
    client = swarm.connect()
    for key in range(100):
        client.put(f"bulk/{key}", bytes(300_000))

    async def take_during_the_pull(access):
        admin = await access.admin("agent-2")
        await access.set_cut(())
        while not (await admin.status()).applied:
            pass
        snapshot, keys = (await admin.call_patiently(TakeSnapshot())).snapshot, 0
        while page := await admin.call(ReadSnapshot(snapshot)):
            keys += sum(key.startswith("bulk/") for key, _, _ in page)
        return keys

    assert run_on(swarm, lambda access: asyncio.wait_for(take_during_the_pull(access), 60)) == 100


def test_a_wiped_replica_alone_makes_no_backup(make_swarm, tmp_path):
    swarm = make_swarm(2, servers=2)
    swarm.connect().put("precious", 1)
    swarm.kill("agent-1", "agent-2")
    shutil.rmtree(own := swarm.data_dir("agent-1"))
    options = ["--config", swarm.config_dir("agent-1"), "--data", own.parent, "--runtime", swarm.runtime_dir("agent-1")]
    with subprocess.Popen([sys.executable, "-m", "swarmctl.replica", *options, "agent-1"]) as wiped:
        try:
            wait_for(lambda: "is new" in swarm.cli("backup", tmp_path / "empty.backup", status=1).stderr, "a refusal")
        finally:
            wiped.kill()
    assert not list(tmp_path.iterdir())


def test_replicas_that_are_away_are_named_and_a_failure_keeps_the_old_file(make_swarm, tmp_path):
    swarm, path = make_swarm(2, servers=2), tmp_path / "only.backup"
    fill(swarm.connect(), 300)
    swarm.kill("agent-2")
    assert swarm.json("backup", path, status=3)["unreachable"] == ["agent-2"]
    assert "--overwrite" in swarm.cli("backup", path, status=2).stderr

    spoiled = []

    def spoil_the_first_copy(text):
        if text.startswith("Copying") and not spoiled:
            spoiled.append(text)
            raise Unavailable("agent-1 can't be reached (it hung up).")

    run_on(swarm, lambda access: back_up(access, path, True, spoil_the_first_copy))
    assert spoiled and read_through(good := path.read_bytes())

    def kill_midway(text):
        if text.startswith("Copying") and swarm.pid("agent-1"):
            swarm.kill("agent-1")

    with pytest.raises(Unavailable, match="No backup was written"):
        run_on(swarm, lambda access: back_up(access, path, True, kill_midway))
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, good)]
    assert "without agent-2" in swarm.cli("backup", path, "--verify-only").stderr


def read_through(data):
    return list(ArchiveReader(io.BytesIO(data), "the file").pages())


def test_any_changed_or_missing_byte_is_noticed(backup):
    data = backup.read_bytes()
    assert read_through(data)
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :], data + data[at:]):
            with pytest.raises(InvalidInput):
                read_through(damaged)
    with pytest.raises(NewerFormat, match="format 4"):
        read_through(data.replace(b"backup 3", b"backup 4", 1))


def test_a_damaged_file_loads_nothing(backup, make_swarm, tmp_path):
    target = make_swarm(1, servers=1)
    (tmp_path / "cut").write_bytes(backup.read_bytes()[:-1])
    assert "cut short" in target.cli("restore", tmp_path / "cut", status=2).stderr
    assert target.admin("agent-1", "status").progress == {}


def test_servers_back_up_by_themselves_and_one_of_those_restores(make_swarm, tmp_path):
    swarm, path = make_swarm(4, servers=2), tmp_path / "fetched.backup"
    assert "None is scheduled" in swarm.cli("backups", "list").stderr
    write_specimens(swarm)
    fill(swarm.connect(), 300)
    expected = content(swarm.connect())
    swarm.edit(backups={"every": "1s", "keep": 2})
    assert "backups" in swarm.cli("up").stdout

    def numbers(server):
        listed = swarm.json("backups", "list")["backups"]
        return [int(each["name"].split("/")[1]) for each in listed if each["server"] == server]

    wait_for(lambda: all(min(numbers(server), default=0) > 1 for server in ("s1", "s2")), "the first to be deleted")
    assert all(server["backup_age_seconds"] is not None for server in swarm.json("status")["servers"])
    swarm.down()
    assert len(numbers("s1")) in (2, 3)  # it may have been stopped just before it deleted one
    swarm.cli("backups", "fetch", path, "--from", "s2")
    assert "no backup 's2/1'" in swarm.cli("backups", "fetch", tmp_path / "gone", "--from", "s2/1", status=2).stderr

    copy = make_swarm(1, servers=1)
    copy.cli("restore", path)
    assert content(copy.connect()) == expected

    newest = Path(swarm.json("backups", "list")["backups"][-1]["path"])
    assert newest.stat().st_mode & 0o777 == 0o600
    newest.write_bytes(newest.read_bytes()[:-1])
    assert "cut short" in swarm.cli("backups", "fetch", tmp_path / "damaged", status=1).stderr
    assert list(tmp_path.iterdir()) == [path]


def test_a_deleted_prefix_comes_back_into_the_live_swarm_by_the_rules_of_import(make_swarm, tmp_path):
    swarm, path = make_swarm(2, servers=2), tmp_path / "earlier.backup"
    client = swarm.connect()
    client.put("run/plan", "old")
    client.incr("run/spent", 5)
    client.append("run/events", "gone")
    client.delete("run/events")
    client.append("run/events", "up")
    client.put("run/never", 1)
    client.delete("run/never")
    client.put("other", "old")
    jobs = client.queue("run/jobs")
    jobs.put("work", id="one")
    jobs.take(ttl=1, wait=30).release()
    client.queue("elsewhere").put("work", id="two")
    swarm.cli("backup", path)
    before = content(client)

    swarm.cli("delete", "--prefix", "run/", "--yes")
    for queue in ("run/jobs", "elsewhere"):
        swarm.cli("queue", "drop", queue, "--state", "ready", "--yes")
    for key in ("run/plan", "other"):
        client.put(key, "new", w="all").wait(30)
    refusal = swarm.cli("restore", path, "--prefix", "run/", status=2).stderr
    assert "  'run/plan'" in refusal and "--replace" in refusal
    assert (
        "Would restore 2 keys and 1 task"
        in swarm.cli("restore", path, "--prefix=run/", "--skip-existing", "--dry-run").stdout
    )
    assert [each.key for each in client.keys("run/")] == ["run/plan"]

    report = swarm.json("restore", path, "--prefix", "run/", "--replace")
    assert (report["created"], report["replaced"], report["tasks"]) == (2, 1, 1)
    after = content(swarm.connect("agent-2"))
    assert after.pop("other") != before.pop("other") and after == before
    assert jobs.take(wait=30).id == "one" and client.queue("elsewhere").get("two") is None
    assert swarm.json("restore", path, "--prefix", "run/")["unchanged"] == 3
    assert "--prefix 'run/'" in swarm.cli("audit").stdout
    assert "--before" in swarm.cli("restore", path, "--prefix", "nothing/", status=2).stderr
    assert "go with --prefix" in swarm.cli("restore", path, "--replace", status=2).stderr


def test_entries_that_come_back_are_not_counted_again(make_swarm, tmp_path):
    swarm = make_swarm(1, servers=1, rollups=[{"log": "u/*", "measure": ["tokens"], "every": "1h"}])
    client, path, lines = swarm.connect(), tmp_path / "earlier.backup", tmp_path / "keys.jsonl"

    def totals(key):
        rows = swarm.json("rollup", key)["logs"][0]["rows"]
        return sum(row["count"] for row in rows), sum(row["measures"]["tokens"]["sum"] for row in rows)

    for key in ("u/x", "u/pruned"):
        for tokens in (100, 200):
            client.append(key, {"tokens": tokens})
    swarm.cli("backup", path)
    swarm.cli("export", lines)
    client.delete_prefix("u/")
    assert totals("u/pruned") == (2, 300)
    swarm.cli("restore", path, "--prefix", "u/")
    assert totals("u/x") == totals("u/pruned") == (2, 300)

    client.append("u/x", {"tokens": 5})
    swarm.cli("restore", path, "--prefix", "u/", "--replace")
    assert totals("u/x") == (3, 305)

    log = json.loads(lines.read_text().splitlines()[-1])
    for field, new in {"value": {"tokens": 1000}, "times": log["times"][0], "writers": "other"}.items():
        log[field].insert(0, new)
    client.delete("u/x")
    assert totals("u/x") == (3, 305)
    swarm.cli("import", "-", input=json.dumps(log))
    client.append("u/x", {"tokens": 7})
    assert totals("u/x") == (5, 1312) and len(client.get("u/x").value) == 4


def test_no_rule_counts_an_entry_twice_whenever_the_rules_change(make_swarm, tmp_path):
    def set_rules(**windows):
        swarm.edit(rollups=[{"log": log, "window": window, "every": "1h"} for log, window in windows.items()])
        swarm.up()

    def counts():
        totals = Counter()
        for log in swarm.json("rollup", "--all")["logs"]:
            for row in log["rows"]:
                totals[log["key"], row["seconds"] // 3600] += row["count"]
        return totals

    swarm, logs = make_swarm(1, servers=1), ("dropped", "pruned", "half-counted", "changed-later")
    set_rules(**dict.fromkeys(logs, "2h"))
    client = swarm.connect()
    for key in logs:
        client.append(key, 1)
    swarm.cli("rollup", "half-counted")
    for key in logs:
        client.append(key, 2)
    swarm.cli("backup", path := tmp_path / "earlier.backup")
    for key in logs:
        client.delete(key)
    swarm.cli("rollup", "pruned")

    set_rules(**{"pruned": "3h", "half-counted": "3h", "changed-later": "2h"})
    swarm.cli("restore", path, "--prefix", "")
    set_rules(**{"pruned": "3h", "half-counted": "3h", "changed-later": "3h"})
    assert set(counts().values()) == {2}, counts()
    set_rules(**dict.fromkeys(logs, "2h"))
    assert set(counts().values()) == {2} and all(counts()[key, 2] for key in logs), counts()
    assert [client.get(key).value for key in logs] == [[1, 2]] * 4


def test_every_kind_of_key_comes_back_by_prefix_also_from_the_first_releases_backup(source, backup, make_swarm):
    (copy := make_swarm(1, servers=1)).connect().put("spent", 0)
    expected = content(source.connect())
    copy.cli("restore", Path(__file__).parents[2] / "faults/stores/format-1.backup", "--prefix", "")
    assert content(copy.connect()).keys() == expected.keys()
    assert copy.json("restore", backup, "--prefix", "", "--replace")["replaced"] == 1
    assert content(copy.connect()) == expected


def test_in_a_partition_the_larger_sides_backup_is_fetched_and_all_are_marked(make_swarm, tmp_path):
    swarm = make_swarm(3, backups={"every": "1s", "keep": 1000})
    swarm.connect().put("early", 1, w="all").wait(30)

    def newest(server):
        return [each for each in swarm.json("backups", "list")["backups"] if each["server"] == server][-1:]

    def taken_after(server, instant):
        return wait_for(lambda: [each for each in newest(server) if each["time"] > instant], "a backup", 120)[0]

    whole = taken_after("s2", time.time())
    swarm.cut("s3")
    swarm.connect("agent-1").put("committed", 1).wait(30)
    swarm.connect("agent-3").put("pending", 1, w=1)
    taken_after("s1", time.time())
    swarm.kill("agent-1", "agent-2")
    assert taken_after("s3", time.time())["taken_without"] == ["agent-1", "agent-2"]

    assert "partial: without agent-1, agent-2" in swarm.cli("backups", "list").stdout
    fetched = swarm.json("backups", "fetch", tmp_path / "best", status=3)
    assert (fetched["name"][:2] in ("s1", "s2"), fetched["unreachable"]) == (True, ["agent-3"])
    instant = datetime.fromtimestamp(whole["time"] + 0.001, timezone(timedelta(hours=2))).isoformat()
    assert swarm.json("backups", "fetch", tmp_path / "whole", "--before", instant)["time"] <= whole["time"] + 0.001
    for time_given, complaint in (("1h", "no backup from before"), ("01/02/2027", "in UTC")):
        assert complaint in swarm.cli("backups", "fetch", tmp_path / "none", "--before", time_given, status=2).stderr


def test_a_backup_that_holds_more_beats_an_older_whole_one_and_a_damaged_one_comes_last():
    def taken(time, progress, without=(), damaged=False):
        return ServerBackup(f"s/{time}", "s", "", time, 1, list(without), damaged), progress

    whole, alone = taken(1, {"a": 5, "c": 5}), taken(3, {"a": 5, "c": 6}, "ab")
    assert most_complete([whole, alone]) == alone[0]
    assert most_complete([whole, taken(2, {"a": 9, "c": 5}, "c"), alone, taken(4, {}, damaged=True)]).time == 2
    assert most_complete([whole, taken(2, whole[1])]).time == 2


def test_servers_take_turns_whenever_they_began():
    newest, taken = dict.fromkeys(range(3), 3 * 3600), []
    for hour in range(4, 50):
        for place in range(3):
            if is_turn_of(place, 3, 86400, newest[place], hour * 3600):
                newest[place] = hour * 3600
                taken.append((hour, place))
    assert taken == [(8, 1), (16, 2), (24, 0), (32, 1), (40, 2), (48, 0)]
