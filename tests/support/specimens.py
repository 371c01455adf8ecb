"""One key of every kind and in every odd state, for tests of what copies a swarm."""

from dataclasses import asdict

ODD_VALUE = {
    "bytes": b"\0\xff",
    "lookalike": {"$base64": "AA=="},
    "numbers": [1, 1.0, True, 2**64 - 1],
    "é\u2028": None,
}


def write_specimens(swarm):
    """Needs agent-1 and agent-2 on different servers."""
    one, two = swarm.connect("agent-1"), swarm.connect("agent-2")
    one.put("register", ODD_VALUE)
    one.put("null", None)
    one.put("gone", 1)
    one.delete("gone")
    for client in (one, two):
        client.incr("counter", 21)
        client.add("set", client.agent.encode())
        client.set_field("map", client.agent, [1])
        client.append("events/llm", {"tokens": 5})
    two.put("rows", "earlier", own=True, w="all").wait(30)
    one.put("rows", "later", own=True)
    for kind, base in {"counter": 5, "log": ["base"], "map": {}, "per-agent": "base"}.items():
        one.put(f"sharded/{kind}", base)
        one.shard(f"sharded/{kind}", kind)
    one.incr("sharded/counter")
    one.append("sharded/log", "entry")

    swarm.cut(swarm.config.by_agent["agent-2"].server)
    for client in (one, two):
        client.put("siblings", client.agent, w=1)
        client.set_field("map", "fought over", client.agent, w=1)
    one.put("two kinds", "register", w=1)
    two.append("two kinds", "entry", w=1)
    swarm.heal()
    assert swarm.json("sync")["converged"]
    assert len(one.get("siblings").siblings) == 2 and one.get("two kinds").other_kinds == {"log": ["entry"]}


def content(client):
    """As text, in which 1, 1.0 and True differ."""
    return {
        read.key: repr((read.kind, read.siblings, sorted(read.rows.items()), read.other_kinds, read.sharded))
        for read in client.scan()
    }


def entries(client, key):
    return [asdict(entry) for entry in client.entries(key)]
