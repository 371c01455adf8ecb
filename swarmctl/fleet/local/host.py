"""One server of a local swarm."""

from __future__ import annotations

import asyncio
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

from swarmctl.fleet.hosts.code import copy_release, release_id
from swarmctl.fleet.inventory.records import Server
from swarmctl.fleet.local.agents import LocalAgents
from swarmctl.fleet.local.daemons import holder_of, stop_holders
from swarmctl.fleet.local.ports import is_free
from swarmctl.fleet.machine.facts import Facts, RunningProcess
from swarmctl.fleet.observe.deployment import config_in
from swarmctl.fleet.supervisor.folders import MODULE, ServerFolders, link_supervisor, replace_file
from swarmctl.fleet.supervisor.tail import Tail
from swarmctl.model.config import Member
from swarmctl.model.errors import SwarmError

REPLICA_GRACE = 10.0
_SUPERVISOR = "_supervisor"
_MAX_LINE = 1 << 24


class LocalHost:
    def __init__(self, server: Server, swarm_folder: Path, runtime: Path, lock: Callable[[], None]) -> None:
        self.server = server
        self._folder = swarm_folder / "servers" / server.name
        self.folders = ServerFolders(self._folder / "config", self._folder / "data", runtime / server.name)
        self._releases = swarm_folder / "releases"
        self._active = self._folder / "release"
        self._lock = lock
        supervise = partial(self._detach, [_SUPERVISOR], MODULE, "supervise", "--detach")
        self.agents = LocalAgents(self, self.folders, supervise)

    async def observe(self, *, lock: bool = False) -> Facts:
        if lock:
            self._lock()
        files = await self.read_files()
        config = config_in(files)
        releases = frozenset(path.name for path in self._releases.glob("[!.]*"))
        return Facts(
            files=files,
            releases=releases,
            release=active if (active := _text_of(self._active)) in releases else None,
            replicas={
                folder.name: self._process(folder.name, folder / "lock")
                for folder in self.folders.data.glob("[!._]*")
                if folder.is_dir()
            },
            supervisor=self._process(_SUPERVISOR, self.folders.supervisor_lock),
            agent_report=_text_of(self.folders.report),
            busy_ports=frozenset(
                member.port
                for member in (config.by_server.get(self.server.name, ()) if config else ())
                if not is_free(member.port)
            ),
        )

    async def read_files(self) -> Mapping[str, str]:
        texts = {path.name: _text_of(path) for path in self.folders.config.glob("[!.]*")}
        return {name: text for name, text in texts.items() if text is not None}

    async def write_files(self, files: Mapping[str, str | None]) -> None:
        self._make_folders()
        for name, text in files.items():
            if text is None:
                (self.folders.config / name).unlink(missing_ok=True)
            else:
                replace_file(self.folders.config / name, text)

    async def install_release(self) -> None:
        copy_release(self._releases / release_id())

    async def activate_release(self, release: str) -> None:
        self._make_folders()
        replace_file(self._active, release)

    async def prune_releases(self, keep: frozenset[str]) -> None:
        # The servers share one folder of releases.
        active = {_text_of(path) for path in self._folder.parent.glob("*/release")}
        for folder in self._releases.glob("[!.]*"):
            if folder.name not in keep | active:
                shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}")))

    async def start_replicas(self, names: Sequence[str]) -> None:
        if names := [name for name in names if not holder_of(self.folders.data / name / "lock")]:
            await self._detach(names, "swarmctl.replica", "--detach", *names)

    async def stop_replicas(self, names: Sequence[str]) -> None:
        await stop_holders([self.folders.data / name / "lock" for name in names], REPLICA_GRACE)

    async def erase_replicas(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.folders.data / name)
            for suffix in ("witness", "release", "socket"):
                (self.folders.runtime / f"{name}.{suffix}").unlink(missing_ok=True)

    def run_command(self, *arguments: str, stdin: bytes = b"") -> AsyncGenerator[str, None]:
        return self._run(MODULE, *arguments, stdin=stdin)

    async def run_module(self, module: str, *arguments: str) -> list[str]:
        return [line async for line in self._run(module, *arguments, release=self._releases / release_id())]

    async def replica_logs(
        self, names: Sequence[str], lines: int, follow: bool
    ) -> AsyncGenerator[tuple[str, str], None]:
        tails = {name: Tail(self.folders.data / name / "replica.log") for name in names}
        try:
            for name, tail in tails.items():
                for line in tail.last(lines):
                    yield name, line
            while follow:
                await asyncio.sleep(0.1)
                for name, tail in tails.items():
                    for line in tail.new():
                        yield name, line
        finally:
            for tail in tails.values():
                tail.close()

    async def reach(self, member: Member) -> tuple[str, int]:
        return member.host, member.port

    def socket_of(self, member: Member) -> str:
        return str(self.folders.socket(member.name))

    async def route_to(self, member: Member) -> None:
        return None

    async def purge(self) -> None:
        # The configuration goes last, so that a purge cut short can still be understood, and finished.
        for folder in (self.folders.data, self.folders.runtime, self._folder):
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)

    def _process(self, name: str, lock: Path) -> RunningProcess | None:
        pid = holder_of(lock)
        return RunningProcess(pid, _text_of(self.folders.runtime / f"{name}.release")) if pid else None

    def _make_folders(self) -> None:
        for folder in (self.folders.config, self.folders.data, self.folders.runtime):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _active_release(self) -> Path:
        release = _text_of(self._active)
        if not release or not (self._releases / release).is_dir():
            raise SwarmError(f"swarmctl is not installed on {self.server.name}. Run `swarmctl up`.")
        link_supervisor(self._releases / release)
        return self._releases / release

    async def _detach(self, names: Sequence[str], module: str, *arguments: str) -> None:
        self._make_folders()
        release = self._active_release().name
        for name in names:
            replace_file(self.folders.runtime / f"{name}.release", release, durable=False)
        async with aclosing(self._run(module, *arguments)) as lines:
            async for _ in lines:
                pass

    async def _run(
        self, module: str, *arguments: str, stdin: bytes = b"", release: Path | None = None
    ) -> AsyncGenerator[str, None]:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as complaints:
            given.write(stdin)
            given.seek(0)
            # -m imports from the working folder first, and -E keeps PYTHONPATH and PYTHONSAFEPATH from changing that.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-E", "-X", "utf8", "-m", module, *self.folders.arguments, *arguments),
                cwd=release or self._active_release(),
                stdin=given,
                stdout=asyncio.subprocess.PIPE,
                stderr=complaints,
                start_new_session=True,
                limit=_MAX_LINE,
            )
            try:
                while process.stdout and (line := await process.stdout.readline()):
                    yield line.decode(errors="replace").removesuffix("\n")
                await process.wait()
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.communicate()
                raise
            if process.returncode:
                complaints.seek(0)
                cause = _last_words(complaints.read().decode(errors="replace"))
                raise SwarmError(f"On {self.server.name}: {cause or f'{module} ended with {process.returncode}.'}")


def _last_words(stderr: str) -> str:
    """Of a crash, the error; the stack above it says nothing to an operator."""
    lines = stderr.strip().splitlines()
    crashed = lines and lines[0].startswith("Traceback")
    return "\n".join(lines[-1:] if crashed else lines[-20:])


def _text_of(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except (FileNotFoundError, IsADirectoryError):
        return None
