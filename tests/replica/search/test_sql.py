import asyncio
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from swarmctl.model.errors import InvalidInput, LimitExceeded
from tests.support.waiting import wait_for

NUMBERS = "with recursive n(i) as (select 1 union all select i + 1 from n {})"
ENDLESS = f"{NUMBERS.format('')} select count(*) from n"


def column(client, sql, parameters=()):
    return [cell for row in client.query(sql, parameters) for cell in row.values()]


def busy_from_now(replica):
    before = {each.pid: each.cpu_times().user for each in replica.workers()}
    return lambda: [each for each in replica.workers() if each.cpu_times().user > before.get(each.pid, 0) + 0.5]


def test_a_swarm_that_never_asks_has_no_file_and_no_process(replica, a):
    a.put("first", 1)
    assert [read.value for read in a.scan()] == [1]
    assert not replica.derived.exists() and not replica.workers()
    assert a.query("select key, value from keys") == [{"key": "first", "value": "1"}]
    assert replica.derived.exists()


def test_a_query_sees_the_agents_own_writes(a):
    for number in range(20):
        a.put("own/n", {"n": number})
        a.append("own/log", number)
        a.queue("own").put(number, id=str(number))
        assert column(a, "select value ->> 'n' from keys where key = ?", ["own/n"]) == [number]
        assert column(a, "select count(*) from entries where key = :log", {"log": "own/log"}) == [number + 1]
        assert column(a, "select count(*) from tasks where queue = 'own'") == [number + 1]
    a.queue("own").take().done()
    assert column(a, "select count(*) from tasks where queue = 'own' and state = 'ready'") == [19]
    with a.claim("own/claim", ttl=600):
        assert column(a, "select holder from claims") == ["a1"]
    assert column(a, "select count(*) from claims") == [0]


def test_a_task_shows_what_it_waits_for_until_that_is_done(a):
    a.queue("first").put(1, id="one")
    a.queue("second").put(2, id="two", after=[("first", "one")])
    waiting = "select state, after ->> '$[0][1]' from tasks where queue = 'second'"
    assert column(a, waiting) == ["blocked", "one"]
    a.queue("first").take().done({"n": 1})
    wait_for(lambda: column(a, waiting) == ["ready", "one"], "the task to be ready")


def test_what_changes_with_time_alone_is_seen(a):
    a.put("brief", 1, ttl=0.5)
    a.queue("later").put(1, delay=0.5)
    wait_for(lambda: not column(a, "select 1 from keys where key = 'brief'"), "the key to expire")
    wait_for(lambda: column(a, "select state from tasks where queue = 'later'") == ["ready"], "the delay to pass")


def test_parameters_stay_data_and_many_clients_may_ask_at_once(replica, a):
    given = ["'); drop table keys; --\0", b"\xff", None, 1.5, -(2**63)]
    assert column(a, "select ?, ?, ?, ?, ? ; -- a comment", given) == given
    assert column(a, "select value from json_each(?)", [["x", 2]]) == ["x", 2]

    async def at_once():
        async with replica.connect_async("a2") as client:
            return await asyncio.gather(*(client.query("select ? as n", [n]) for n in range(50)))

    assert asyncio.run(at_once()) == [[{"n": n}] for n in range(50)]
    assert column(a, f"{NUMBERS.format('limit 200000')} select i from n") == list(range(1, 200_001))


@pytest.mark.parametrize(
    "sql",
    [
        "attach '{}' as other",
        "vacuum into '{}'",
        "delete from keys",
        "delete from stored_keys",
        "create temp table t (a)",
        "pragma query_only = 0",
        "select * from pragma_database_list",
        "select load_extension('{}')",
        "begin",
        "select 1; select 2",
    ],
)
def test_it_only_reads(a, tmp_path, sql):
    with pytest.raises(InvalidInput, match=r"only read|not authorized"):
        a.query(sql.format(tmp_path / "made"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["select vaule from keys"], r"no such column: vaule.*\n  keys \(key, kind"),
        (["select ?"], "parameters don't fit"),
        (["select ?", [1, 2]], "parameters don't fit"),
        (["select ?", {"a": 1}], "parameters don't fit"),
        (["select :a", {"b": 1}], "parameter 'a'"),
        (["select ?", "text"], "a list for"),
        ([" -- nothing"], "empty"),
        (["select cast(x'ff' as text)"], "not UTF-8"),
        ([None], "must be a string"),
        (["select json('{')"], "malformed JSON"),
        (["select length(randomblob(900000000))"], "256 MiB of memory"),
        ([f"{NUMBERS.format('')} select zeroblob(1000000) from n"], "answer takes over 32 MiB"),
    ],
)
def test_a_mistake_or_a_limit_is_explained(a, arguments, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        a.query(*arguments)
    assert column(a, "select 1") == [1]


def test_an_endless_query_is_stopped_and_holds_up_no_write_lease_or_query(replica, a):
    with pytest.raises(LimitExceeded, match=r"stopped after 0\.1 s"):
        a.query(ENDLESS, timeout=0.1)

    busy = busy_from_now(replica)
    with ThreadPoolExecutor() as threads, a.claim("held", ttl=600) as lease:
        endless = threads.submit(replica.connect("a2").query, ENDLESS, timeout=100)
        running = wait_for(busy, "the query to run")[0]
        a.put("meanwhile", 1)
        lease.renew()
        assert column(a, "select value from keys where key = 'meanwhile'") == ["1"]
        assert not endless.done()
        running.send_signal(signal.SIGALRM)  # as at its timeout
        assert isinstance(endless.exception(60), LimitExceeded)


def test_a_query_sees_nothing_outside_its_scope(a, worker):
    for prefix in ("open/", "secret/"):
        a.put(f"{prefix}value", prefix)
        a.append(f"{prefix}log", prefix)
        a.queue(f"{prefix}queue").put(prefix)
    with a.claim("open/claim", ttl=600), a.claim("secret/claim", ttl=600):
        for table in ("keys", "entries", "claims", "tasks", "stored_keys", "stored_slots"):
            assert "secret" in repr(a.query(f"select * from {table}"))
            assert "open/" in (seen := repr(worker.query(f"select * from {table}"))) and "secret" not in seen


@pytest.mark.parametrize("harm", ["folder", "wal", "garbled", "workers", "restart"])
def test_the_derived_files_can_be_lost_at_any_time(replica, a, harm):
    a.put("kept", harm)
    before = a.query("select * from keys order by key")
    assert a.find("kept")  # so that the replica itself has the files open
    workers = replica.workers()
    if harm == "folder":
        shutil.rmtree(replica.derived)
    elif harm == "wal":
        for path in replica.derived.glob("*/*-wal"):
            path.unlink()
    elif harm == "restart":
        replica.stop("a")
        replica.start("a")
    else:
        for each in workers:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        for path in replica.derived.glob("*/*") if harm == "garbled" else ():
            path.write_bytes(b"garbage" * 1000)
    assert [read.value for read in a.find("kept", limit=1)] == [harm]
    assert a.query("select * from keys order by key") == before
    wait_for(lambda: not any(map(is_alive, workers)), "the old workers to end")


def test_a_field_that_is_asked_about_again_gets_an_index(a):
    a.put("indexed/1", {"colour": "red"})
    a.put("indexed/2", "no object")
    asked = "select key from keys where value ->> '$.colour' = 'red'"
    assert "INDEX selected" not in str(a.query(f"explain query plan {asked}"))
    assert column(a, asked) == ["indexed/1"]
    assert "INDEX selected" in str(a.query(f"explain query plan {asked}"))
    a.put("indexed/2", {"colour": "red"})
    assert column(a, asked) == ["indexed/1", "indexed/2"]


def test_a_mirror_outlasts_an_orderly_restart_but_no_other_store(replica, a, worker):
    def restart(meanwhile=lambda: None):
        replica.stop("a", how=signal.SIGTERM)
        meanwhile()
        replica.start("a")

    def shown(client):
        return column(client, "select key || value from keys where key glob '*/stay*' order by key")

    def mirrors():
        return set(replica.derived.iterdir())

    for key in ("open/stay1", "open/stay2", "secret/stay"):
        a.put(key, 1)
    assert len(shown(a)) == 3 and len(shown(worker)) == 2
    assert a.find("open/stay")
    made, store, copy = mirrors(), replica.derived.parent, replica.folder / "copy"
    a.put("open/stay1", 2)
    a.delete("open/stay2")
    a.append("open/stay-log", "unseen so far")
    restart(lambda: shutil.copytree(store, copy, ignore=shutil.ignore_patterns("derived")))
    a.put("secret/stay", 2)
    restart()
    assert shown(worker) == [None, "open/stay12"] and shown(a) == [None, "open/stay12", "secret/stay2"]
    assert column(a, "select value from entries where key = 'open/stay-log'") == ['"unseen so far"']
    assert mirrors() == made
    restart(lambda: shutil.copytree(copy, store, dirs_exist_ok=True))
    assert shown(a) == [None, "open/stay12", "secret/stay1"]
    wait_for(lambda: not mirrors() & made, "the old mirrors to go")


def test_a_worker_ends_with_its_replica_in_the_middle_of_a_query(replica):
    busy = busy_from_now(replica)
    with ThreadPoolExecutor() as threads:
        threads.submit(replica.connect("a2", timeout=1).query, ENDLESS, timeout=60)
        running = wait_for(busy, "the query to run")[0]
        replica.stop("a")
    try:
        wait_for(lambda: not is_alive(running), "the worker to end", timeout=20)
    finally:
        replica.start("a")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != "zombie"
    return False
