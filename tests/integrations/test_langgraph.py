import asyncio
import operator
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.capabilities import ALL_CAPABILITIES
from langgraph.graph import START, StateGraph
from langgraph.store.base import PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from swarmctl import InvalidInput, Unavailable
from swarmctl.langgraph import SwarmSaver, SwarmStore
from tests.support.waiting import wait_for


class State(TypedDict):
    said: Annotated[list, operator.add]


@pytest.fixture(scope="module")
def swarm(make_module_swarm):
    return make_module_swarm(6)


def graphs(swarm, node):
    builder = StateGraph(State).add_node("node", node).add_edge(START, "node")
    return [builder.compile(checkpointer=SwarmSaver(swarm.connect(agent))) for agent in swarm.agents]


def test_it_conforms_in_every_capability(swarm):
    @checkpointer_test(name="SwarmSaver")
    async def saver():
        yield SwarmSaver(swarm.connect())

    results = asyncio.run(validate(saver)).results
    assert [failure for result in results.values() for failure in result.failures] == []
    assert {name for name, result in results.items() if result.passed} == {each.value for each in ALL_CAPABILITIES}


def test_a_thread_handed_between_six_agents_loses_nothing(swarm):
    agents, config = graphs(swarm, lambda state: {"said": [-state["said"][-1]]}), {"configurable": {"thread_id": "a/b"}}
    for turn in range(1, 101):
        graph, given = agents[turn % 6], {"said": [turn]}
        state = graph.invoke(given, config) if turn % 4 else asyncio.run(graph.ainvoke(given, config))
    assert state["said"] == [said for turn in range(1, 101) for said in (turn, -turn)]
    assert agents[0].get_state({"configurable": {"thread_id": "a"}}).values == {}


def on(thread, **metadata):
    return {"configurable": {"thread_id": thread}, "metadata": metadata}


def test_pruning_keeps_the_state_and_an_interrupted_subgraph_and_frees_the_rest(swarm):
    inner = StateGraph(State).add_node("ask", lambda state: {"said": [interrupt("Go?")]}).add_edge(START, "ask")
    graph, other, *_ = graphs(swarm, inner.compile())
    client, sizes = swarm.connect(), []
    for turn in range(3):
        for thread in ("pruned", "whole"):
            graph.invoke({"said": [turn]}, on(thread))
        other.checkpointer.prune(["pruned"])
        [state] = graph.get_state_history(on("pruned"))
        assert state.parent_config is None
        sizes.append(len(client.keys("langgraph/threads/pruned/", fresh=True)))
        assert graph.invoke(Command(resume="yes"), on("pruned")) == graph.invoke(Command(resume="yes"), on("whole"))
    assert sizes[1] == sizes[2]
    with pytest.raises(InvalidInput, match="list of ids"):
        other.checkpointer.prune("pruned", strategy="delete")


def test_pruning_spares_a_checkpoint_that_is_being_saved(swarm):
    graph, client = graphs(swarm, lambda state: {})[0], swarm.connect("agent-1")
    graph.invoke({"said": [1]}, on("busy"))
    latest = client.get("langgraph/threads/busy/latest//")
    graph.invoke({"said": [2]}, on("busy"))
    newest = graph.get_state(on("busy")).config
    client.put(latest.key, latest.value)  # as prune finds it, if the second run comes between its two reads
    graph.checkpointer.prune(["busy"])
    assert graph.get_state(newest).values == {"said": [1, 2]}


def test_a_copy_goes_its_own_way_and_deleting_the_last_run_goes_back_to_the_one_before(swarm):
    graph, other, *_ = graphs(swarm, lambda state: {})
    graph.invoke({"said": [1]}, on("a copy's/source", run_id="first"))
    other.checkpointer.copy_thread("a copy's/source", "a/copy")
    other.checkpointer.delete_thread("a copy's/source")
    assert graph.invoke({"said": [2]}, on("a/copy", run_id="second")) == {"said": [1, 2]}
    other.checkpointer.delete_for_runs(["second"])
    assert graph.get_state(on("a/copy")).values == {"said": [1]}
    other.checkpointer.delete_for_runs(["first"])
    assert graph.get_state(on("a/copy")).values == {}
    assert swarm.connect().keys("langgraph/threads/a%2Fcopy/values/", fresh=True) == []


def test_history_that_a_delta_channel_needs_is_copied_and_never_deleted(swarm):
    class Deltas(TypedDict):
        said: Annotated[list, DeltaChannel(lambda said, writes: [*said, *(word for each in writes for word in each)])]

    saver = SwarmSaver(swarm.connect(), prefix="deltas/")
    graph = StateGraph(Deltas).add_node("node", lambda state: {}).add_edge(START, "node").compile(checkpointer=saver)
    for turn in (1, 2):
        graph.invoke({"said": [turn]}, on("t", run_id=str(turn)))
    for delete in (lambda: saver.prune(["t"]), lambda: saver.delete_for_runs(["1"])):
        with pytest.raises(NotImplementedError, match="DeltaChannel"):
            delete()
    saver.copy_thread("t", "u")
    assert graph.get_state(on("u")).values == {"said": [1, 2]}


def test_another_agent_resumes_an_interrupt_and_a_minority_gives_no_stale_state(swarm):
    agents, config = graphs(swarm, lambda state: {"said": [interrupt("Go?")]}), {"configurable": {"thread_id": 7}}
    agents[0].invoke({"said": ["asked"]}, config)
    swarm.cut("s1")
    try:
        assert agents[1].invoke(Command(resume="yes"), config) == {"said": ["asked", "yes"]}
        with pytest.raises(Unavailable):
            agents[0].get_state(config)
    finally:
        swarm.heal()


def test_the_latest_checkpoint_is_the_last_saved_even_by_a_slow_clock(swarm):
    earlier_id, later_id = empty_checkpoint(), empty_checkpoint()
    config = {"configurable": {"thread_id": "skew", "checkpoint_ns": ""}}
    saver = SwarmSaver(swarm.connect("agent-2"))
    saver.put(saver.put(config, later_id, {}, {}), earlier_id, {}, {})
    assert SwarmSaver(swarm.connect("agent-3")).get(config)["id"] == earlier_id["id"]


def test_the_store_answers_as_langgraphs_own_does(swarm):
    ours, theirs = SwarmStore(swarm.connect("agent-2")), InMemoryStore()
    namespaces = [("users", "a"), ("users", "a", "notes"), ("users", "ab"), ("users/a", "@é")]
    for store in (ours, theirs):
        for number, namespace in enumerate(namespaces * 2):
            store.put(namespace, f"k/{number}", {"n": number, "about": {"odd": number % 2 == 1}, "tags": ["x"]})
        store.delete(("users", "ab"), "k/2")
    ours = SwarmStore(swarm.connect("agent-3"))
    for prefix in ((), ("users",), ("users", "a"), ("users/a",)):
        for wanted in (None, {"n": {"$gt": 1, "$lte": 5}}, {"about": {"odd": True}, "tags": ["x"]}, {"n": {"$ne": 0}}):
            ours_found, theirs_found = (
                {(item.namespace, item.key, item.value["n"]) for item in store.search(prefix, filter=wanted)}
                for store in (ours, theirs)
            )
            assert ours_found == theirs_found != set()
    for options in (
        {},
        {"prefix": ("users", "*")},
        {"suffix": ("notes",)},
        {"max_depth": 1},
        {"offset": 1, "limit": 2},
    ):
        assert ours.list_namespaces(**options) == theirs.list_namespaces(**options)
    assert [item.value["n"] for item in ours.search(("users",), offset=1, limit=2)] == [5, 4]
    assert asyncio.run(ours.aget(("users", "ab"), "k/2")) is None
    with pytest.raises(InvalidInput, match="by meaning"):
        ours.search(("users",), query="cats")


def test_an_item_expires_and_a_read_puts_that_off(swarm):
    store = SwarmStore(client := swarm.connect("agent-2"), prefix="brief/")
    store.put(("a",), "kept", {}, ttl=60)
    store.put(("a",), "gone", {}, ttl=0.01)
    expires = client.get("brief/a/@kept/").expires
    assert 3500 < expires - time.time() <= 3602
    wait_for(lambda: store.get(("a",), "gone", refresh_ttl=False) is None, "the item to expire")
    assert store.get(("a",), "kept").value == {}
    assert client.get("brief/a/@kept/", fresh=True).expires > expires


@pytest.mark.parametrize("change", [None, {"n": "new"}])
def test_a_read_that_refreshes_an_item_undoes_no_delete_and_no_put(swarm, change):
    writer, reader = (SwarmStore(swarm.connect(agent), prefix="raced/") for agent in ("agent-2", "agent-6"))
    with ThreadPoolExecutor(1) as thread:
        for key in map(str, range(40)):
            writer.put(("a",), key, {"n": "old"}, ttl=60)
            reading = thread.submit(lambda key=key: [reader.get(("a",), key) for _ in range(3)])
            writer.batch([PutOp(("a",), key, change)])
            reading.result()
    left = [[each["value"] for each in read.siblings] for read in swarm.connect().scan("raced/", r="all")]
    assert left == ([[change]] * 40 if change else [])


def test_an_agent_that_may_only_read_gets_an_item_with_a_ttl_and_one_copy_still_reaches_a_majority(make_swarm):
    groups = {"writer": {"count": 3}, "reader": {"count": 3, "write": []}}
    swarm = make_swarm({"groups": groups}, quorum={"write": 1})
    SwarmStore(swarm.connect("writer-1")).put(("a",), "k", {"n": 1}, ttl=60)
    store = SwarmStore(swarm.connect("reader-2"))
    assert store.get(("a",), "k").value == store.search(("a",))[0].value == {"n": 1}
    config, checkpoint = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}, empty_checkpoint()
    SwarmSaver(swarm.connect("writer-2")).put(config, checkpoint, {}, {})
    assert SwarmSaver(swarm.connect("reader-3")).get(config)["id"] == checkpoint["id"]


def test_a_pending_checkpoint_is_written_once_and_waited_for(swarm):
    config, client = {"configurable": {"thread_id": "pending", "checkpoint_ns": ""}}, swarm.connect("agent-1")
    key = "langgraph/threads/pending/latest//"
    swarm.cut("s1")
    with ThreadPoolExecutor(1) as thread:
        try:
            saving = thread.submit(SwarmSaver(client).put, config, empty_checkpoint(), {}, {})
            first = wait_for(lambda: client.get(key).versions, "the write")
            assert not wait([saving], timeout=1.5).done
        finally:
            swarm.heal()
        saving.result()
    assert client.get(key, fresh=True).versions == first


def test_the_manuals_example_runs_as_a_launched_agent(make_swarm):
    [example] = re.findall(
        "```python\n(.*?)```", (Path(__file__).parents[2] / "docs/langgraph.md").read_text(), re.DOTALL
    )
    program = f"{example}\nassert '/releases/' in swarmctl.langgraph.__file__"
    swarm = make_swarm({"count": 1, "command": [sys.executable, "-c", program]}, servers=1)
    log = wait_for(lambda: re.search("finished|Error", text := swarm.cli("logs").stdout) and text, timeout=90)
    assert "Error" not in log, log
    assert (
        len(SwarmSaver(swarm.connect()).get({"configurable": {"thread_id": "41"}})["channel_values"]["messages"]) == 2
    )
