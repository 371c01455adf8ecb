"""Runs the real command line, in a process of its own."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

from tests.support.forks import Forks
from tests.support.waiting import wait_for

_FORKS = Forks()
_PENDING = re.compile(r'^(Pending|The change is pending)|"committed": false', re.MULTILINE)


@dataclass(frozen=True)
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


class Cli:
    def __init__(self, folder, env):
        self.folder, self.env = folder, env
        self._spawned = []

    def __call__(self, *arguments, status=0, input=None, env=None, timeout=120):
        """`status` is the exit status to insist on, or a tuple of them, or None.

        On a busy machine any write may be pending at its timeout. It passes for 0 once it has committed.
        """
        command = ["-m", "swarmctl", *map(str, arguments)]
        process = _FORKS.run(command, env=self._environment(env), cwd=self.folder, input=input, timeout=timeout)
        stdout, stderr = process.stdout, process.stderr
        story = (
            f"swarmctl {' '.join(map(str, arguments))} exited {process.returncode}\n{stdout[-3000:]}\n{stderr[-3000:]}"
        )
        assert not any(line.startswith("Traceback") for line in stderr.splitlines()), story
        if (status, process.returncode) == (0, 3) and arguments[0] != "inspect" and _PENDING.search(stdout + stderr):
            wait_for(lambda: self("inspect", "pending", status=None, env=env).status == 0, f"a commit after {story}")
            return Outcome(0, stdout, stderr)
        assert status is None or process.returncode in (status if isinstance(status, tuple) else (status,)), story
        return Outcome(process.returncode, stdout, stderr)

    def spawn(self, *arguments, env=None, program=("-m", "swarmctl"), **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [sys.executable, *program, *map(str, arguments)],
            env=self._environment(env),
            **{"cwd": self.folder, "text": True, **pipes, **options},
        )
        self._spawned.append(process)
        return process

    def _environment(self, env):
        return {name: os.fsdecode(value) for name, value in {**os.environ, **self.env, **(env or {})}.items()}

    def close(self):
        while self._spawned:
            with self._spawned.pop() as process:
                process.kill()
