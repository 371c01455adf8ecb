"""What holds for every command, whoever adds it."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from swarmctl.cli.catalog import ENTRIES
from swarmctl.cli.tree import check_command, load

ROOT = Path(__file__).parents[2]
every_command = pytest.mark.parametrize("name", ENTRIES)


def swarmctl_words(line):
    """The arguments of the swarmctl command in a line of shell."""
    words = shlex.split(line, comments=True)
    words = words[words.index("swarmctl") + 1 :]
    end = next((i for i, word in enumerate(words) if re.fullmatch(r"\|\|?|&&?|;|[12]?>.*|<.*", word)), len(words))
    return words[:end]


@every_command
def test_it_takes_an_inventory_and_json(name):
    assert {"-i", "--inventory", "--json"} <= {option for parameter in load(name).params for option in parameter.opts}


@every_command
def test_each_parameter_is_explained(name):
    for parameter in load(name).params:
        assert (parameter.help or "").endswith("."), parameter.name
        if parameter.param_type_name == "argument":
            assert parameter.metavar.startswith("[") != parameter.required, parameter.name
        else:
            assert parameter.is_flag or parameter.metavar, parameter.name


@every_command
def test_it_has_examples_that_parse(name):
    examples = [swarmctl_words(line) for line in load(name).epilog.splitlines() if "swarmctl " in line]
    assert any(words[: len(name.split())] == name.split() for words in examples)
    for words in examples:
        check_command(words)


def test_a_short_flag_means_one_thing_everywhere():
    meanings = {}
    for name in ENTRIES:
        for parameter in load(name).params:
            short, long = min(parameter.opts, key=len), max(parameter.opts, key=len)
            assert meanings.setdefault(short, long) == long, name


def test_the_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts" / "command_reference.py"))
    assert script["PAGE"].read_text() == script["reference"](), "Run `make docs`."


def imported_by(cli, *arguments):
    report = cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}, status=None).stderr
    return {line.rpartition("|")[2].strip() for line in report.splitlines()}


def test_help_imports_no_command(cli):
    imported = imported_by(cli, "--help")
    assert "typer" in imported
    assert not imported & {"asyncio", "rich", "yaml", "msgpack", "swarmctl.ops", "swarmctl.fleet"}


def test_inspecting_a_key_imports_nothing_that_only_servers_or_replicas_need(cli):
    imported = imported_by(cli, "inspect", "key", "k")
    assert "swarmctl.ops.inspect.key" in imported
    assert not imported & {"asyncssh", "paramiko", "aiosqlite", "h11", "swarmctl.protocol.wire.messages"}
