import json
import os
import shlex
import subprocess

import pytest

from swarmctl.cli.terminal import wording

HOSTILE = "a\x1b[2Jb\x9b\r\n\u202ec\udc80"


def test_text_that_a_terminal_would_obey_is_shown_instead():
    assert wording.safe(HOSTILE) == r"a\x1b[2Jb\x9b\r\n\u202ec\udc80"
    assert wording.safe("naïve 鍵 [red]") == "naïve 鍵 [red]"


def test_disarmed_json_is_still_the_same_json():
    text = wording.safe_json(json.dumps([HOSTILE], ensure_ascii=False, indent=1))
    assert json.loads(text) == [HOSTILE]
    assert text.replace("\n", "").isprintable()


def test_a_suggested_command_can_be_pasted():
    assert shlex.split(wording.command("get", "it's $(here)")) == ["swarmctl", "get", "it's $(here)"]
    word = HOSTILE + "\t'é\\"
    script = f'swarmctl() {{ printf %s "$1"; }}; {wording.command(word)}'
    assert script.isprintable()
    assert subprocess.check_output(["bash", "-c", script]) == os.fsencode(word)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (["agent-10", "agent-2"], "agent-2, agent-10"),
        ([f"agent-{n}" for n in (7, 1, 2, 3, 4, 9, 10)], "agent-{1..4,7,9,10}"),
        (["no", "node-010", "node-1"], "no, node-1, node-010"),
    ],
)
def test_names_are_shortened_but_none_is_left_out(given, shown):
    assert wording.names(given) == shown


def test_figures():
    assert [wording.size(n) for n in (0, 1536, 5 << 30)] == ["0 B", "1.5 KiB", "5.0 GiB"]
    assert [wording.duration(s) for s in (0.0123, 1, 90, 7 * 86400)] == ["12 ms", "1 s", "1.5 min", "7 d"]
    assert wording.count(1200, "copy", "copies") == "1,200 copies"
    assert wording.brief("x" * 100, 10) == '"xxxxxxxx…'


def test_a_server_stands_for_its_replicas():
    placement = {server: [f"agent-{n}" for n in range(first, 19, 3)] for first, server in enumerate("abc", 1)}
    given = [*placement["a"], *placement["b"][1:], "agent-3"]
    assert wording.names(given, placement) == "all on a; all on b but agent-2; agent-3"


def test_wrapping_keeps_a_command_whole():
    assert (
        wording.wrapped("  Now run `swarmctl drill heal`, and wait.", 16)
        == "  Now run\n  `swarmctl drill heal`,\n  and wait."
    )
