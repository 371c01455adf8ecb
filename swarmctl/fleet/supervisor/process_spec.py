"""All that one agent is handed, and what it finds when it starts. It holds nothing of another agent's.

Every start of every agent loads this, so it imports little: pathlib and dataclasses would double the cost.
"""

from __future__ import annotations

import codecs
import json
import os
import re
import socket
from typing import NamedTuple

from swarmctl.model.swarm.invocations import token_of

MAX_LINE_CHARACTERS = 256 * 1024
"""A line that has not ended by then is logged in parts."""
SETUP_HOME = ".home"
"""Within a build, on servers."""
_SHIM = os.path.join(os.path.dirname(os.path.realpath(__file__)), "shim")


class ProcessSpec(NamedTuple):
    fingerprint: str
    source: str
    probation: float
    command: list[str]
    variables: dict[str, str]
    masks: dict[str, str]
    """For each secret, longest first, what a log shows in its place."""
    host: str = ""
    port: int = 0
    """Of its replica. `setup` has none."""

    def __repr__(self) -> str:
        return f"ProcessSpec({self.fingerprint})"

    def to_json(self) -> str:
        return json.dumps(self._asdict())

    @classmethod
    def from_json(cls, text: bytes) -> ProcessSpec:
        return cls(**json.loads(text))

    @property
    def token(self) -> str:
        return self.variables["SWARMCTL_TOKEN"]

    def invoked(self, invocation: str) -> ProcessSpec:
        """For one start of the agent, which its token then names."""
        token = token_of(self.token, invocation)
        masks = dict(sorted([*self.masks.items(), (token, "[SWARMCTL_TOKEN]")], key=lambda mask: -len(mask[0])))
        return self._replace(variables=self.variables | {"SWARMCTL_TOKEN": token}, masks=masks)

    def environment(self, folder: str) -> dict[str, str]:
        env = {"PATH": os.defpath, "PYTHONUNBUFFERED": "1", **os.environ, **self.variables, "PWD": folder}
        return env | {"PYTHONPATH": os.pathsep.join(filter(None, [_SHIM, env.get("PYTHONPATH")]))}

    def replica_listens(self) -> bool:
        with socket.socket() as probe:
            probe.settimeout(0.1)
            return probe.connect_ex((self.host, self.port)) == 0


class MaskedLines:
    """A program's output as lines of text, with a name in place of each secret."""

    def __init__(self, spec: ProcessSpec) -> None:
        self._masks = spec.masks
        self._secrets = re.compile("|".join(map(re.escape, spec.masks)) or "(?!)")
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unended = ""

    def feed(self, chunk: bytes) -> list[str]:
        """The lines that this completes. An empty chunk is the end."""
        *lines, rest = (self._unended + self._decoder.decode(chunk, final=not chunk)).split("\n")
        cut = len(rest) if not chunk else self._safe_cut(rest) if len(rest) > MAX_LINE_CHARACTERS else 0
        lines += [rest[:cut]] if cut else []
        self._unended = rest[cut:]
        return [self._secrets.sub(lambda found: self._masks[found[0]], line.rstrip("\r")) for line in lines]

    def _safe_cut(self, text: str) -> int:
        """Where to split a line that goes on: outside any whole secret, and before any that is still arriving."""
        cut = max(len(text) - max(map(len, self._masks), default=0), 0)
        return max([cut, *(found.end() for found in self._secrets.finditer(text) if found.start() < cut)])


def link_build(build: str, folder: str) -> None:
    """Make each name in the build lead there from a working folder, which keeps the agent's own files."""
    names = set(os.listdir(build)) - {SETUP_HOME}
    os.makedirs(folder, exist_ok=True)
    for entry in list(os.scandir(folder)):
        if entry.name in names and entry.is_dir(follow_symlinks=False):
            import shutil

            shutil.rmtree(entry)
        elif entry.name in names or (entry.is_symlink() and _leads_to_a_build(entry, os.path.dirname(build))):
            os.unlink(entry)
    for name in names:
        os.symlink(f"{build}/{name}", f"{folder}/{name}")


def _leads_to_a_build(link: os.DirEntry[str], builds: str) -> bool:
    return os.readlink(link).startswith(f"{builds}/")
