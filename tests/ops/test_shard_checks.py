"""`never_shard`, and the check of recorded writes that comes before a new `shards:` rule."""

import asyncio
from dataclasses import replace

import pytest

from swarmctl.model.errors import NotShardable
from swarmctl.model.swarm.config import ShardRule
from swarmctl.ops.shard_checks import check_new_rules
from tests.contention.agents import add_one, in_rounds


@pytest.fixture(scope="module")
def swarm(make_module_swarm):
    return make_module_swarm(3, never_shard=["budget*", "n/*/left"], shards=[{"key": "n/*", "as": "counter"}])


def test_never_shard_overrides_the_rules_the_command_and_the_report(swarm):
    for key in ("budget/day", "budget/week", "n/1/left", "n/1/done"):
        in_rounds(swarm, 12, lambda client, _, key=key: add_one(client, key))
    client = swarm.connect()
    assert [client.get(key, r="all").kind for key in ("n/1/left", "n/1/done")] == ["register", "counter"]
    assert "never_shard" in swarm.cli("shard", "budget/day", "--as", "counter", "--yes", status=2).stderr

    [found] = [each for each in swarm.json("contention-report")["contended"] if each["key"] == "budget/day"]
    assert (found["advice"], found["command"]) == ("none", None)
    assert "never_shard" in found["reason"]


def test_a_new_rule_is_refused_on_the_evidence_that_shard_refuses_on(swarm):
    client = swarm.connect()
    for _ in range(3):
        client.update("job/1/log", lambda items: [*items, 1], default=[])
        client.update("job/1/todo", lambda items: items[1:] or [1, 2], default=[])

    async def check(*rules):
        async with swarm.open() as access:
            await check_new_rules(access.site, replace(access.inventory, shards=rules), access.config)

    with pytest.raises(NotShardable, match=r"'job/1/todo' as log: of its writes, 1 took items out"):
        asyncio.run(check(ShardRule("job/*", "log")))
    asyncio.run(check(ShardRule("*/todo", "never"), ShardRule("job/*", "log")))


def test_up_makes_that_check_and_changes_nothing(swarm):
    for _ in range(3):
        swarm.connect().update("story/1", lambda text: text + "x", default="")
    swarm.edit(shards=[{"key": "story/*", "as": "per-agent"}])
    assert "'story/1' as per-agent" in swarm.cli("up", status=2).stderr
    assert swarm.config.shard_kind_for("story/1") is None
    swarm.edit(never_shard=["story/1"])
    assert "never_shard story/1" in swarm.cli("up").stdout
