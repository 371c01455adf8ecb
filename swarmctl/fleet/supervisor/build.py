"""Builds: each version of a group's source, unpacked and set up in a folder of its own.

A virtual environment can't be moved, so a build is made in place and marked when it is whole. The one before it
stays as it was, ready for a rollback.
"""

from __future__ import annotations

import io
import json
import os
import shutil
import stat
import subprocess
import tempfile
import zipfile
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import asdict
from hashlib import blake2b
from pathlib import Path

from swarmctl.fleet.supervisor.confined.history import AgentHistory
from swarmctl.fleet.supervisor.folders import ServerFolders, replace_file
from swarmctl.fleet.supervisor.launch import AgentLaunch
from swarmctl.fleet.supervisor.process_spec import MaskedLines
from swarmctl.model.frozen import frozen
from swarmctl.model.records import decode_as


@frozen
class Sandbox:
    user: str
    command: tuple[str, ...]
    """Runs, confined, the launch on its standard input."""


@frozen
class BuildRequest:
    setup: AgentLaunch
    """Its command may be empty."""
    called: str
    """The inventory's field, for messages."""
    sandbox: Sandbox | None = None

    def with_archive(self, archive: bytes) -> bytes:
        """What `build` takes on its standard input, where the secrets in it stay out of sight."""
        return json.dumps(asdict(self)).encode() + b"\n" + archive


def is_whole(folders: ServerFolders, name: str) -> bool:
    """It was finished, and nothing in it has changed since."""
    try:
        return folders.build_marker(name).read_text() == _signature(folders.builds / name)
    except (OSError, ValueError):
        return False


def build(folders: ServerFolders, given: bytes) -> None:
    header, _, archive = given.partition(b"\n")
    request = decode_as(BuildRequest, json.loads(header))
    name = request.setup.group.build
    _remove(folders, name)
    folder = folders.builds / name
    folder.mkdir(parents=True)
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        for entry in files.infolist():
            Path(files.extract(entry, folder)).chmod(entry.external_attr >> 16 & 0o777)
    if request.setup.group.command and request.sandbox:
        subprocess.run(["chown", "-hR", f"{request.sandbox.user}:", folder], check=True)
        try:
            _run_setup(request, request.sandbox.command, None, None)
        except SystemExit:
            if cause := AgentHistory(folders.histories / request.setup.name).blamed_for():
                raise SystemExit(f"{request.called} was killed, because it {cause}.") from None
            raise
        # The agents are other users. Only those of this group have the folder in sight.
        subprocess.run(["chown", "-hR", "0:0", folder], check=True)
        subprocess.run(["chmod", "-R", "a+rX,go-w,ug-s", folder], check=True)
    elif request.setup.group.command:
        _run_setup(request, request.setup.group.command, folder, request.setup.spec.environment(str(folder)))
    replace_file(folders.build_marker(name), _signature(folder))


def prune_builds(folders: ServerFolders, keep: Collection[str]) -> None:
    for folder in list(folders.builds.glob("*")):
        if folder.is_dir() and folder.name not in keep:
            _remove(folders, folder.name)


def _run_setup(request: BuildRequest, command: tuple[str, ...], cwd: Path | None, env: dict[str, str] | None) -> None:
    with open(os.memfd_create("launch"), "w+b") if request.sandbox else tempfile.TemporaryFile() as given:
        given.write(request.setup.spec.to_json().encode() if request.sandbox else b"")
        given.seek(0)
        try:
            process = subprocess.Popen(
                command, cwd=cwd, env=env, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise SystemExit(f"{request.called} can't start {command[0]}: {error.strerror}.") from None
    last_lines: deque[str] = deque(maxlen=15)
    lines, chunk = MaskedLines(request.setup.spec), b"more"
    with process:
        while process.stdout and chunk:
            for line in lines.feed(chunk := os.read(process.stdout.fileno(), 65536)):
                last_lines.append(line.rstrip()[:500])
                print(last_lines[-1], flush=True)
    if process.returncode:
        raise SystemExit("\n  ".join([f"{request.called} failed with exit status {process.returncode}.", *last_lines]))


def _signature(folder: Path) -> str:
    """Of names, sizes and times, since a build may hold gigabytes and every `up` looks."""
    return blake2b(json.dumps(sorted(_entries(str(folder), ""))).encode(), digest_size=16).hexdigest()


def _entries(folder: str, prefix: str) -> Iterator[tuple[str, int, int, int]]:
    for entry in list(os.scandir(folder)):
        found = entry.stat(follow_symlinks=False)
        if not stat.S_ISDIR(found.st_mode):
            yield prefix + entry.name, found.st_mode, found.st_size, found.st_mtime_ns
        elif entry.name != "__pycache__":  # on a local swarm, Python writes these as the agents run
            yield prefix + entry.name, found.st_mode, 0, 0
            yield from _entries(entry.path, f"{prefix}{entry.name}/")


def _remove(folders: ServerFolders, name: str) -> None:
    folders.build_marker(name).unlink(missing_ok=True)
    shutil.rmtree(folders.builds / name, ignore_errors=True)
