"""Each shape of hot key gets its cure, and following that to the letter keeps its invariant through a partition."""

import copy
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

from swarmctl.model.errors import NotShardable, OutcomeUnknown, Unavailable
from tests.contention.live.shapes import SHAPES
from tests.support.waiting import wait_for


def together(shapes, clients, rounds, step):
    """Every agent works on every shape at once. Those on one shape start each round together."""

    def work(shape, client, start):
        try:
            for _ in range(rounds):
                start.wait()
                step(shape, client)
        except BaseException:
            start.abort()
            raise

    starts = {shape: threading.Barrier(len(clients)) for shape in shapes}
    with ThreadPoolExecutor(len(shapes) * len(clients)) as pool:
        running = [pool.submit(work, shape, client, starts[shape]) for shape in shapes for client in clients]
    for each in sorted(running, key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError)):
        each.result()


class Story:
    def __init__(self, swarm):
        self.swarm = swarm
        self.clients = [swarm.connect(agent) for agent in swarm.agents]
        self.shapes = {shape: shape() for shape in SHAPES}
        self.found = {}

    def load_until_reported(self):
        waiting = list(self.shapes.values())
        for _ in range(5):
            together(waiting, self.clients, 8, lambda shape, client: shape.before(client))
            self.found = {
                each["key"]: each for each in self.swarm.json("contention-report", "--top", "30")["contended"]
            }
            if not (waiting := [shape for shape in waiting if any(map(self._is_calm, shape.keys))]):
                break

    def _is_calm(self, key):
        return key not in self.found or self.found[key]["status"] == "fine"

    def doing(self, shape, client):
        def do(purpose, key=shape.key, **names):
            exec(self.found[key]["code"][purpose], scope := {"swarm": client, "copy": copy, **names})
            return scope

        return do

    def follow_through_a_partition(self):
        shapes, swarm = list(self.shapes.values()), self.swarm
        for command in filter(None, (each["command"] for each in self.found.values())):
            swarm.cli(*shlex.split(command)[1:], "--yes")
        together(shapes, self.clients[:1], 1, lambda shape, client: shape.switch(client))
        work = partial(together, shapes, step=lambda shape, client: shape.after(client, self.doing(shape, client)))
        work(self.clients, 2)

        swarm.cut("s3")
        far = [client for client in self.clients if swarm.config.by_agent[client.agent].server == "s3"]
        near = [client for client in self.clients if client not in far]
        for client in self.clients:
            wait_for(lambda c=client: any(member.state != "alive" for member in c.members()), "the cut to be noticed")
        self._await_majority(near)

        def cut_off(shape, client):
            with suppress(Unavailable, OutcomeUnknown):  # the majority moves on without it, so it is never made
                shape.after(client, self.doing(shape, client))

        with ThreadPoolExecutor() as pool:
            lonely = pool.submit(together, shapes, far, 1, cut_off)
            work(near, 3)
            lonely.result()
        swarm.heal()
        self._await_majority(self.clients)
        work(self.clients, 2)
        swarm.cli("sync")

    def _await_majority(self, clients):
        def is_served(client):
            with suppress(Unavailable, OutcomeUnknown):
                return client.adjust("probe", 1)

        for client in clients:
            wait_for(partial(is_served, client), "a majority")


@pytest.fixture(scope="module")
def story(make_module_swarm):
    story = Story(make_module_swarm(6))
    story.load_until_reported()
    return story


@pytest.fixture(scope="module")
def followed(story):
    story.follow_through_a_partition()
    return story


def test_each_gets_the_cure_that_fits_and_only_the_tally_a_command(story):
    expected = {key: advice for shape in SHAPES for key, advice in zip(shape.keys, shape.advice, strict=True)}
    assert {key: found["advice"] for key, found in story.found.items()} == expected
    assert [key for key, found in story.found.items() if found["command"]] == ["tally"]


@pytest.mark.parametrize(
    ("key", "kind", "evidence"),
    [("budget", "counter", "tested the value"), ("next-id", "counter", "`.value` read"), ("seen", "log", "tested the")],
)
def test_shard_refuses_on_the_evidence(story, key, kind, evidence):
    assert evidence in " ".join(story.swarm.cli("shard", key, "--as", kind, "--yes", status=2).stderr.split())


def test_the_key_that_made_transactions_retry_is_named(story):
    retries = story.found["credit"]["exact"]["transaction_retries"]
    assert retries == story.found["credit"]["retries"] > 0
    assert f"It made {retries} transactions retry" in " ".join(
        story.swarm.cli("inspect", "key", "credit").stdout.split()
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_the_advice_followed_to_the_letter_keeps_the_invariant(followed, shape):
    shape, client = followed.shapes[shape], followed.clients[-1]
    shape.check(client, followed.doing(shape, client))


def test_adjusts_and_grants_are_counted_and_never_advised_to_be_sharded(followed):
    report = followed.swarm.json("contention-report", "--top", "50")
    exact = {each["key"]: each["exact"] for each in report["busiest"]}
    assert exact["next-id"]["adjusts"] >= 24 and exact["calls/rate"]["rate_grants"] >= 4
    assert not any(each["command"] for each in report["contended"])
    assert "used `adjust`" in followed.swarm.cli("shard", "probe", "--as", "counter", "--yes", status=2).stderr


def test_a_sharded_key_refuses_a_guard_and_gives_no_total(followed):
    client = followed.clients[0]
    client.put("spare", 10)
    client.shard("spare", "counter")
    with pytest.raises(NotShardable, match=r"--undo.*`adjust`"):
        client.update("spare", lambda n: n - 1 if n > 0 else n)
    assert client.update("spare", lambda n: n + 1).value is None
    assert client.get("spare").value == 11


def test_an_update_that_read_the_key_before_it_was_sharded_is_held_to_the_same(followed):
    client, other = followed.clients[:2]

    def sharding(key):
        other.shard(key, "counter")
        return 1

    for key in ("late/guarded", "late/blind"):
        client.put(key, 10, w="all").wait(30)
    with pytest.raises(NotShardable):
        client.update("late/guarded", lambda n: n - sharding("late/guarded") if n > 0 else n)
    assert client.update("late/blind", lambda n: n + sharding("late/blind")).value is None
    assert [client.get(key).value for key in ("late/guarded", "late/blind")] == [10, 11]
