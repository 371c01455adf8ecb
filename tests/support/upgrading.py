"""Programs that store one of everything with a released swarmctl, and find it all with this one."""

AGENT = """
import swarmctl, time
swarm = swarmctl.connect()
swarm.put("runs", swarmctl.__version__, own=True)
time.sleep(3600)
"""
"""An agent's own program. It imports whichever swarmctl `up` has shipped."""

STORE = """
import json, os, swarmctl
swarm = swarmctl.connect("agent-1")
swarm.put("plan", "first", w="all")
swarm.incr("spent", 5, op_id="once", w="all")
swarm.add("seen", "a")
swarm.add("seen", "b")
swarm.discard("seen", "a")
swarm.set_field("scores", "qwen", 0.9)
swarm.put("status", b"idle", own=True)
swarm.append("events", {"n": 1})
swarm.put("deleted", 1)
swarm.delete("deleted")
swarm.update("decided", lambda n: n + 1, default=6, merge=max)
swarm.put("hot", 40)
swarm.shard("hot", "counter")
swarm.incr("hot", 2)
lease = swarm.claim("held", ttl=600)
with swarm.claim("free", ttl=600) as ended:
    pass
if has_queues := hasattr(swarm, "queue"):
    swarm.put("cached", "an answer", ttl=3600)
    jobs = swarm.queue("jobs")
    for priority, name in [(3, "done"), (2, "running"), (1, "ready")]:
        jobs.put(name.upper(), id=name, priority=priority)
    jobs.take(wait=30).done()
    running = jobs.take(ttl=600, wait=30)
    jobs.put("LATER", id="later", delay=3600)
swarm.put("last", 1, w="all")
context, cursor = str(swarm.get("plan").context), swarm.entries("events").cursor
print(json.dumps({"context": context, "cursor": cursor, "token": ended.token, "has_queues": has_queues}), flush=True)
os._exit(0)  # with the claim and the task still held
"""

CHECK = """
import json, sys, swarmctl
before = json.loads(sys.argv[1])
with swarmctl.connect("agent-1") as swarm:
    swarm.incr("spent", 5, op_id="once")
    swarm.put("plan", "second", context=before["context"])
    swarm.append("events", {"n": 2})
    swarm.update("decided", lambda n: n + 1)
    expected = {
        "spent": 5, "seen": ["b"], "scores": {"qwen": 0.9}, "status": b"idle", "events": [{"n": 1}, {"n": 2}],
        "deleted": None, "decided": 8, "hot": 42,
    }
    found = {key: swarm.get(key).value for key in expected}
    assert found == expected, found
    assert list(swarm.get("plan").siblings) == ["second"]
    assert [entry.value for entry in swarm.entries("events", cursor=before["cursor"])] == [{"n": 2}]
    assert swarm.claim("held", ttl=5) is None
    for key in ("no lease is left of", "free"):  # a released one is soon collected
        with swarm.claim(key, ttl=60) as lease:
            assert lease.token > before["token"]
    if before["has_queues"]:
        assert swarm.get("cached").value == "an answer" and swarm.get("cached").expires
        jobs = swarm.queue("jobs")
        jobs.put("AGAIN", id="done")
        with jobs.take(wait=30) as task:
            assert (task.id, task.value, task.attempts) == ("ready", "READY", 1), task
        assert jobs.take() is None, "the others are done, held and delayed"
        counts = jobs.counts()
        assert (counts.running, counts.delayed) == (1, 1), counts
"""
