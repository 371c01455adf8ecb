import pytest

from swarmctl.model.errors import NotShardable


@pytest.fixture(scope="module")
def swarm(make_module_swarm):
    return make_module_swarm(3)


def test_it_refuses_what_the_writes_speak_against_asks_the_rest_and_can_be_undone(swarm):
    client = swarm.connect()
    for value in (1, 2, 3):
        client.put("n", value)
    client.update("n", lambda count: count + 1)
    assert "2 put a value without a context" in swarm.cli("shard", "n", "--as", "counter", "--yes", status=2).stderr

    later = ("shard", "n", "--as", "counter", "--since", "2999-01-01")
    plan = swarm.json(*later, "--dry-run")
    assert (plan["kind"], plan["value"], plan["untranslatable"]) == ("counter", 4, {})
    asked = swarm.cli(*later, status=2).stderr
    assert "floor" in asked and "--yes" in asked
    assert client.get("n", r="all").kind == "register"

    assert "floor" in swarm.cli(*later, "--yes").stderr
    assert not swarm.json("shard", "n", "--as", "counter")["changed"]
    swarm.connect("agent-2").update("n", lambda count: count + 10)
    with pytest.raises(NotShardable):
        client.put("n", 0)

    undone = swarm.json("shard", "n", "--undo", "--yes")
    assert (undone["kind"], undone["value"]) == ("register", 14)
    client.put("n", 0)
    assert client.get("n", r="all").siblings == [0]
    assert "n" not in [each["key"] for each in swarm.json("contention-report")["contended"]]


def test_a_write_that_no_python_function_made_is_a_doubt_and_a_ttl_is_an_objection(swarm):
    client = swarm.connect()
    client.put("unseen", 1)
    client.put("unseen", 2, if_match=client.get("unseen").context)
    assert "over HTTP" in swarm.json("shard", "unseen", "--as", "counter", "--dry-run")["doubt"]
    client.update("brief", lambda count: count + 1, default=0, ttl=600)
    assert "`ttl`" in swarm.cli("shard", "brief", "--as", "counter", "--yes", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["words"], "--as"),
        (["words", "--as", "set"], "counter, log, map, per-agent"),
        (["words", "--as", "counter"], "type str"),
        (["wordz", "--as", "log"], "Did you mean 'words'"),
    ],
)
def test_mistakes_are_refused_with_the_cure(swarm, arguments, message):
    swarm.connect().put("words", "some")
    assert message in swarm.cli("shard", *arguments, "--yes", status=2).stderr


def test_a_replica_that_is_down_is_named_and_learns_later(make_swarm):
    swarm = make_swarm(4)
    swarm.connect().put("n", 1, w="all")
    swarm.kill("agent-1")
    assert swarm.json("shard", "n", "--as", "counter", "--yes", status=3)["unreachable"] == ["agent-1"]
    swarm.up()
    swarm.cli("sync")
    assert swarm.connect().get("n").kind == "counter"
