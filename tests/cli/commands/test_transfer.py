import gzip
import json
import random
import re
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swarmctl.model.encoding.json_values import from_json, to_json, to_json_each
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import InvalidInput
from swarmctl.model.slots import kinds
from swarmctl.ops.transfer.lines import line_of
from swarmctl.ops.transfer.pieces import Mint, pieces_of
from swarmctl.ops.transfer.spool import spooled
from tests.support.specimens import content, entries, write_specimens


@pytest.fixture(scope="module")
def target(make_module_swarm):
    return make_module_swarm(2, servers=1)


def lines(*objects):
    return "".join(json.dumps(each) + "\n" for each in objects)


def test_every_kind_goes_out_and_comes_back_once(swarm, make_swarm, tmp_path):
    write_specimens(swarm)
    path, copy = tmp_path / "keys.jsonl", make_swarm(1, servers=1)
    keys = swarm.json("export", path)["keys"]
    assert keys == len(content(swarm.connect()))
    assert copy.json("import", path)["created"] == keys
    assert copy.json("import", path)["unchanged"] == keys

    assert content(copy.connect()) == content(swarm.connect())
    assert entries(copy.connect(), "events/llm") == entries(swarm.connect(), "events/llm")
    assert copy.cli("export").stdout == path.read_text()
    exported = {line["key"]: line for line in map(json.loads, path.read_text().splitlines())}
    assert exported["map"]["siblings"] == {"fought over": ["agent-1", "agent-2"]}
    assert swarm.cli("export", "--prefix", "sharded/").stdout.count("\n") == 4


def test_keys_that_exist_are_refused_skipped_or_replaced(target):
    client = target.connect("agent-2")
    client.put("old/register", 1)
    client.incr("old/counter", 5)
    client.append("old/log", "old")
    client.put("old/sharded", 3)
    client.shard("old/sharded", "counter")
    text = lines(
        {"key": "old/new", "value": 0},
        {"key": "old/register", "value": 1.0},
        {"key": "old/counter", "kind": "counter", "value": 2},
        {"key": "old/log", "kind": "log", "value": ["new"]},
        {"key": "old/sharded", "value": 7},
    )
    before = content(client)
    assert "line 2: 'old/register'" in target.cli("import", "-", input=text, status=2).stderr
    assert target.json("import", "-", "--replace", "--dry-run", input=text)["replaced"] == 4
    assert content(client) == before

    assert target.json("import", "-", "--skip-existing", input=text)["skipped"] == 4
    assert content(client).items() > before.items()

    assert target.json("import", "-", "--replace", input=text)["replaced"] == 4
    assert {read.key: (read.kind, repr(read.siblings)) for read in client.scan("old/")} == {
        "old/new": ("register", "[0]"),
        "old/register": ("register", "[1.0]"),
        "old/counter": ("counter", "[2]"),
        "old/log": ("log", "[['new']]"),
        "old/sharded": ("register", "[7]"),
    }


def test_exports_and_backups_keep_the_time_at_which_a_value_expires(target, make_swarm, tmp_path):
    target.cli("put", "ttl/one", "1", "--ttl", "1h", "-w", "all")
    target.cli("put", "ttl/rows", "1", "--own", "--ttl", "7200", "-w", "all")
    target.connect().put("ttl/two", "stays", w="all")
    target.connect().put("ttl/two", "goes", context="", ttl=3600, w="all")

    def expiries(swarm):
        return {read.key: [v.expires for v in read.versions if not v.deleted] for read in swarm.connect().scan("ttl/")}

    before, copy = expiries(target), make_swarm(1, servers=1)
    assert (
        target.json("get", "ttl/one")["expires"] == before["ttl/one"][0] == pytest.approx(time.time() + 3600, abs=600)
    )
    target.cli("backup", tmp_path / "backup")
    copy.cli("restore", tmp_path / "backup")
    assert expiries(copy) == before

    target.cli("export", tmp_path / "keys.jsonl", "--prefix", "ttl/")
    copy.connect().delete_prefix("ttl/")
    copy.cli("import", tmp_path / "keys.jsonl")
    assert expiries(copy) == before


def test_a_log_of_many_pages_arrives_whole_and_rolls_up(target):
    log = {"key": "long", "kind": "log", "value": ["x" * 500] * 3000, "times": [*range(2100, 5100)]}
    target.cli("import", "-", input=lines(log))
    assert [row["count"] for row in target.json("rollup", "long")["logs"][0]["rows"]] == [1500, 1500]
    assert json.loads(target.cli("export", "--prefix", "long").stdout)["value"] == log["value"]


def test_bad_lines_are_named_and_nothing_is_written(target):
    bad = {
        '{"key": "a", "value": 1': "not JSON",
        '{"key": "b", "vaule": 1}': "Did you mean 'value'",
        '{"key": "c", "kind": "counter", "value": "1.5"}': "a number",
        '{"key": "good", "value": 2}': "on line 1 too",
        '{"key": "d", "value": NaN}': "nan",
        '{"key": "e", "value": 1, "siblings": [1, 2]}': "ends with the value",
        '{"key": "f", "value": {"$base64": "?"}}': "base64",
        '{"key": "g", "kind": "log", "value": [1], "times": [1790000000000]}': "seconds since",
        '{"key": "h", "key": "i", "value": 1}': "twice",
        "[" * 100_000: "nested",
    }
    complaint = target.cli("import", "-", input=lines({"key": "good", "value": 1}) + "\n".join(bad), status=2).stderr
    for number, cause in enumerate(bad.values(), 2):
        assert re.search(f"line {number}: .*{cause}", complaint), complaint
    assert not target.connect().get("good").exists


def test_a_json_array_is_told_how_to_become_lines(tmp_path):
    (path := tmp_path / "keys.json").write_text(json.dumps([{"key": "a", "value": 1}], indent=2))
    with pytest.raises(InvalidInput, match="jq -c"), spooled(path, print):
        pass


def test_the_manuals_lines_import(target):
    page = (Path(__file__).parents[3] / "docs/backup.md").read_text()
    [sample] = re.findall("```json\n(.*?)```", page, re.DOTALL)
    assert target.json("import", "-", input=sample)["created"] == len(kinds.KINDS)
    assert set(sample.splitlines()) <= set(target.cli("export").stdout.splitlines())


TEXT = '{"key": "é", "value": "ü"}\n{"key": "b", "value": 2}\n'


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n\r\n").encode("utf-16"),
        TEXT.rstrip().encode(),
        gzip.compress(TEXT.encode()),
    ],
    ids=["bom", "powershell", "no last newline", "gzip"],
)
def test_files_as_people_save_them_read_alike(tmp_path, saved):
    (path := tmp_path / "keys").write_bytes(saved)
    with spooled(path, print) as spool:
        [chunk] = spool.chunks()
    assert {key: piece.value for key, [piece] in chunk.items()} == {"é": encode("ü"), "b": encode(2)}


names = st.sampled_from(["$base64", "$$base64", "base64", "a"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text(max_size=3) | st.binary(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=2),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, database=None)
@given(values)
def test_json_loses_nothing_of_a_value(value):
    assert encode(from_json(to_json(value))) == encode(value)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(values | st.sampled_from([', "\\ud800", ', ["", "\\ud800", ""], {"$base64": ""}]), max_size=4))
def test_values_that_are_encoded_together_come_out_as_they_do_alone(some):
    assert to_json_each(some) == list(map(to_json, some))


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    st.sampled_from(kinds.KINDS) | values,
    st.dictionaries(
        st.sampled_from(["value", "siblings", "rows", "times", "writers", "sharded", "other_kinds"]), values, max_size=3
    ),
)
def test_any_line_is_refused_or_makes_a_key_that_reads(kind, fields):
    try:
        key, pieces = pieces_of({"key": "k", "kind": kind, **fields})
    except InvalidInput:
        return
    assert line_of(key, Mint().slots(pieces, {}))["kind"] == kind


def test_whatever_export_writes_imports(swarm, target):
    for agent in swarm.agents:
        swarm.connect(agent).incr("edge/huge", 2**63 - 1, w="all")
        swarm.connect(agent).incr("edge/debt", -(2**63), w="all")
    swarm.connect().put("edge/long field", {"f" * 2000: 1, "g": 2})
    swarm.connect().shard("edge/long field", "map")
    writes = [
        *(("put", value) for value in ([], {}, 0, None, [1], {"a": 1})),
        *(("shard", kind) for kind in kinds.SHARDED_KINDS * 2),
        *[("unshard",), ("delete",), ("incr", 1), ("append", 1), ("add", 1), ("discard", 1)],
        *[("set_field", "a", 2), ("delete_field", "a"), ("delete_field", "a"), ("own",)],
    ]
    chance = random.Random(1)
    for cut in ((), ("s1",)):
        swarm.cut(*cut)
        for client in map(swarm.connect, ("agent-1", "agent-2")):
            for key in [f"edge/{number}" for number in range(400)] * 2:
                method, *arguments = chance.choice(writes)
                if cut and client.agent == "agent-1" and "shard" in method:
                    continue  # that takes a majority
                with suppress(InvalidInput):
                    if method == "own":
                        client.put(key, 1, own=True, w=1)
                    else:
                        getattr(client, method)(key, *arguments, w=1)
    swarm.heal()
    exported = swarm.cli("export").stdout
    target.cli("import", "-", input=exported)
    assert target.cli("export", "--prefix", "edge/").stdout.splitlines() == exported.splitlines()
    assert target.json("import", "-", input=exported)["unchanged"] == exported.count("\n")
    assert target.connect().get("edge/huge").value == 3 * (2**63 - 1)
