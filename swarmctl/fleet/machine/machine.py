"""What a swarm needs of a server, as the server itself does it. `LocalMachine` and `SystemdMachine` each provide it.

The operator runs any function whose first parameter is a `Machine` through a `Host`:

    await host.call(Machine.start_replicas, names)      # a method: each kind of server has its own
    await host.call(stores.save, names)                 # a function: the same code on both
    async for entries in host.stream(Machine.agent_logs, names, 20, True): ...

So only what differs between the two kinds is declared here. `calls.py` says what may be passed and returned.

Every such function can be repeated, and cut short, without harm: `up` keeps no journal, and recovers from an
interruption by looking at the servers and planning again.
"""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.supervisor.folders import ServerFolders
from swarmctl.fleet.supervisor.launch import AgentLaunch, BuildRequest, Launch
from swarmctl.replica.server_files import LAUNCH_FILE, SupervisorReport, current_report


class LogEntry(NamedTuple):
    name: str
    """Of the replica or the agent."""
    line: str
    """With its time and level in front."""


class Machine(ABC):
    folders: ServerFolders

    @abstractmethod
    def observe(self) -> Facts:
        """It changes nothing."""

    @abstractmethod
    def read_files(self) -> Mapping[str, str]:
        """`Facts.files` alone, for the commands that only talk to replicas."""

    @abstractmethod
    def write_files(self, files: Mapping[str, str | None]) -> None:
        """Replace files in the configuration folder, each atomically, in order; None deletes one.

        The swarm's own user can read them, and nobody else.
        """

    @abstractmethod
    def activate_release(self, release: str) -> None:
        """Make an installed release the one that later starts use. Running processes keep their own."""

    @abstractmethod
    def prune_releases(self, keep: frozenset[str]) -> None: ...

    @abstractmethod
    def start_replicas(self, names: Sequence[str]) -> None:
        """Start them from the active release. They need not be listening yet, but a known failure raises."""

    @abstractmethod
    def stop_replicas(self, names: Sequence[str]) -> None:
        """SIGTERM, then wait until they are gone. They stay stopped, also after a reboot."""

    @abstractmethod
    def erase_replicas(self, names: Sequence[str]) -> None:
        """Delete the data, witness and service of stopped replicas."""

    @abstractmethod
    def replica_logs(self, names: Sequence[str], lines: int, follow: bool) -> Iterator[list[LogEntry]]:
        """The last `lines` of each; then, if following, those to come."""

    @abstractmethod
    def start_agents(self) -> None:
        """Have just the agents of the launch file run, from the active release. Call it after each change to that."""

    @abstractmethod
    def stop_agents(self, seconds: float) -> None:
        """Stop every agent, which takes up to `seconds`. They stay stopped, also after a reboot."""

    @abstractmethod
    def resume_agents(self) -> None:
        """Undo `stop_agents`. It writes nothing of this version's, so the active release may be an older one."""

    @abstractmethod
    def drifted_agents(self) -> Sequence[str]:
        """Those whose unit, user or folder is not as `start_agents` would leave it."""

    @abstractmethod
    def remove_agents_but(self, keep: frozenset[str]) -> None:
        """Delete the folders and users of all other agents."""

    @abstractmethod
    def agent_logs(self, names: Sequence[str], lines: int, follow: bool) -> Iterator[list[LogEntry]]:
        """As `replica_logs`."""

    @abstractmethod
    def start_alerter(self) -> None:
        """From the active release, with the URLs of the alerts file."""

    @abstractmethod
    def stop_alerter(self) -> None:
        """It stays stopped, also after a reboot."""

    @abstractmethod
    def missing_packages(self, names: Sequence[str]) -> Sequence[str]: ...

    @abstractmethod
    def install_packages(self, names: Sequence[str]) -> None:
        """These, and any that the swarm itself needs."""

    @property
    def workshop(self) -> ServerFolders:
        """Where builds are made and sources kept. It is `folders`, but for the length of an upgrade."""
        return self.folders

    @abstractmethod
    def open_workshop(self) -> None:
        """Make its `agents` folder."""

    @abstractmethod
    def prepare_build(self, request: BuildRequest) -> None:
        """See that no earlier `setup` of that group still runs."""

    @abstractmethod
    def job_runner(
        self, agent: AgentLaunch, release: str | None, stdio: Sequence[int]
    ) -> AbstractContextManager[socket.socket]:
        """For `jobs.py`: start `supervisor/job.py` as this agent, from that release or the active one, and connect.

        The agent may open `stdio` again by name. After the block, nothing of the job runs.
        """

    @abstractmethod
    def purge(self, server: str, keep_moved: bool) -> None:
        """Remove all that the swarm put here, if this machine is that server. Its processes have been stopped.

        `keep_moved` leaves the folders that agents left behind.
        """

    @abstractmethod
    def as_swarm_user(self) -> AbstractContextManager[None]:
        """Within it, this thread has only the replicas' rights to files.

        They own the data folder. So a file made there must be theirs, and a link found there must not lead root astray.
        """

    def launch(self) -> Launch | None:
        return Launch.from_json(self.read_files().get(LAUNCH_FILE))

    def agent_report(self) -> SupervisorReport | None:
        """Cheap enough to poll. None unless its writer still runs."""
        return current_report(self.folders.runtime)
