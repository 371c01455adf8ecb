"""The real supervisor with real agents. A socket that hangs up is all that it needs of a replica."""

import re
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace

import pytest

from swarmctl.fleet.local.machine import kill_leftovers
from swarmctl.fleet.supervisor.folders import ServerFolders, replace_file
from swarmctl.fleet.supervisor.launch import GroupLaunch, Launch, ReplicaBinding
from swarmctl.replica.server_files import LAUNCH_FILE, SupervisorReport
from tests.support.waiting import is_running, wait_for


class Server:
    def __init__(self, folder, port):
        self.folders = ServerFolders(folder, folder, folder)
        (self.folders.builds / "b").mkdir(parents=True)
        self.group = GroupLaunch("b", (), {}, (), 60, 0.1)
        self.bindings = {"agent-1": ReplicaBinding("agent-1", "127.0.0.1", port, "the-token")}
        self.process = None

    def run(self, script, **changes):
        self.group = replace(self.group, **{"command": ("/bin/sh", "-c", script), **changes})
        replace_file(self.folders.config / LAUNCH_FILE, Launch("s1", {"agent": self.group}, self.bindings).to_json())
        if self.process is None or self.process.poll() is not None:
            command = [sys.executable, "-m", "swarmctl.fleet.supervisor", *self.folders.arguments, "supervise"]
            self.process = subprocess.Popen(command)

    def reaches(self, state):
        def reported():
            report = (
                SupervisorReport.from_json(self.folders.report.read_text()) if self.folders.report.exists() else None
            )
            agent = report and report.supervisor_pid == self.process.pid and report.agents.get("agent-1")
            return agent if agent and agent.state == state else None

        return wait_for(reported, state)

    @property
    def log(self):
        path = self.folders.agent_log("agent-1")
        return path.read_text() if path.exists() else ""

    def logs(self, pattern):
        return wait_for(lambda: re.search(pattern, self.log, re.DOTALL), pattern)


class Replica(socket.socket):
    def listen(self):
        super().listen()
        threading.Thread(target=self._hang_up, daemon=True).start()

    def _hang_up(self):
        with suppress(OSError):
            while True:
                self.accept()[0].close()


@pytest.fixture
def replica():
    with Replica() as listener:
        listener.bind(("127.0.0.1", 0))
        yield listener
        listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def server(tmp_path, replica):
    server = Server(tmp_path, replica.getsockname()[1])
    yield server
    server.process.terminate()
    server.process.wait(90)


def test_an_agent_waits_for_its_replica_and_is_left_alone_once_it_has_finished(server, replica):
    server.run('printf "$SWARMCTL_AGENT on $SWARMCTL_SERVER"')
    server.reaches("waiting")
    assert server.log == ""
    replica.listen()
    assert server.reaches("finished").restarts == 0
    assert "OUT agent-1 on s1\n" in server.log


def test_crashes_back_off_into_a_crash_loop_which_a_new_program_ends(server, replica):
    replica.listen()
    server.run("exit 7")
    assert server.reaches("crash-loop").last_exit == "exit status 7"
    delays = [float(delay) for delay in re.findall(r"starting again in (\S+) s", server.log)]
    assert delays[0] < delays[1] < delays[2]
    server.run("", command=("no-such-program",))
    server.logs("can't start no-such-program: No such file")
    server.run("exec sleep 600")
    assert server.reaches("running").restarts == 0


def test_a_program_behind_a_shell_gets_its_grace_and_its_successor_waits(server, replica):
    replica.listen()
    finishing = "trap 'echo finishing; until [ -e go ]; do sleep 0.05; done; echo saved; exit' TERM"
    server.run(f"({finishing}; echo ready; sleep 600 & wait); echo never")
    server.logs("ready")
    server.run("echo successor")
    server.logs("finishing")
    (server.folders.working_folder("agent-1") / "go").touch()
    server.logs("saved.*INFO stopped.*successor")


def test_an_agent_that_ignores_sigterm_is_killed_with_its_children(server, replica):
    replica.listen()
    server.run("trap '' TERM; sleep 600 & echo child $!; wait", grace=0.2)
    child = int(server.logs(r"child (\d+)")[1])
    server.process.terminate()
    assert server.process.wait(30) == 0
    assert not is_running(child) and "grace period ran out" in server.log


def test_a_supervisor_that_was_killed_leaves_no_second_copy_of_an_agent(server, replica):
    replica.listen()
    script = "sleep 600 & echo child $!; wait"
    server.run(script)
    child, leader = int(server.logs(r"child (\d+)")[1]), server.reaches("running").pid
    server.process.kill()
    server.process.wait()
    wait_for(lambda: not is_running(leader), "the agent to end with its supervisor")
    kill_leftovers(server.folders)
    server.run(script)
    server.reaches("running")
    wait_for(lambda: not is_running(child), "the leftover to end")


def test_secrets_that_an_agent_prints_do_not_reach_its_log(server, replica):
    replica.listen()
    env = {"KEY": "sk-123456789", "PEM": "first-line\nsecond-line", "MODEL": "qwen-2.5-72b"}
    server.run('echo "$KEY $SWARMCTL_TOKEN $MODEL $PEM"; printf "\\377\\n"', env=env, secret_names=("KEY", "PEM"))
    server.reaches("finished")
    assert re.findall("OUT (.*)", server.log) == ["[KEY] [SWARMCTL_TOKEN] qwen-2.5-72b [PEM]", "[PEM]", "\ufffd"]
