import re

import pytest

from swarmctl.cli.tree import check_command
from swarmctl.fleet.inventory import BUILT_IN
from swarmctl.model.errors import InvalidInput
from swarmctl.ops.playbook.reader import read_playbook


@pytest.fixture
def read(tmp_path):
    def read(text, yes=False, encoding="utf-8", **given):
        (path := tmp_path / "book.yaml").write_bytes(text.encode(encoding))
        return read_playbook(path, BUILT_IN, given, check_command, ["--yes", "--accept-host-keys"] * yes)

    return read


def test_a_loop_is_unrolled_over_the_servers(read):
    playbook = read("steps:\n- for_each: servers\n  steps:\n  - run: swarmctl incr ${swarm}/${server} -1\n")
    assert [step.words for step in playbook.steps] == [("incr", f"default/local-{n}", "-1") for n in (1, 2, 3)]


def test_a_value_stays_one_argument_and_is_not_expanded_again(read):
    value = """it's "two"; $(words) ${swarm}"""
    [step] = read("vars: {v: }\nsteps:\n- run: put $${k} ${v}\n", v=value).steps
    assert step.words == ("put", "${k}", value)


def test_a_value_cannot_become_an_option(read):
    with pytest.raises(InvalidInput, match="would be read as an option"):
        read("vars: {v: }\nsteps:\n- run: delete k ${v}\n", v="--prefix")


def test_yes_reaches_only_the_commands_that_ask(read):
    playbook = read("steps:\n- run: status\n- run: delete --prefix -- -k\n", yes=True)
    assert [step.words for step in playbook.steps] == [("status",), ("delete", "--prefix", "--yes", "--", "-k")]
    assert read("steps:\n- run: up\n", yes=True).steps[0].words == ("up", "--yes", "--accept-host-keys")


def test_expected_values_are_typed_as_in_yaml(read):
    [step] = read("steps:\n- run: get k\n  expect: {a: True, b: '1', c: 1, d: [], e: no, f: null}\n").steps
    assert step.expect == {"a": True, "b": "1", "c": 1, "d": [], "e": "no", "f": None}
    assert (step.words[-1], step.exits) == ("--json", (0, 3))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(read, encoding):
    text = "steps:\n- name: Café\n  run: |\n    put k é\n"
    assert read(text.replace("\n", "\r\n"), encoding=encoding).steps == read(text).steps


@pytest.mark.parametrize(
    ("step", "advice"),
    [
        ("run: stauts", "Did you mean 'status'"),
        ("run: inspect", "no command 'inspect'"),
        ("run: sync --dry-rnu", "--dry-run"),
        ("run: incr k lots", "no number"),
        ("run: get", "Missing argument"),
        ("run: status --help", "No such option"),
        ("run: get ${kye}", "no variable 'kye'"),
        ("run: get ${server}", "for_each: servers"),
        ("run: get {{ key }}", "write ${key}"),
        ("run: keys | head", "no shell"),
        ("run: put k 'open", "quotes"),
        ('run: "status\\nsync"', "one command"),
        ("{run: status, wiat: 1m}", "Did you mean 'wait'"),
        ("{run: status, wait: 30}", "no duration"),
        ("{run: status, exit: []}", "never pass"),
        ("{name: Nothing}", "run is missing"),
        ("status", "needs `run:`"),
        ("{for_each: agents, steps: [{run: status}]}", "servers"),
        ("&loop {for_each: servers, steps: [*loop]}", "another loop"),
    ],
)
def test_a_mistake_even_in_the_clean_up_is_named_with_its_line(read, step, advice):
    with pytest.raises(InvalidInput, match=rf"book\.yaml, line 4: .*{re.escape(advice)}"):
        read(f"steps:\n- run: status\ncleanup:\n- {step}\n")


def test_variables_must_be_declared_and_given(read):
    text = "vars:\n  model:\nsteps:\n- run: put k ${model}\n"
    with pytest.raises(InvalidInput, match="--var model=VALUE"):
        read(text)
    with pytest.raises(InvalidInput, match="Did you mean 'model'"):
        read(text, modle="qwen")


def test_a_playbook_that_would_grow_without_bound_is_refused(read):
    doubling = "".join(f"  v{n + 1}: ${{v{n}}}${{v{n}}}\n" for n in range(60))
    with pytest.raises(InvalidInput, match="grows past"):
        read(f"vars:\n  v0: x\n{doubling}steps:\n- run: status\n")
    with pytest.raises(InvalidInput, match="over 1000 steps"):
        read("steps:\n- for_each: servers\n  steps:\n" + "  - run: status\n" * 400)
