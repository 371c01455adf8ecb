"""`contention-report` on real swarms, and what comes of following its advice while the agents write."""

import asyncio
import shlex
from collections import Counter

import pytest
import yaml

from tests.contention.agents import add_one, in_rounds, under_load
from tests.support.waiting import wait_for

ROUNDS = 15
TAKEN = []


def tally(counts, name):
    return {**counts, name: counts.get(name, 0) + 1}


def take_first(items):
    TAKEN.append(items.pop(0))
    return items


async def one_of_each_shape(client, number):
    me = client.agent
    await asyncio.gather(  # all at once, so that each key takes a good share of its writers' time
        add_one(client, "tasks/done"),
        client.update("cost", lambda total: total + 0.25, default=0.0),
        client.update("results", lambda items: [*items, f"{me}:{number}"], default=[]),
        client.update("by-model", lambda counts: tally(counts, "abc"[(number + int(me[-1])) % 3]), default={}),
        client.update("job", lambda job: {**job, "stats": tally(job["stats"], "done")}, default={"stats": {}}),
        client.update("story", lambda text: text + me, default=""),
        client.update("budget", lambda left: left - 1, default=10_000),
        client.update("todo", take_first if number % 3 == 2 else lambda items: [*items, me], default=[]),
        client.update(f"run/{number}/progress", lambda count: count + 1, default=100),
    )
    for _ in range(2):
        await client.incr("tokens", 512)
    for _ in range(7 if me == "agent-1" else 0):
        await add_one(client, "cursor")


@pytest.fixture(scope="module")
def worked(make_module_swarm):
    swarm = make_module_swarm(6)
    in_rounds(swarm, ROUNDS, one_of_each_shape)
    in_rounds(swarm, ROUNDS, lambda client, number: client.put("last/seen", f"{client.agent} at {number}"))
    swarm.cli("sync")
    return swarm


@pytest.fixture(scope="module")
def report(worked):
    return worked.json("contention-report", "--top", "30")


def finding(report, key):
    return next(each for each in report["contended"] if each["key"] == key)


def test_each_shape_gets_its_advice_and_the_merely_busy_get_none(report):
    assert {each["key"]: each["advice"] for each in report["contended"] if not each["key"].startswith("run/")} == {
        "tasks/done": "counter",
        "cost": "counter",
        "results": "log",
        "by-model": "map",
        "job": "own-key",
        "story": "none",
        "budget": "adjust",
        "todo": "queue",
        "last/seen": "per-agent",
    }
    assert [(each["key"], each["writes"], each["contended"]) for each in report["busiest"][:2]] == [
        ("tokens", 12 * ROUNDS, False),
        ("cursor", 7 * ROUNDS, False),
    ]
    lost = [each["lost_seconds"] for each in report["contended"] if each["status"] != "fine"]
    assert lost == sorted(lost, reverse=True)
    cost = report["replica_cost"]
    assert (cost["replicas"], cost["servers"]) == (6, 3)
    assert 0 < cost["disk_bytes_saved"] < cost["disk_bytes"] and 0 < cost["cores_saved"] < cost["cores"]
    assert (report["unreachable"], report["disturbed"]) == ([], [])


def test_a_hot_key_shows_as_retries_and_waits_and_loses_nothing(worked, report):
    found = finding(report, "tasks/done")
    assert (found["writes"], found["writers"], found["conflicts"], found["lost_updates"]) == (6 * ROUNDS, 6, 0, 0)
    assert min(found["retries"], found["waits"]) >= ROUNDS
    assert found["lost_seconds"] > 0 and found["gain"]["expected_rate"] > found["gain"]["rate"]
    assert finding(report, "last/seen")["lost_updates"] == 0
    assert "Contended: 90 writes by 6 agents" in worked.cli("inspect", "key", "tasks/done").stdout
    assert worked.json("inspect", "key", "cursor")["contention"]["fought_over"] is False


def test_a_person_gets_the_period_the_advice_and_the_command_within_80_columns(worked, tmp_path):
    page = tmp_path / "report.html"
    text = worked.cli("contention-report", "--html", page, "--top", "30", env={"COLUMNS": "80"}).stdout
    for expected in ("less than a week", "swarmctl shard tasks/done --as counter", '"run/*/progress"', "not contended"):
        assert expected in text
    assert max(map(len, text.splitlines())) <= 80
    assert "agent-2 lost to agent-1" in page.read_text()


def test_inspect_key_says_what_each_actor_is(worked):
    assert "deciding" in worked.json("inspect", "key", "tasks/done")["actors"].values()
    assert set(worked.json("inspect", "key", "tokens")["actors"].values()) == {"plain"}
    assert "conditional writes that agent-" in worked.cli("inspect", "key", "tasks/done").stdout
    assert "plain writes through agent-2" in worked.cli("inspect", "key", "tokens").stdout


def test_fail_above_sets_the_exit_status(worked):
    assert "collisions per write" in worked.cli("contention-report", "--fail-above", "10%", status=1).stderr
    worked.cli("contention-report", "--fail-above", "1000")


def test_a_period_without_writes_is_empty(worked):
    report = worked.json("contention-report", "--since", "2999-01-01")
    assert (report["period"], report["contended"], report["busiest"]) == (None, [], [])


@pytest.mark.parametrize(("key", "kind"), [("story", "per-agent"), ("todo", "log")])
def test_shard_refuses_a_cure_that_would_not_keep_the_result(worked, key, kind):
    assert "would not keep the result" in worked.cli("shard", key, "--as", kind, "--yes", status=2).stderr


def test_following_the_printed_advice_under_load_ends_with_the_exact_result(worked, report):
    made, moved, family = [], set(), set()

    async def work(client, number):
        me = client.agent
        await add_one(client, "tasks/done")
        await client.update("cost", lambda total: total + 0.25)
        await client.update("results", lambda items: [*items, f"{me}/{number}"])
        await client.update("by-model", lambda counts: tally(counts, "a" if number % 2 else "d"))
        await client.put("last/seen", [me, number])
        if moved:
            await client.incr("job/stats/done")
        else:
            await client.update("job", lambda job: {**job, "stats": tally(job["stats"], "done")})
        await client.update(key := f"run/{ROUNDS - 1 + number}/progress", lambda count: count + 1, default=100)
        family.update([key] if moved else [])
        made.append((me, number))

    def follow():
        for key in ("tasks/done", "cost", "results", "by-model", "last/seen"):
            worked.cli(*shlex.split(finding(report, key)["command"])[1:], "--yes")
        worked.edit(shards=yaml.safe_load(report["families"][0]["rule"]))
        worked.up()
        assert "{'stats/done': 1}" in finding(report, "job")["how"]
        moved.add("job")

    under_load(worked, work, follow)
    worked.cli("sync")
    client, total = worked.connect(), 6 * ROUNDS + len(made)
    reads = {key: client.get(key) for key in ("tasks/done", "cost", "results", "by-model", "last/seen")}
    assert [read.kind for read in reads.values()] == ["counter", "counter", "log", "map", "per-agent"]
    assert (reads["tasks/done"].value, reads["cost"].value) == (total, total / 4)
    assert len(reads["results"].value) == len(set(reads["results"].value)) == total
    odd = sum(number % 2 for _, number in made)
    assert reads["by-model"].value == {"a": 2 * ROUNDS + odd, "b": 2 * ROUNDS, "c": 2 * ROUNDS, "d": len(made) - odd}
    assert reads["last/seen"].rows == {me: [me, number] for me, number in made}
    assert client.get("job").value["stats"]["done"] + client.get("job/stats/done").value == total
    for number, count in Counter(number for _, number in made).items():
        assert client.get(f"run/{ROUNDS - 1 + number}/progress").value == 100 + count + (0 if number else 6)
    assert {client.get(key).kind for key in family} == {"counter"}

    later = worked.json("contention-report", "--top", "1000")
    assert [each["rule"] for each in later["families"]] == [None]
    cured = finding(later, "tasks/done")
    assert (cured["advice"], cured["sharded"]["before"]["writes"] + cured["sharded"]["after"]["writes"]) == (
        "none",
        total,
    )
    assert cured["gain"]["measured_rate"] > 0


def test_a_list_that_is_moved_to_the_queue_under_load_hands_out_each_item_once(worked, report):
    assert "swarm.queue('todo')" in finding(report, "todo")["code"]["add"]
    worked.connect().put("todo", [])
    given, taken, moved = [], [], set()

    async def consume(client):
        first = []
        await client.update("todo", lambda items: (first.append(items[:1]), items[1:])[1])
        taken.extend(first[-1])
        if moved and not first[-1] and (task := await client.queue("todo").take(ttl=120)):
            await task.done()
            taken.append(task.value)

    async def work(client, number):
        given.append(item := f"{client.agent}/{number}")
        await (client.queue("todo").put(item) if moved else client.update("todo", lambda items: [*items, item]))
        if number % 2:
            await consume(client)

    under_load(worked, work, lambda: moved.add("todo"), rounds=3)
    in_rounds(worked, len(given) // 6, lambda client, _: consume(client))
    assert sorted(taken) == sorted(given)
    assert worked.connect().get("todo", fresh=True).value == []


def test_a_family_rule_shards_keys_as_they_come_and_counts_a_default_once(make_swarm):
    kinds = {"n/*": "counter", "log/*": "log", "seen/*": "per-agent", "map/*": "map"}
    swarm = make_swarm(3, shards=[{"key": glob, "as": kind} for glob, kind in kinds.items()])
    in_rounds(swarm, 10, lambda client, number: client.update(f"n/{number}", lambda count: count + 1, default=100))
    client = swarm.connect()
    assert {(read.kind, read.value) for read in client.scan("n/", r="all")} == {("counter", 103)}

    client.put("n/seeded", 5)
    client.incr("n/seeded")
    client.put("n/words", "some")
    client.update("n/words", str.upper)
    client.append("log/a", 1)
    client.update("log/a", lambda items: [*items, 2])
    client.put("seen/a", "me")
    client.put("seen/briefly", "me", ttl=600)
    client.update("map/a", lambda counts: tally(counts, "x"), default={})
    client.update("n/budget", lambda left: left - 1 if left > 0 else left, default=9)
    client.unshard("n/0")
    client.update("n/0", lambda count: count + 1)
    expected = {
        "n/seeded": ("counter", 6),
        "n/words": ("register", "SOME"),
        "n/budget": ("register", 8),
        "log/a": ("log", [1, 2]),
        "seen/a": ("per-agent", "me"),
        "seen/briefly": ("register", "me"),
        "map/a": ("map", {"x": 1}),
        "n/0": ("register", 104),
    }
    assert {key: (client.get(key).kind, client.get(key).value) for key in expected} == expected


@pytest.mark.parametrize("way", ["scan", "watch"])
def test_a_put_over_what_a_listing_did_not_show_is_a_lost_update_too(swarm, way):
    clients = swarm.connect("agent-1"), swarm.connect("agent-2")
    clients[0].put("n", 0, w="all").wait(30)
    for _ in range(12):
        seen = [next(getattr(client, way)("n")).value for client in clients]
        for client, value in zip(clients, seen, strict=True):
            client.put("n", value + 1, w="all").wait(30)
    [found] = swarm.json("contention-report")["contended"]
    assert (found["lost_updates"], found["advice"]) == (12, "update")


def test_a_put_over_what_its_get_did_not_show_is_a_lost_update_until_it_becomes_an_update(swarm):
    a, b = swarm.connect("agent-1"), swarm.connect("agent-2")
    a.put("n", 0, w="all").wait(30)
    for number in range(20):
        seen = [client.get("n").value for client in (a, b)]
        for client, value in zip((a, b), seen, strict=True):
            client.put("n", value + 1, w="all").wait(30)  # so that the next overwrites it, and is no sibling
        for client in (a, b):
            client.put("in turns", (client.get("in turns").value or 0) + 1, w="all").wait(30)
            client.put("unread", number, w="all").wait(30)
    [found] = swarm.json("contention-report")["contended"]
    assert (found["key"], found["conflicts"], found["lost_updates"], found["advice"]) == ("n", 20, 20, "update")
    assert "after a `get`" in swarm.cli("shard", "n", "--as", "per-agent", "--yes", status=2).stderr
    in_rounds(swarm, 10, lambda client, _: add_one(client, "n"))
    assert a.get("n", fresh=True).value == 20 + 30


def test_figures_survive_a_restart_and_a_silent_replica_is_named(swarm):
    in_rounds(swarm, 5, lambda client, number: client.put("k", number, context=""))
    swarm.down()
    swarm.up()
    assert swarm.json("contention-report")["contended"][0]["conflicts"] == 14
    swarm.kill("agent-3")
    outcome = swarm.cli("contention-report", "--json", status=3)
    assert (outcome.json["unreachable"], outcome.json["contended"][0]["writes"]) == (["agent-3"], 10)
    assert "agent-3" in outcome.stderr


def test_conflicts_caused_by_a_partition_drive_no_advice(swarm):
    swarm.cut("s3")
    for client in (swarm.connect("agent-1"), swarm.connect("agent-3")):
        wait_for(lambda c=client: any(member.state != "alive" for member in c.members()), "the cut to be noticed")
        for number in range(15):
            client.put("k", number, context=client.get("k").context, w=1)
    swarm.heal()
    report = swarm.json("contention-report", "--fail-above", "0")
    assert report["contended"] == []
    assert report["disturbed"] == [{"key": "k", "writes": 30, "conflicts": 15, "retries": 0}]


def test_refused_claims_are_contention_and_a_claim_that_need_not_wait_is_none(swarm):
    for agent in swarm.agents * 4:
        swarm.connect(agent).claim("free", ttl=120, wait=5).release()
    assert swarm.connect("agent-1").claim("tasks/1", ttl=120)
    assert not any(swarm.connect(agent).claim("tasks/1", ttl=120, wait=0.2) for agent in ("agent-2", "agent-3"))
    report = swarm.json("contention-report")
    assert report["claims"] == [{"key": "tasks/1", "granted": 1, "refused": 2}]
    [found] = report["contended"]
    assert (found["key"], found["waits"]) == ("tasks/1", 2)
    assert found["lost_seconds"] > 0.3
