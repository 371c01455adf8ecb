import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from swarmctl.replica.http.service import OPERATIONS
from tests.support.http import Api
from tests.support.waiting import wait_for

MANUAL = (Path(__file__).parents[3] / "docs/http.md").read_text()


def example(language):
    return re.search(f"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


def claimed(api, key, ttl=60):
    return wait_for(lambda: "lease" in (held := api("claim", (200, 409), key=key, ttl=ttl)) and held, "a lease")


def test_the_manual_lists_every_operation():
    cells = re.findall(r"^\| (`[^|]*`) \|", MANUAL, re.MULTILINE)
    assert set(OPERATIONS) <= set(re.findall(r"`(\w+)`", " ".join(cells)))


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_launched_agent_needs_only_a_shell_and_curl(make_swarm):
    wait_for_claims = 'until api claim \'{"key": "ready"}\'; do sleep 0.1; done\nif held'
    swarm = make_swarm({"count": 1, "command": example("sh").replace("if held", wait_for_claims)}, servers=1)
    client = swarm.connect()
    wait_for(lambda: (lease := client.get("tasks/41").lease) and lease.released, "the agent's last step")
    assert {read.key: read.value for read in client.scan()} == {
        "calls": 1,
        "config": {"model": "qwen"},
        "events": ["done"],
        "results/41": "done",
        "tokens": 512,
    }


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_the_manuals_javascript_runs(api):
    command = ["node", "--input-type=module", "-e", example("js")]
    assert subprocess.check_output(command, env=os.environ | api.environment, text=True) == "true\n"


def test_every_kind_reads_alike_over_http_and_in_python(shared, api):
    key = "kinds/é ?&../"
    api("put", key=key, value={"raw": {"$base64": "AP8="}, "float": 1.0})
    for _ in range(2):
        api("incr", key="kinds/counter", by=-3, op_id="once")
    for op, element in (("add", 1), ("add", 2), ("discard", 1)):
        api(op, key="kinds/set", element=element)
    api("set_field", key="kinds/map", field="a", value=1)
    api("set_field", key="kinds/map", field="b", value=None)
    api("delete_field", key="kinds/map", field="a")
    api("put", key="kinds/rows", value="mine", own=True)
    api("append", key="kinds/log", value="entry")
    api("put", key="kinds/gone", value=1)
    api("delete", key="kinds/gone")

    expected = {"counter": -3, "log": ["entry"], "map": {"b": None}, "rows": "mine", "set": [2]}
    expected = {f"kinds/{name}": value for name, value in expected.items()}
    in_python = {read.key: read.value for read in shared.connect("agent-2").scan("kinds/", r="all")}
    assert repr(in_python) == repr(expected | {key: {"float": 1.0, "raw": b"\0\xff"}})
    over_http = {read["key"]: read["value"] for read in api("scan", prefix="kinds/")["reads"]}
    assert over_http == expected | {key: {"float": 1.0, "raw": {"$base64": "AP8="}}}
    assert json.load(api.request("GET", "/v1/get?key=kinds/%C3%A9+%3F%26../&r=2"))["exists"]
    assert api("get", key="kinds/rows")["rows"] == {"agent-1": "mine"}
    assert [member["name"] for member in api("members")["members"]] == shared.agents


def test_contexts_make_siblings_guard_writes_and_survive_sharding(shared, api):
    nothing = api("get", key="n")["context"]
    api("put", key="n", value=1, context=nothing)
    api("put", key="n", value=2, context=nothing)
    assert api("get", key="n")["siblings"] == [1, 2]
    assert api("put", 409, key="n", value=3, if_match=nothing)["error"] == "Conflict"
    api("put", key="n", value=3, if_match=shared.connect().get("n").context)
    assert "another key" in api("put", 400, key="m", value=3, context=nothing)["message"]

    api("shard", key="n", kind="counter")
    three = api("get", key="n")["context"]
    api("put", key="n", value=4, if_match=three)
    api("put", key="n", value=4, if_match=three)
    api("unshard", key="n")
    assert api("get", key="n")["siblings"] == [5]


def test_a_batch_stops_at_a_refusal_and_a_malformed_one_does_nothing(api):
    step = {"op": "incr", "key": "batch"}
    assert "Write 2 " in api("batch", 400, writes=[step, {**step, "by": "x"}])["message"]
    refused = api("batch", 409, writes=[step, {"op": "append", "key": "batch", "value": 1}, step])
    assert (refused["error"], len(refused["receipts"])) == ("WrongKind", 1)
    assert len(api("batch", writes=[step] * 100)["receipts"]) == 100
    assert api("get", key="batch")["value"] == 101


@pytest.mark.parametrize(("op", "field", "limit"), [("keys", "keys", 7), ("scan", "reads", 1000)])
def test_pages_give_each_key_once(api, op, field, limit):
    keys = [f"{op}/{number:03}" for number in range(240)]
    api("batch", (200, 202), writes=[{"op": "put", "key": key, "value": 0} for key in keys])
    api("batch", (200, 202), writes=[{"op": "delete", "key": key} for key in keys[:120]])
    found, after = [], ""
    while after is not None:
        page = api(op, prefix=f"{op}/", after=after, limit=limit)
        found, after = found + [each["key"] for each in page[field]], page["next"]
    assert found == keys[120:]


def test_many_keys_are_read_in_the_order_given(api):
    api("put", key="many/a", value=1)
    api("incr", key="many/b")
    names = ["many/b", "many/none", "many/a"]
    assert api("get_many", keys=names)["reads"] == [api("get", key=name) for name in names]
    assert "a list of keys" in api("get_many", 400, keys="many/a")["message"]


def test_values_are_queried_and_found(api):
    api("put", key="notes/1", value={"topic": "raft", "title": "split brain", "embedding": [1, 0]})
    sql = "select value ->> 'topic' as topic, x'00' as bytes, 1e999 as huge from keys where key = ?"
    rows = api("query", sql=sql, parameters=["notes/1"])["rows"]
    assert rows == [{"topic": "raft", "bytes": {"$base64": "AA=="}, "huge": None}]
    found = api("find", prefix="notes/", where={"topic": "raft"}, text="brain", near=[2, 0], fresh=True)["reads"]
    assert found == [api("get", key="notes/1") | {"score": 1}]
    assert "can only read" in api("query", 400, sql="delete from stored_keys")["message"]


def test_a_log_is_followed_by_cursor_and_summarised(shared, api):
    api("batch", writes=[{"op": "append", "key": "events", "value": {"n": n}} for n in range(3)])
    first = api("entries", key="events", limit=2)
    rest = api("entries", key="events", cursor=first["cursor"])
    assert [entry["value"]["n"] for entry in first["entries"] + rest["entries"]] == [0, 1, 2]
    assert (first["more"], rest["more"]) == (True, False)
    shared.admin("agent-1", "rollup", "events")
    assert [row["measures"] for row in api("summary", key="events")["rows"]] == [{"n": {"sum": 3, "min": 0, "max": 2}}]


def test_a_watch_gives_the_keys_then_their_changes(shared, api):
    api("put", key="watched/a", value=1)
    with Api(shared) as watcher:
        stream = watcher.request("GET", "/v1/watch?prefix=watched/")
        lines = (line for line in map(json.loads, stream) if line["event"] != "idle")
        assert [(next(lines)["event"]) for _ in range(3)] == ["scan", "key", "scanned"]
        shared.connect("agent-3").put("watched/b", 2)
        assert next(line for line in lines if line["key"] == "watched/b")["value"] == 2
        api("delete", key="watched/a")
        assert not next(line for line in lines if line["key"] == "watched/a")["exists"]


def test_listings_from_the_end_a_watch_that_ends_and_deleting_by_prefix(api):
    for number in range(3):
        api("append", key="ends/log", value=number)
        api("put", key=f"ends/{number}", value=number)
    last = api("entries", key="ends/log", last=2)["entries"]
    assert [entry["value"] for entry in last] == [1, 2]
    assert api("entries", key="ends/log", since=last[0]["time"])["entries"] == last
    page = api("keys", prefix="ends/", reverse=True, limit=2)
    assert [each["key"] for each in page["keys"]] == ["ends/log", "ends/2"]
    assert [read["value"] for read in api("scan", prefix="ends/", reverse=True, after=page["next"])["reads"]] == [1, 0]

    events = [json.loads(line)["event"] for line in api.request("GET", "/v1/watch?prefix=ends/1&timeout=0.1")]
    assert [event for event in events if event != "idle"] == ["scan", "key", "scanned"]
    assert api("delete_prefix", prefix="ends/", w=1) == {"deleted": 4, "committed": True}
    assert api("keys", prefix="ends/")["keys"] == []


def test_a_lease_excludes_renews_and_runs_out(shared, api):
    with Api(shared, "agent-2") as rival:
        first = claimed(api, "job")
        assert 0 < first["remaining_seconds"] < 60
        assert rival("claim", 409, key="job")["error"] == "ClaimRefused"
        assert rival("renew", 409, key="job", lease=first["lease"])["error"] == "LeaseLost"
        renewed = api("renew", key="job", lease=first["lease"])
        assert renewed["token"] == first["token"]
        api("release", key="job", lease=renewed["lease"])

        brief = claimed(rival, "job", ttl=0.001)
        assert rival("renew", 409, key="job", lease=brief["lease"])["error"] == "LeaseLost"
        assert first["token"] < brief["token"] < claimed(api, "job")["token"]


def test_a_claim_waits_for_the_holders_lease_to_run_out(shared, api):
    first = claimed(api, "awaited", ttl=0.5)
    with Api(shared, "agent-2") as rival:
        assert rival("claim", key="awaited", wait=30)["token"] > first["token"]


def test_conditions_hold_between_agents_and_a_fresh_read_sees_their_writes(shared, api):
    with Api(shared, "agent-2") as rival:
        api("put", key="leader", value="first", if_absent=True)
        assert rival("put", 409, key="leader", value="second", if_absent=True)["error"] == "Conflict"
        read = rival("get", key="leader", fresh=True)
        api("put", key="leader", value="again", if_match=read["context"])
        assert rival("delete", 409, key="leader", if_match=read["context"])["error"] == "Conflict"
        rival("delete", key="leader", if_match=rival("get", key="leader", fresh=True)["context"])
    assert not api("get", key="leader", fresh=True)["exists"]


def test_a_write_that_is_cut_off_is_pending_until_the_heal(shared, api):
    shared.cut(shared.config.by_agent["agent-1"].server)
    try:
        pending = api("put", 202, key="cut", value=1)
        assert api("get", 503, key="cut", r="majority")["error"] == "Unavailable"
    finally:
        shared.heal()
    assert api("wait", key="cut", receipt=pending["receipt"])["copies"] >= 2
