"""One server of a local swarm: some folders, detached replicas, and our own supervisor, which confines nothing."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path

from swarmctl.fleet.alerts import settings as alerts
from swarmctl.fleet.hosts.code import copy_release, release_id
from swarmctl.fleet.local.daemons import end_holders, holder_of
from swarmctl.fleet.local.ports import is_free
from swarmctl.fleet.machine.calls import POLL_SECONDS, CallFailed, output_of
from swarmctl.fleet.machine.facts import Facts, RunningProcess
from swarmctl.fleet.machine.machine import LogEntry, Machine
from swarmctl.fleet.observe.deployment import config_in
from swarmctl.fleet.supervisor import job
from swarmctl.fleet.supervisor.folders import MODULE, ServerFolders, replace_file
from swarmctl.fleet.supervisor.launch import AgentLaunch, BuildRequest
from swarmctl.fleet.supervisor.tail import Tail
from swarmctl.replica.server_files import SupervisorReport

REPLICA_GRACE = 10.0
_SUPERVISOR, _ALERTER = "_supervisor", "_alerter"
_RUN_MODULE = (sys.executable, "-E", "-X", "utf8", "-m")
"""-m imports from the working folder first, and -E keeps PYTHONPATH and PYTHONSAFEPATH from changing that."""
_changing_releases = threading.Lock()
"""The servers share one folder of releases, and their calls run at once."""


class LocalMachine(Machine):
    def __init__(self, name: str, swarm_folder: Path, runtime: Path) -> None:
        self._name = name
        self._folder = swarm_folder / "servers" / name
        self.folders = ServerFolders(self._folder / "config", self._folder / "data", runtime / name)
        self._releases = swarm_folder / "releases"
        self._active = self._folder / "release"
        self.abandoned = threading.Event()
        """Set when the command ends, so that calls which are still waiting for a process give up."""

    def observe(self) -> Facts:
        files = self.read_files()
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
            alerter=self._process(_ALERTER, self.folders.alerter_lock),
            agent_report=_text_of(self.folders.report),
            busy_ports=frozenset(
                member.port
                for member in (config.by_server.get(self._name, ()) if config else ())
                if not is_free(member.port)
            ),
        )

    def read_files(self) -> Mapping[str, str]:
        texts = {path.name: _text_of(path) for path in self.folders.config.glob("[!.]*")}
        return {name: text for name, text in texts.items() if text is not None}

    def write_files(self, files: Mapping[str, str | None]) -> None:
        self._make_folders()
        for name, text in files.items():
            if text is None:
                (self.folders.config / name).unlink(missing_ok=True)
            else:
                replace_file(self.folders.config / name, text)

    def install_release(self) -> None:
        with _changing_releases:
            copy_release(self._releases / release_id())

    def activate_release(self, release: str) -> None:
        self._make_folders()
        replace_file(self._active, release)

    def prune_releases(self, keep: frozenset[str]) -> None:
        with _changing_releases:
            active = {_text_of(path) for path in self._folder.parent.glob("*/release")}
            for folder in self._releases.glob("[!.]*"):
                if folder.name not in keep | active:
                    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}")))

    def start_replicas(self, names: Sequence[str]) -> None:
        if names := [name for name in names if not holder_of(self.folders.data / name / "lock")]:
            self._detach(names, "swarmctl.replica", "--detach", *names)

    def stop_replicas(self, names: Sequence[str]) -> None:
        end_holders([self.folders.data / name / "lock" for name in names], REPLICA_GRACE, self.abandoned)

    def erase_replicas(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.folders.data / name)
            for suffix in ("witness", "release", "socket"):
                (self.folders.runtime / f"{name}.{suffix}").unlink(missing_ok=True)

    def replica_logs(self, names: Sequence[str], lines: int, follow: bool) -> Iterator[list[LogEntry]]:
        return _logs({name: self.folders.data / name / "replica.log" for name in names}, lines, follow)

    def start_agents(self) -> None:
        """A supervisor that runs already follows the launch file by itself."""
        if not holder_of(self.folders.supervisor_lock):
            kill_leftovers(self.folders)
            self._detach([_SUPERVISOR], MODULE, "supervise", "--detach")

    resume_agents = start_agents

    def stop_agents(self, seconds: float) -> None:
        end_holders([self.folders.supervisor_lock], seconds + 10, self.abandoned)
        kill_leftovers(self.folders)

    def agent_report(self) -> SupervisorReport | None:
        """A killed supervisor's pid may be another process's by now. Its lock is not."""
        report = super().agent_report()
        return report if report and report.supervisor_pid == holder_of(self.folders.supervisor_lock) else None

    def drifted_agents(self) -> Sequence[str]:
        return ()

    def remove_agents_but(self, keep: frozenset[str]) -> None:
        for folder in list(self.folders.private_folders.glob("*")):
            if folder.name not in keep:
                shutil.rmtree(folder, ignore_errors=True)

    def agent_logs(self, names: Sequence[str], lines: int, follow: bool) -> Iterator[list[LogEntry]]:
        return _logs({name: self.folders.agent_log(name) for name in names}, lines, follow)

    def start_alerter(self) -> None:
        self._detach([_ALERTER], alerts.MODULE, "--detach")

    def stop_alerter(self) -> None:
        end_holders([self.folders.alerter_lock], REPLICA_GRACE, self.abandoned)

    def missing_packages(self, names: Sequence[str]) -> Sequence[str]:
        return ()

    def install_packages(self, names: Sequence[str]) -> None:
        """Nothing is installed on the user's own machine."""

    def open_workshop(self) -> None:
        self._make_folders()
        self.folders.agents.mkdir(exist_ok=True)

    def prepare_build(self, request: BuildRequest) -> None:
        """Here `setup` ends with the command that began it."""

    @contextmanager
    def job_runner(self, agent: AgentLaunch, release: str | None, stdio: Sequence[int]) -> Iterator[socket.socket]:
        env = dict(os.environ)
        if agent.binding:
            env["SWARMCTL_CONFIG"] = str(self.folders.config)
            env["SWARMCTL_SOCKET"] = str(self.folders.socket(agent.binding.replica))
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                folder = self._release_folder(release)
                runner = subprocess.Popen(
                    [*_RUN_MODULE, job.MODULE], cwd=folder, env=env, stdin=theirs.fileno(), start_new_session=True
                )
            with runner, ours:
                yield ours

    def purge(self, server: str, keep_moved: bool) -> None:
        self.stop_alerter()
        folders = self.folders
        # The configuration goes last, so that a purge cut short can still be understood, and finished.
        doomed = [folders.data, folders.runtime, self._folder]
        if keep_moved and folders.moved.exists():
            others = [path for parent in (folders.data, self._folder) for path in parent.iterdir()]
            doomed = [folders.runtime, *(path for path in others if path not in (folders.moved, folders.data))]
        for path in doomed:
            with suppress(FileNotFoundError):
                (shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink)(path)

    def as_swarm_user(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _process(self, name: str, lock: Path) -> RunningProcess | None:
        pid = holder_of(lock)
        return RunningProcess(pid, _text_of(self.folders.runtime / f"{name}.release")) if pid else None

    def _make_folders(self) -> None:
        for folder in (self.folders.config, self.folders.data, self.folders.runtime):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _release_folder(self, release: str | None = None) -> Path:
        release = release or _text_of(self._active)
        if not release or not (self._releases / release).is_dir():
            raise CallFailed("swarmctl is not installed. Run `swarmctl up`.")
        return self._releases / release

    def _detach(self, names: Sequence[str], module: str, *arguments: str) -> None:
        """Run a module of the active release that leaves these processes running, and then ends."""
        release = self._release_folder().name
        self._make_folders()
        for name in names:
            replace_file(self.folders.runtime / f"{name}.release", release, durable=False)
        status, said = self._run_module(self._releases / release, module, *self.folders.arguments, *arguments)
        if status:
            raise CallFailed(_last_words(said) or f"{module} ended with {status}.")

    def _run_module(self, release: Path, *arguments: str) -> tuple[int, str]:
        """Its exit status, and all that it printed."""
        process = subprocess.Popen(
            [*_RUN_MODULE, *arguments],
            cwd=release,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        said = b""
        with closing(output_of(process)) as output:
            for chunk in output:
                said += chunk
                if self.abandoned.is_set():
                    raise CallFailed("The command was interrupted.")
        return process.returncode, said.decode(errors="replace")


def _logs(paths: Mapping[str, Path], lines: int, follow: bool) -> Iterator[list[LogEntry]]:
    tails = {name: Tail(path) for name, path in paths.items()}
    try:
        for name, tail in tails.items():
            yield [LogEntry(name, line) for line in tail.last(lines)]
        while follow:
            time.sleep(POLL_SECONDS)
            yield [LogEntry(name, line) for name, tail in tails.items() for line in tail.new()]
    finally:
        for tail in tails.values():
            tail.close()


def kill_leftovers(folders: ServerFolders) -> None:
    """End the agents of a supervisor that was killed, and their children. The environment tells a reused pid."""
    try:
        report = SupervisorReport.from_json(folders.report.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return
    import psutil

    groups = {agent.pid for agent in report.agents.values()} if report else set()
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) in groups and process.environ().get("SWARMCTL_CONFIG") == str(folders.config):
                process.kill()
    folders.report.unlink(missing_ok=True)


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
