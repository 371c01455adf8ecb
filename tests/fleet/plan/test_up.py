import random

import pytest

from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.plan import steps
from swarmctl.model.errors import InvalidInput, NewerFormat, SwarmError
from tests.fleet.plan.imaginary import Servers, inventory

WORKER = "command: [worker]"
LOWER = "lower the number of servers that can be lost"
ONE_COPY = "lower the safety of committed writes"
NEW_FORMATS = "2.0-a-f2.2"
RULE = "rollups: [{log: events, keep: 7d}]"


def running(wanted, **options):
    servers = Servers()
    servers.up(wanted, **options)
    return servers


def lines(plan):
    return [f"{change.server} {change.action} {change.subject}" for change in plan.changes]


def harm(plan):
    return [f"{change.action} {change.subject}" for change in plan.changes if change.destructive]


def waves(plan, kind=steps.Rollout):
    return [wave for step in plan.steps if isinstance(step, kind) for wave in step.waves]


def test_fifty_agents_are_spread_evenly_and_start_in_one_wave():
    plan = Servers().plan(inventory(count=50))
    config = plan.expected.config
    assert [len(members) for members in config.by_server.values()] == [17, 17, 16]
    assert len({member.address for member in config.members}) == 50
    assert (config.quorum.write, len(waves(plan)), harm(plan)) == (3, 1, [])


@pytest.mark.parametrize(
    ("count", "agents", "write"),
    [(1, "", 2), (3, "", 2), (4, "", 2), (5, "", 3), (9, "", 3), (9, "replicas: per-server", 2)],
)
def test_the_default_write_quorum(count, agents, write):
    assert running(inventory(count=count, agents=agents)).config.quorum.write == write


def test_only_what_died_is_started():
    servers = running(inventory())
    servers.stop("b", "agent-5")
    assert lines(servers.plan(inventory())) == ["b start replica agent-5"]


def test_removing_node_1_beside_node_10_moves_only_its_own_agents():
    servers = running(inventory("node-1 node-10 node-2", 9))
    before = servers.config
    assert servers.plan(inventory("node-2 node-10 node-1", 9)).changes == ()
    assert harm(servers.up(inventory("node-2 node-10", 9))) == ["remove server node-1", LOWER]
    assert {member for member in before.members if member.server != "node-1"} < set(servers.config.members)
    assert [len(members) for members in servers.config.by_server.values()] == [5, 4]


def test_new_agents_go_to_a_new_server_and_no_old_one_moves():
    servers = running(inventory())
    before = servers.config
    servers.up(inventory("a b c d", 8))
    assert set(before.members) < set(servers.config.members)
    assert [member.name for member in servers.config.by_server["d"]] == ["agent-7", "agent-8"]
    assert (servers.config.number, servers.config.epoch) == (before.number + 2, before.epoch + 2)
    assert servers.config.deciders == (*before.deciders, "agent-7")


def test_a_dead_server_is_replaced_without_the_quorum_ever_shrinking():
    servers = running(inventory(count=6))
    servers.dead.add("c")
    plan = servers.up(inventory("a b d", 6))
    assert harm(plan) == ["remove server c"]
    assert all("c" not in wave.servers and wave.expected.config.quorum.write == 3 for wave in waves(plan))
    assert servers.config.by_name["agent-3"].server == "d"
    assert servers.plan(inventory("a b d", 6)).changes == ()


def test_removing_two_dead_servers_warns_of_committed_writes():
    servers = running(inventory())
    servers.dead |= {"b", "c"}
    assert all("even committed" in c.reason for c in servers.plan(inventory("a")).changes if c.kind == "server")
    assert harm(servers.plan(inventory("a"))) == ["remove server b", "remove server c", ONE_COPY, "force new deciders"]
    config = servers.up(inventory("a")).expected.config
    assert config.deciders == ("agent-1",) and config.forced_epoch > 1


def test_with_a_write_quorum_of_one_a_single_dead_server_may_take_committed_writes():
    servers = running(inventory(more="quorum: {write: 1}"))
    servers.dead.add("c")
    assert "even committed" in servers.plan(inventory("a b")).changes[0].reason


def test_a_dead_server_that_comes_back_is_stopped_salvaged_and_decides_again():
    servers = running(inventory(count=3))
    servers.dead.add("c")
    servers.up(inventory("a b", 3))
    servers.dead.clear()
    servers.holdings["c", "agent-3"].add("pending")
    plan = servers.up(inventory(count=3))
    assert harm(plan) == [] and plan.steps[0] == steps.Halt({}, {"c": ("agent-3",)})
    assert "pending" in servers.holdings["b", "agent-2"] and ("c", "agent-3") not in servers.holdings
    assert servers.config.deciders == ("agent-1", "agent-2", "c")


@pytest.mark.parametrize("layout", ["", "replicas: per-server"])
def test_rebalancing_moves_as_few_agents_as_it_must(layout):
    servers, wanted = running(inventory("a b", 9, layout)), inventory("a b c", 9, layout)
    before = servers.up(wanted).expected.config
    after = servers.up(wanted, rebalance=True).expected.config
    moved = [agent for agent, member in after.by_agent.items() if member.server != before.by_agent[agent].server]
    assert sorted(moved) == ["agent-7", "agent-8", "agent-9"]
    assert sorted(after.by_name[name].server for name in after.deciders) == ["a", "b", "c"]
    assert servers.plan(wanted, rebalance=True).changes == ()


def test_a_write_quorum_of_one_needs_a_yes():
    assert harm(running(inventory()).plan(inventory(more="quorum: {write: 1}"))) == [
        "lower the safety of committed writes"
    ]


def test_a_skipped_server_keeps_its_place_and_the_next_up_brings_it_level():
    servers, wanted = running(inventory(agents=WORKER)), inventory(count=8, agents=WORKER, more="quorum: {write: 2}")
    untouched = servers.facts["c"]
    plan = servers.up(wanted, build="b2", skip=["c"])
    assert harm(plan) == [] and servers.facts["c"] == untouched
    assert [len(members) for members in servers.config.by_server.values()] == [3, 3, 2]
    assert servers.plan(wanted, build="b2", skip=["c"]).changes == ()
    assert servers.survey(wanted).deployment.skipped == {"c"}
    assert {change.server for change in servers.up(wanted, build="b2").changes} == {"c"}
    assert not servers.survey(wanted).deployment.skipped and servers.plan(wanted, build="b2").changes == ()


@pytest.mark.parametrize(
    ("wanted", "options", "words"),
    [
        (inventory(), {"skip": ["b", "c"]}, "no majority"),
        (inventory(count=5), {}, "drain the replica agent-6 without c"),
        (inventory("a b c d"), {}, "add the server d without c"),
        (inventory("a c"), {}, "remove the server b without c"),
        (inventory(), {"release": NEW_FORMATS}, "c can't be skipped"),
    ],
)
def test_what_needs_a_skipped_server_is_refused_by_name(wanted, options, words):
    with pytest.raises(InvalidInput, match=words):
        running(inventory()).plan(wanted, **{"skip": ["c"], **options})


def test_new_code_asks_if_a_server_is_down():
    assert harm(running(inventory()).plan(inventory(), "1.1-b", skip=["c"])) == ["pause conditional writes and claims"]


@pytest.mark.parametrize("first_cut", range(25))
def test_a_switch_of_formats_cut_short_twice_is_finished_by_the_next_up(first_cut):
    wanted = inventory(agents=WORKER)
    for second_cut in range(0, 20, 3):
        servers = running(wanted)
        for cut_after in (first_cut, second_cut, None):
            has_begun = any("hold" in facts.files for facts in servers.facts.values()) or bool(servers.migrated)
            assert harm(servers.up(wanted, NEW_FORMATS, cut_after)) == ["migrate the stores"] * (not has_begun)
        assert servers.plan(wanted, NEW_FORMATS).changes == () and not servers.copies
        assert servers.migrated == servers.holdings.keys()
        assert not any("hold" in facts.files for facts in servers.facts.values())
    with pytest.raises(NewerFormat, match="Upgrade swarmctl on this machine"):
        servers.plan(wanted)


@pytest.mark.parametrize(
    ("outdated", "expected"),
    [
        (inventory(count=5, agents=WORKER, more=RULE), ["remove agent agent-6"]),
        (
            inventory("a b", agents=WORKER, more=RULE),
            ["remove server c", LOWER, "set aside the folders of agent-3, agent-6"],
        ),
        (inventory(agents=WORKER), ["remove rollup of events"]),
        (inventory(agents=WORKER, more=RULE.replace("7d", "1d")), ["change rollup of events"]),
        (inventory(agents=WORKER, more=RULE.replace("7d", "9d")), []),
        (
            inventory(more=RULE),
            ["delete the releases and folders of agent", *(f"stop agent agent-{n}" for n in (1, 4, 2, 5, 3, 6))],
        ),
    ],
)
def test_whatever_an_outdated_inventory_would_remove_needs_a_yes(outdated, expected):
    assert harm(running(inventory(agents=WORKER, more=RULE)).plan(outdated)) == expected


def test_an_older_swarmctl_needs_a_yes():
    servers = running(inventory("a"), release="0.10.0-a")
    assert harm(servers.plan(inventory("a"), "0.9.0-b")) == ["install swarmctl 0.9.0-b"]
    assert harm(servers.plan(inventory("a"), "0.10.0-0")) == []


def test_new_code_goes_a_server_at_a_time_and_each_can_go_back():
    plan = running(inventory()).plan(inventory(), "1.1-b")
    assert [[(server, actions.release) for server, actions in wave.servers.items()] for wave in waves(plan)] == [
        [(server, "1.1-b")] for server in "abc"
    ]
    assert [actions.release for wave in waves(plan) for actions in wave.undo.servers.values()] == ["1.0-a"] * 3


def test_new_settings_restart_nothing_and_go_back_under_a_newer_number():
    servers = running(inventory())
    plan = servers.plan(inventory(more="quorum: {write: 2}"))
    assert [list(wave.servers) for wave in waves(plan)] == [["a"], ["b"], ["c"]]
    assert not any(actions.stop or actions.start for wave in waves(plan) for actions in wave.servers.values())
    restored = waves(plan)[1].undo.expected.config
    assert (restored.quorum, restored.epoch) == (servers.config.quorum, servers.config.epoch)
    assert restored.number > plan.expected.config.number


def test_a_new_source_restarts_agents_a_server_at_a_time_and_no_replica():
    plan = running(inventory(agents=WORKER)).plan(inventory(agents=WORKER), build="b2")
    assert waves(plan) == []
    assert [list(wave) for wave in waves(plan, steps.AgentRollout)] == [["a"], ["b"], ["c"]]


def test_a_changed_variable_is_named_and_its_value_is_not():
    servers = running(inventory(agents=WORKER), secrets={"KEY": "first-value", "SAME": "x"})
    plan = servers.plan(inventory(agents=WORKER), secrets={"KEY": "second-value", "SAME": "x"})
    assert {change.reason for change in plan.changes} == {"KEY changed"}
    assert "-value" not in repr(plan) and "s3cret" not in repr(plan)


def test_a_port_taken_while_its_replica_was_down_is_swapped_for_a_free_one():
    servers = running(inventory())
    before = servers.config
    servers.stop("a", "agent-4")
    servers.change("a", busy_ports=frozenset({7000, 7001, 7002}))
    servers.up(inventory())
    assert set(before.members) - set(servers.config.members) == {before.by_name["agent-4"]}
    assert (servers.config.by_name["agent-4"].port, servers.config.epoch) == (7003, before.epoch)


def test_a_wiped_server_gets_the_swarms_own_identity_back():
    servers = running(inventory())
    files = servers.facts["b"].files
    servers.facts["b"] = Facts()
    assert harm(servers.up(inventory())) == []
    assert servers.facts["b"].files == files


def test_two_wiped_servers_need_a_yes_for_what_may_be_lost():
    servers = running(inventory())
    servers.facts |= {"a": Facts(), "b": Facts()}
    [loss] = (change for change in servers.plan(inventory()).changes if change.destructive)
    assert loss.subject == "the lost stores of a and b"
    assert loss.reason.startswith("committed writes and conditional writes that never reached c are lost")


def test_one_wiped_server_needs_a_yes_if_another_is_gone_or_if_one_copy_commits():
    servers = running(inventory())
    servers.facts["a"] = Facts()
    servers.dead.add("b")
    assert "give up the lost stores of a" in harm(servers.plan(inventory("a c")))
    servers = running(wanted := inventory(more="quorum: {write: 1}"))
    servers.change("a", replicas={})
    assert harm(servers.plan(wanted)) == ["give up the lost stores of a"]


def test_a_first_up_that_was_cut_short_is_not_taken_for_a_loss():
    for cut in range(12):
        servers = Servers()
        servers.up(inventory(), cut_after=cut)
        assert harm(servers.up(inventory())) == []


@pytest.mark.parametrize("release", ["1.1-b", NEW_FORMATS])
def test_every_setup_runs_before_anything_is_stopped_or_changed(release):
    servers = running(inventory(agents=WORKER))
    servers.dead.add("c")
    plan = servers.plan(inventory("a b d", agents=WORKER), release, build="b2")
    kinds = [type(step) for step in plan.steps]
    assert kinds[:4] == [steps.Install, steps.SendSource, steps.SendSource, steps.Build]
    assert plan.steps[3].requests.keys() == {"a", "b", "d"} and steps.Build not in kinds[4:]


def test_a_backup_comes_before_a_shorter_keep_and_before_no_other_setting():
    servers = running(inventory(more=RULE))
    shorter, longer = (servers.plan(inventory(more=RULE.replace("7d", keep))) for keep in ("1d", "9d"))
    assert [type(step) for step in shorter.steps] == [steps.BackUp, steps.Rollout]
    assert [type(step) for step in longer.steps] == [steps.Rollout]


def test_stores_without_any_configuration_are_not_taken_for_a_new_swarm():
    servers = running(inventory("a"))
    servers.write("a", {"config.json": "{"})
    with pytest.raises(SwarmError, match=r"no server has a readable config\.json"):
        servers.plan(inventory("a"))


def test_the_only_replica_cannot_move():
    with pytest.raises(InvalidInput, match="only replica"):
        running(inventory("a", 1)).plan(inventory("b", 1))


@pytest.mark.parametrize("seed", range(40))
def test_any_change_cut_short_anywhere_loses_no_write_and_is_finished_by_the_next_up(seed):
    dice, servers = random.Random(seed), Servers()
    for _ in range(12):
        layout = dice.choice(["", "", "replicas: per-server, "]) + dice.choice(["", WORKER])
        names = " ".join(dice.sample("abcde", dice.randint(2, 4)))
        wanted = inventory(names, dice.randint(2, 9), layout, dice.choice(["", RULE, "quorum: {write: 2}"]))
        options = {"release": dice.choice(["1.0-a", "1.0-a", "1.0-b"]), "build": dice.choice(["b1", "b2"])}
        options["rebalance"] = dice.random() < 0.3
        servers.up(wanted, cut_after=dice.randrange(60), **options)
        if dice.random() < 0.5:
            continue
        servers.up(wanted, **options)
        assert servers.plan(wanted, **options).changes == ()
        assert not servers.draining
        assert sorted(servers.config.by_name[name].server for name in servers.config.deciders) == sorted(names.split())
        assert {(member.server, member.name) for member in servers.config.members} == servers.holdings.keys()
        assert len(servers.config.by_agent) == wanted.agents.count
        assert set().union(*servers.holdings.values()) == servers.written
