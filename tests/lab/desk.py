"""An operator's desk in the lab: an inventory, a state folder of their own, and the real command."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import yaml

from tests.lab.hosts import OPERATOR_ADDRESS, run, wait_for
from tests.support import webhook as mocks
from tests.support.waiting import QUORUM_TIMEOUT

SWARMCTL = (sys.executable, "-m", "swarmctl")


class Operator:
    def __init__(self, lab, desk="desk", **inventory):
        self.lab = lab
        self.folder = lab.home / desk
        self.folder.mkdir(exist_ok=True)
        self.path = self.folder / "swarm.yaml"
        self.variables = {"SWARMCTL_HOME": self.folder / "state"}
        self.inventory = {"name": "lab", "servers": {name: name for name in lab.hosts}, "agents": {"count": 3}}
        self.inventory["quorum"] = {"timeout": QUORUM_TIMEOUT}
        self.edit(**inventory)

    def edit(self, **fields):
        self.inventory.update(fields)
        self.path.write_text(yaml.safe_dump(self.inventory, sort_keys=False))

    def __call__(self, *arguments, status=0, **variables):
        began = time.monotonic()
        done = self.lab.python(*SWARMCTL[1:], *arguments, cwd=self.folder, **self.variables | variables)
        print(f"{time.monotonic() - began:5.1f} s  swarmctl", *arguments)  # pytest shows this with a failure
        report = f"swarmctl {' '.join(map(str, arguments))} exited {done.returncode}:\n{done.stdout}{done.stderr}"
        assert status is None or done.returncode in (status if isinstance(status, tuple) else (status,)), report
        assert "Traceback" not in done.stderr and "Warning" not in done.stderr, report
        return done

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def run(self, *command, **variables):
        return run(*self.lab.as_operator(*command, **self.variables | variables), cwd=self.folder)

    def python(self, program, *arguments, **variables):
        """What it prints."""
        done = self.lab.python("-c", program, *arguments, cwd=self.folder, **self.variables | variables)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def spawn(self, *command, stderr=subprocess.PIPE, **variables):
        pipe = subprocess.PIPE
        line = self.lab.as_operator(*command, **self.variables | variables)
        return subprocess.Popen(line, cwd=self.folder, stdin=pipe, stdout=pipe, stderr=stderr, text=True)

    @contextmanager
    def on_terminal(self, *arguments):
        """The running command, and the lines of its progress, which must be read to their end."""
        screen, terminal = os.openpty()
        with open(screen, errors="replace") as lines:
            process = self.spawn(*SWARMCTL, *arguments, stderr=terminal, TERM="xterm", COLUMNS=120)
            os.close(terminal)
            with process:
                try:
                    yield process, _until_hang_up(lines)
                finally:
                    process.kill()

    def up(self, *arguments, **options):
        """The changes that it made."""
        return self.json("up", "--accept-host-keys", *arguments, **options)["changes"]

    def replicas(self):
        return {replica["name"]: replica for replica in self.json("status", status=None)["replicas"]}

    def pids(self):
        return {name: replica["pid"] for name, replica in self.replicas().items()}

    def wait_until_healthy(self):
        wait_for(lambda: self("status", status=None).returncode == 0, "a healthy swarm")

    @contextmanager
    def webhook(self, after):
        """A mock on the operator's machine, which the inventory's `alerts` then name."""
        notes = self.folder / "webhook.jsonl"
        with self.spawn(sys.executable, "-I", mocks.__file__, OPERATOR_ADDRESS, notes) as process:
            mock = mocks.Mock(notes, process.stdout.readline().strip())
            self.edit(alerts=mock.write_urls(self.folder) | {"after": after})
            yield mock

    def failed_checks(self, **options):
        checks = self.json("doctor", "--accept-host-keys", status=3, **options)["checks"]
        return {(check["name"], check["server"]): check for check in checks if check["state"] == "failed"}


def _until_hang_up(lines):
    with suppress(OSError):
        yield from lines
