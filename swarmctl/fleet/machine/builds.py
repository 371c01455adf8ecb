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
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

from swarmctl.fleet.machine.calls import CallFailed, output_of
from swarmctl.fleet.machine.machine import Machine
from swarmctl.fleet.supervisor.folders import ServerFolders, replace_file
from swarmctl.fleet.supervisor.launch import BuildRequest
from swarmctl.fleet.supervisor.process_spec import MaskedLines


def whole(machine: Machine, names: Sequence[str]) -> list[str]:
    """Those that were finished, and in which nothing has changed since."""
    found = []
    for name in names:
        with suppress(OSError, ValueError):
            if machine.folders.build_marker(name).read_text() == _signature(machine.folders.builds / name):
                found.append(name)
    return found


def build(machine: Machine, request: BuildRequest, archive: bytes) -> Iterator[list[str]]:
    """A stream of the lines that `setup` prints."""
    import zipfile

    folders, name = machine.folders, request.setup.group.build
    machine.prepare_build(request)
    _remove(folders, name)
    (folder := folders.builds / name).mkdir(parents=True)
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        for entry in files.infolist():
            Path(files.extract(entry, folder)).chmod(entry.external_attr >> 16 & 0o777)
    if request.setup.group.command:
        yield from _set_up(machine, request)
    replace_file(folders.build_marker(name), _signature(folder))


def prune(machine: Machine, keep: frozenset[str]) -> None:
    for folder in list(machine.folders.builds.glob("*")):
        if folder.is_dir() and folder.name not in keep:
            _remove(machine.folders, folder.name)
    machine.remove_former_agents()


def setup_output(request: BuildRequest, command: Sequence[str], **options: Any) -> Iterator[bytes]:
    """For `Machine.run_setup`, once it has chosen the command and Popen's options."""
    try:
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True, **options
        )
    except OSError as error:
        raise CallFailed(f"{request.called} can't start {command[0]}: {error.strerror}.") from None
    yield from output_of(process)
    if process.returncode:
        raise CallFailed(f"{request.called} failed with exit status {process.returncode}.")


def _set_up(machine: Machine, request: BuildRequest) -> Iterator[list[str]]:
    masked, last_lines = MaskedLines(request.setup.spec), deque[str](maxlen=15)

    def lines_in(chunk: bytes) -> list[str]:
        lines = [line.rstrip()[:500] for line in masked.feed(chunk)]
        last_lines.extend(lines)
        return lines

    try:
        with closing(machine.run_setup(request)) as output:
            for chunk in output:
                yield lines_in(chunk) if chunk else []
    except CallFailed as failure:
        lines_in(b"")
        raise CallFailed("\n  ".join([str(failure), *last_lines])) from None
    yield lines_in(b"")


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
