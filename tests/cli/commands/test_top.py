import json
import os
import pty
import select
import termios

from tests.contention.agents import in_rounds
from tests.support.waiting import wait_for


def test_one_view_shows_the_rate_the_hot_keys_and_who_is_silent(make_swarm):
    swarm = make_swarm(4)
    swarm.kill("agent-4")
    process = swarm.cli.spawn("top", "--json")
    clients = [swarm.connect(agent) for agent in ("agent-1", "agent-2")]
    while process.poll() is None:
        context = clients[0].get("fought", r=3).context
        for client in clients:
            client.put("fought", client.agent, context=context)
            for _ in range(5):
                client.incr("busy")
    view = json.loads(process.stdout.read())
    assert (process.returncode, view["unreachable"]) == (3, ["agent-4"])
    assert view["writes_per_second"] > 0
    assert [(hot["key"], hot["conflicts_per_second"] > 0) for hot in view["hot_keys"]] == [
        ("fought", True),
        ("busy", False),
    ]
    assert sum(server["members"].get("alive", 0) for server in view["servers"]) == 3


def test_on_a_terminal_it_redraws_until_q_and_restores_the_terminal(swarm):
    ours, theirs = pty.openpty()
    settings = termios.tcgetattr(theirs)
    process = swarm.cli.spawn("top", "--interval", "200ms", stdin=theirs, stdout=theirs, env={"TERM": "xterm"})
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    try:
        wait_for(lambda: shows(b"No writes."), "the first view")
        in_rounds(swarm, 1, lambda client, _: client.incr("[red]fresh"))
        wait_for(lambda: shows(b"[red]fresh"), "the new key")
        os.write(ours, b"q")
        wait_for(lambda: shows(b"\x1b[?1049l"), "the ordinary screen")
        assert process.wait(30) == 0
        assert termios.tcgetattr(theirs) == settings
    finally:
        os.close(ours)
        os.close(theirs)
