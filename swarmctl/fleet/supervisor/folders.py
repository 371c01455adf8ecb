"""Where one server keeps a swarm's files."""

import os
from pathlib import Path

from swarmctl.model.encoding.frozen import frozen
from swarmctl.replica.fsync import full_fsync
from swarmctl.replica.server_files import ALERTER_LOCK, REPORT_FILE, SUPERVISOR_LOCK

MODULE = "swarmctl.fleet.supervisor"
MOVED = "_moved"


@frozen
class ServerFolders:
    """Our names in `data` and `runtime` start with an underscore, which no replica's can."""

    config: Path
    data: Path
    runtime: Path

    @property
    def arguments(self) -> list[str]:
        return ["--config", str(self.config), "--data", str(self.data), "--runtime", str(self.runtime)]

    @property
    def agents(self) -> Path:
        return self.data / "_agents"

    @property
    def builds(self) -> Path:
        return self.agents / "builds"

    @property
    def audit_log(self) -> Path:
        return self.data / "_audit.log"

    @property
    def report(self) -> Path:
        return self.runtime / REPORT_FILE

    @property
    def supervisor_lock(self) -> Path:
        return self.runtime / SUPERVISOR_LOCK

    @property
    def alerter_lock(self) -> Path:
        return self.runtime / ALERTER_LOCK

    @property
    def private_folders(self) -> Path:
        """One for each agent: all that it can write to."""
        return self.agents / "folders"

    @property
    def moved(self) -> Path:
        """The private folders of agents that have gone to another server."""
        return self.data / MOVED

    @property
    def specs(self) -> Path:
        """On servers: a file for each agent, which systemd hands to it."""
        return self.config / "agents"

    @property
    def histories(self) -> Path:
        """On servers: how each agent has fared. Beside `runtime`, since only root may write here."""
        return self.runtime.with_name(f"{self.runtime.name}.agents")

    def build_marker(self, build: str) -> Path:
        """It is there once the build is finished."""
        return self.builds / f"{build}.built"

    def socket(self, replica: str) -> Path:
        return self.runtime / f"{replica}.socket"

    def witness(self, replica: str) -> Path:
        return self.runtime / f"{replica}.witness"

    def working_folder(self, agent: str) -> Path:
        return self.private_folders / agent / "work"

    def agent_log(self, agent: str) -> Path:
        return self.agents / "logs" / f"{agent}.log"


def replace_file(path: Path, text: str, *, durable: bool = True, mode: int = 0o600) -> None:
    """Atomically, and with its mode from the first byte."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(
            os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, mode), "w", encoding="utf-8"
        ) as file:
            file.write(text)
            if durable:
                file.flush()
                full_fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            full_fsync(folder)
        finally:
            os.close(folder)
