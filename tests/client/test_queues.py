"""Queues through both clients and HTTP, on real replicas."""

import asyncio
import ctypes
import itertools
import json
import re
import threading
from http.client import HTTPConnection
from pathlib import Path

import pytest

import swarmctl
from swarmctl import Counts, InvalidInput, LeaseLost, LimitExceeded
from swarmctl.protocol.wire.handshake import http_token
from tests.support.waiting import wait_for


@pytest.fixture
def queue(a, key):
    return a.queue(key)


def test_the_manuals_program_runs(replicas, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/queues.md").read_text()
    monkeypatch.setattr(swarmctl, "connect", lambda: replicas.connect("a1"))
    exec(re.search("```python\n(.*?)```", manual, re.DOTALL)[1].replace("wait=2", "wait=0"), {})
    client = replicas.connect("a1")
    assert list(client.get("fetched").value) == ["https://example.org/"]
    assert [each.key for each in client.keys("")] == ["fetched", "pages/https://example.org/"]


def test_the_manuals_request_join_and_cancellation_run(b):
    manual = (Path(__file__).parents[2] / "docs/queues.md").read_text()
    examples = [each for each in re.findall("```python\n(.*?)```", manual, re.DOTALL) if "assert" in each]
    assert len(examples) == 3
    for example in examples:
        exec(
            example.replace("while task := pages.take(wait=2):", "for task in map(take, [pages] * 3):"),
            {"swarm": b, "take": lambda queue: queue.take(wait=60)},
        )


def test_a_worker_learns_of_a_cancellation_without_waiting_for_its_renewal(replicas, b, queue):
    queue.put_many({"blocking": 1, "async": 2})
    lost = threading.Event()
    with pytest.raises(LeaseLost, match="cancellation"), queue.take(ttl=3600) as task:
        task.on_lost = lost.set
        assert b.queue(queue.name).cancel(task.id) == 1
        assert lost.wait(60)

    async def work():
        async with replicas.connect_async("c1") as swarm:
            jobs, lost = swarm.queue(queue.name), asyncio.Event()
            async with await jobs.take(ttl=3600) as task:
                task.on_lost = lost.set
                assert await jobs.cancel(prefix="") == 1
                assert (await jobs.wait("async")).state == "cancelled"
                await asyncio.wait_for(lost.wait(), 60)

    with pytest.raises(LeaseLost, match="cancellation"):
        asyncio.run(work())
    assert queue.drop(prefix="") == 2


def test_a_failure_keeps_its_traceback_and_a_transaction_leaves_a_result(a, queue):
    queue.put(1, id="a", backoff=0)
    with pytest.raises(KeyError), queue.take():
        {}["choices"]
    assert '{}["choices"]' in queue.get("a").traceback and queue.get("a").error == "KeyError: 'choices'"
    with queue.take() as task, a.transaction() as tx:
        tx.queue(queue.name).put(2, id="b", after=["a"])
        tx.done(task, {"n": b"1"})
    assert (queue.wait("a").result, queue.get("a").attempts, queue.take(wait=60).after) == ({"n": b"1"}, 2, ("a",))


def test_a_native_call_that_keeps_the_gil_is_named_as_a_cause(queue):
    queue.put(1, id="a", max_attempts=1)
    task = queue.take(ttl=2)
    with pytest.raises(LeaseLost, match=r"GIL.*longer `ttl`"):
        ctypes.PyDLL(None).usleep(2_100_000)
        with task:
            pass
    assert re.search("GIL.*longer `ttl`", queue.wait("a", 60).error)


def test_many_tasks_are_put_in_order_or_none_is(queue):
    with pytest.raises(InvalidInput):
        queue.put_many([1, object()])
    with pytest.raises(InvalidInput, match="itself"):
        queue.put_many({"a": 1, "b": 2}, after=[(queue.name, "b")])
    with pytest.raises(LimitExceeded, match="10,000"):
        queue.put(1, after=map(str, itertools.count()))
    assert queue.put_many([]) == [] and len({each.key for each in queue.put_many(range(1001))}) == 1001
    assert (queue.counts().ready, queue.take().value) == (1001, 0)
    assert [each.repeated for each in queue.put_many({next(queue.tasks()).id: 1, "new": 2})] == [True, False]


def test_a_block_renews_its_task_and_ends_it_as_it_ended(queue):
    receipt = queue.put({"n": b"\1"}, backoff=0)
    with pytest.raises(KeyError), queue.take() as task:
        assert (task.id, task.value, task.attempts, task.error) == (receipt.key, {"n": b"\1"}, 1, None)
        raise KeyError("x")
    with pytest.raises(KeyboardInterrupt), queue.take():
        raise KeyboardInterrupt
    with queue.take(ttl=6) as task:
        assert (task.attempts, task.error) == (2, "KeyError: 'x'")
        first_end = task._tenure.ends_at
        wait_for(lambda: task._tenure.ends_at > first_end, "a renewal")
    task.done()
    assert queue.counts() == Counts(queue.name)
    assert queue.put("again", id=receipt.key).repeated and queue.take() is None


def test_a_task_that_was_failed_or_lost_is_not_made_done(queue):
    queue.put("bad", id="bad")
    with queue.take() as task:
        task.fail("no \udc80 good", retry=False)
    with pytest.raises(LeaseLost):
        task.done()
    assert [(each.id, each.state, each.value, each.error) for each in queue.tasks()] == [
        ("bad", "dead", "bad", "no ? good")
    ]
    queue.put("slow")
    slow = queue.take(ttl=2)
    assert queue.take(wait=60).token > slow.token
    with pytest.raises(LeaseLost, match="the task"), slow:
        pass
    assert queue.counts().running == 1


def test_a_waiting_worker_gets_another_servers_task(replicas, queue):
    taken = []
    waiter = threading.Thread(target=lambda: taken.append(queue.take(wait=float("inf"))), daemon=True)
    waiter.start()
    replicas.connect("c1").queue(queue.name).put("work", delay=0.3)
    waiter.join(60)
    assert taken[0].value == "work"


def test_an_id_that_is_not_kept_is_a_new_task_for_another_servers_agent_at_once(replicas, queue):
    other = replicas.connect("c1").queue(queue.name)
    for number in range(30):
        assert not other.put(number, id="hourly", keep=0).repeated
        with queue.take(wait=20) as task:
            assert task.value == number


def test_the_async_client_does_the_same_and_a_cancelled_take_costs_no_attempt(replicas):
    async def work():
        async with replicas.connect_async("b1") as client:
            queue = client.queue("async")
            assert (await queue.put("work", id="a", backoff=0)).committed
            taking = asyncio.ensure_future(queue.take())
            await asyncio.sleep(0)
            taking.cancel()
            await asyncio.wait([taking])
            with pytest.raises(ZeroDivisionError):
                async with await queue.take(wait=20) as task:
                    assert task.attempts == 1
                    raise ZeroDivisionError
            assert [each.error async for each in queue.tasks()] == ["ZeroDivisionError"]
            async with await queue.take():
                pass
            assert await queue.counts() == Counts("async")

    asyncio.run(work())


def test_over_http(replicas):
    endpoint = replicas.endpoint("a1")

    def post(op, status=200, **arguments):
        connection = HTTPConnection(endpoint.host, endpoint.port, timeout=60)
        headers = {"Authorization": f"Bearer {http_token(endpoint.secret, 'a1')}"}
        connection.request("POST", f"/v1/queue_{op}", json.dumps({"queue": "http", **arguments}), headers)
        with connection.getresponse() as response:
            answer = json.load(response)
        connection.close()
        assert response.status in (status, status + 2), answer
        return answer

    assert post("take") == {"task": None}
    assert post("put", value=[1], id="a")["id"] == "a"
    post("release", lease=(first := post("take")["task"])["lease"])
    assert post("done", 409, lease=first["lease"])["error"] == "LeaseLost"
    post("fail", lease=post("take", wait=5)["task"]["lease"], error="later", delay=0)
    assert [(each["value"], each["attempts"], each["error"]) for each in post("tasks")["tasks"]] == [([1], 1, "later")]
    task = post("take")["task"]
    assert post("done", 409, lease=first["lease"])["error"] == "LeaseLost"
    lease = post("renew", lease=task["lease"])["lease"]
    assert post("done", lease=lease) == post("done", lease=lease) == {"id": "a"}
    assert post("put_many", values={"a": 1, "b": 2, "c": 3})["repeated"] == ["a"]
    post("put", value=4, id="join", after=["a", ["http", "b"]], timeout=600)
    assert post("pause") == {"paused": True} and post("take") == {"task": None} and post("resume") == {"paused": False}
    task = post("take")["task"]
    assert post("cancel", id="b") == {"changed": 1}
    assert "cancellation" in post("renew", 409, lease=task["lease"])["message"]
    assert post("wait", id="join")["task"]["cause"] == "b"
    assert post("retry", prefix="b") == post("drop", id="c") == {"changed": 1}
    task = post("take")["task"]
    assert post("release", id="b") == {"changed": 1}
    post("done", 409, lease=task["lease"])
    post("done", lease=post("take")["task"]["lease"], result={"n": 2})
    assert post("get", id="b")["task"]["result"] == {"n": 2} and post("take", wait=60)["task"]["after"] == ["a", "b"]
    assert post("get", id="c") == post("wait", id="join", timeout=0) == {"task": None}
    assert post("counts") == vars(Counts("http", running=1))
    for op, arguments in {
        "done": {"lease": "x"},
        "put": {"value": 1, "priority": "high"},
        "tasks": {"after": 1},
        "put_many": {"values": "abc"},
        "cancel": {},
        "release": {},
    }.items():
        post(op, 400, **arguments)


@pytest.mark.parametrize(
    "how",
    [
        {"id": 7},
        {"id": ""},
        {"priority": float("nan")},
        {"delay": -1},
        {"max_attempts": 0},
        {"keep": None},
        {"after": "one"},
        {"after": [7]},
        {"after": None},
        {"timeout": 0},
    ],
    ids=str,
)
def test_a_bad_put_is_refused_by_name(queue, how):
    with pytest.raises(InvalidInput, match=next(iter(how))):
        queue.put(1, **how)


def test_a_task_that_is_too_large_is_refused(queue):
    with pytest.raises(LimitExceeded, match="under a key"):
        queue.put(bytes(2**20))
