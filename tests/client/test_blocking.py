import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import swarmctl
from swarmctl.protocol.wire.handshake import http_token
from tests.support.waiting import wait_for


def test_threads_can_share_a_client(a, key):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: a.incr(key), range(200)))
        list(threads.map(lambda _: a.update(f"{key}/rmw", lambda n: n + 1, default=0, merge=max), range(40)))
    assert (a.get(key).value, a.get(f"{key}/rmw").value) == (200, 40)


def test_a_launched_agent_connects_with_no_arguments(replicas, monkeypatch, key):
    endpoint = replicas.endpoint("b2")
    monkeypatch.setenv("SWARMCTL_URL", f"http://{endpoint.host}:{endpoint.port}")
    monkeypatch.setenv("SWARMCTL_TOKEN", http_token(endpoint.secret, "b2"))
    monkeypatch.setenv("SWARMCTL_AGENT", "b2")
    with swarmctl.connect() as swarm:
        swarm.put(key, 1, own=True)
        assert (swarm.agent, swarm.get(key).rows) == ("b2", {"b2": 1})
        assert [member.name for member in swarm.members()] == ["a", "b", "c"]
    with pytest.raises(swarmctl.SwarmError, match="closed"):
        swarm.get(key)
    with pytest.raises(swarmctl.AccessDenied, match="This is b2, which can't act as 'b1'"):
        swarmctl.connect("b1")


def test_every_public_name_can_be_imported():
    assert all(getattr(swarmctl, name) for name in swarmctl.__all__)
    assert not hasattr(swarmctl, "misspelt")


def test_an_op_id_takes_effect_once_for_its_agent_and_key_across_a_crash(a, replicas, key):
    a.incr(key, op_id="task")
    replicas.stop("a")
    replicas.start("a")
    assert a.incr(key, op_id="task").committed
    replicas.connect("a2").incr(key, op_id="task")
    a.incr(f"{key}/other", op_id="task")
    assert (a.get(key).value, a.get(f"{key}/other").value) == (2, 1)


def test_a_pending_write_survives_a_crash_and_commits_by_itself(a, b, replicas, key):
    replicas.stop("b", "c")
    receipt = a.put(key, "alone")
    assert (receipt.committed, receipt.copies, receipt.wait(0.01)) == (False, 1, False)
    with pytest.raises(swarmctl.Unavailable, match="needs 2 replicas"):
        a.get(key, r=2)
    replicas.stop("a")
    replicas.start("a")
    assert [run.keys for run in replicas.admin("a", "pending")] == [(key,)]
    replicas.start("b", "c")
    wait_for(lambda: replicas.admin("a", "status").pending == 0, "the write to commit")
    assert receipt.wait(30)
    assert b.get(key, r=2).value == "alone"


def test_a_client_never_fails_over_to_another_replica(replicas, key):
    impatient = replicas.connect("a1", timeout=0.3)
    replicas.stop("a", how=signal.SIGTERM)
    with pytest.raises(swarmctl.Unavailable, match="a can't be reached"):
        impatient.incr(key)
    watcher = replicas.connect("b1")
    wait_for(lambda: watcher.members()[0].state == "left", "the clean stop to be known")
    replicas.start("a")
    assert not watcher.get(key, r="all").exists


@pytest.mark.parametrize("w", [0, 4, "most", True, 1.5])
def test_an_impossible_quorum_is_refused_before_anything_is_written(a, key, w):
    with pytest.raises(swarmctl.InvalidInput, match="quorum"):
        a.incr(key, w=w)
    assert not a.get(key).exists


def test_a_batch_is_made_in_order_and_stops_at_a_refusal(a, key):
    batch = a.batch()
    batch.put(key, "first")
    batch.delete(key)
    batch.incr(key, 2)
    batch.append(key, "of the wrong kind")
    batch.incr(key, 40)
    with pytest.raises(swarmctl.WrongKind, match="Write 4 of the batch"):
        batch.send()
    assert ([receipt.committed for receipt in batch.receipts], a.get(key).value) == ([True] * 3, 2)


def test_scan_and_keys_page_through_a_prefix_and_leave_out_the_deleted(a, key):
    names = [f"{key}/{number:04}" for number in range(2100)]
    with a.batch() as batch:
        for name in [*names, f"{key}0"]:
            batch.put(name, name)
        for name in names[:1100]:
            batch.delete(name)
    assert [read.value for read in a.scan(f"{key}/")] == names[1100:]
    assert [info.key for info in a.keys(f"{key}/", limit=2)] == names[1100:1102]
    assert [info.key for info in a.keys(f"{key}/", after=names[-3])] == names[-2:]


def test_watch_gives_what_is_there_then_changes_and_resumes_after_a_restart(a, b, replicas, key):
    b.put(f"{key}/stays", 0, w="all")
    b.put(f"{key}/goes", 0, w="all")
    watch = ((read.key.rpartition("/")[2], read.value) for read in a.watch(f"{key}/"))
    assert [next(watch), next(watch)] == [("goes", 0), ("stays", 0)]
    b.put("elsewhere", 1)
    b.incr(f"{key}/counter")
    assert next(watch) == ("counter", 1)
    replicas.stop("a")
    b.delete(f"{key}/goes")
    b.append(f"{key}/log", "x")
    replicas.start("a")
    assert dict([next(watch), next(watch)]) == {"goes": None, "log": ["x"]}


def test_closing_the_client_ends_a_watch(a, key):
    a.put(key, 1)
    seen = []
    thread = threading.Thread(target=lambda: seen.extend(read.value for read in a.watch(key)))
    thread.start()
    wait_for(lambda: seen, "the first value")
    a.close()
    thread.join(30)
    assert (thread.is_alive(), seen) == (False, [1])


def test_a_read_is_true_if_the_key_exists(a, key):
    assert not a.get(key)
    a.put(key, 0)
    assert a.get(key)


def test_keys_lists_them_all_unless_it_is_given_a_limit(a, key):
    names = [f"{key}/{number:05}" for number in range(12_000)]  # more than a page
    for half in (names[::2], names[1::2]):
        with a.batch() as batch:
            for name in half:
                batch.put(name, 1)
    assert [info.key for info in a.keys(key)] == names
    assert [info.key for info in a.keys(key, limit=11_000)] == names[:11_000]


def test_a_batch_stops_at_a_condition_that_fails(a, b, key):
    b.put(f"{key}/taken", 1)
    with pytest.raises(swarmctl.Conflict, match="Write 3"), a.batch() as batch:
        batch.put(f"{key}/new", 1, if_absent=True)
        batch.incr(f"{key}/before")
        batch.put(f"{key}/taken", 2, if_absent=True)
        batch.incr(f"{key}/after")
    assert [each.key.rpartition("/")[2] for each in b.keys(key, fresh=True)] == ["before", "new", "taken"]


def test_it_takes_the_unix_socket_where_there_is_one_and_else_the_port(replicas, key):
    endpoint, file = replicas.endpoint("b2"), replicas.folder / "run" / "b.socket"
    ways = [replace(endpoint, port=1, socket_file=str(file)), replace(endpoint, socket_file=f"{file}.gone")]

    async def incr(way):
        async with swarmctl.AsyncSwarm("b2", way) as client:
            await client.incr(key)

    for way in ways:
        asyncio.run(incr(way))
        with swarmctl.Swarm("b2", lambda way=way: way) as client:
            client.incr(key)
    assert replicas.connect("b1").get(key).value == 4
