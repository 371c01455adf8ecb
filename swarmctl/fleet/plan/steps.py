"""The steps that a plan is made of. They run in order; what is inside one runs on all its servers at once."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import field, replace

from swarmctl.fleet.hosts.change import PlannedChange
from swarmctl.fleet.hosts.site import AbsentServers, Provisioning
from swarmctl.fleet.observe.deployment import RollbackPoint
from swarmctl.fleet.observe.releases import Histories, Outcome
from swarmctl.fleet.programs.source import Program
from swarmctl.fleet.supervisor.launch import BuildRequest, GroupLaunch, Launch
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.model.swarm.groups import group_of


@frozen
class ExpectedState:
    """The swarm as it should be at one point of a plan."""

    config: SwarmConfig
    secret: str = field(repr=False)
    running: frozenset[str]
    cut: tuple[str, ...] = ()
    held: bool = False


@frozen
class Provision:
    provisioning: Provisioning


@frozen
class Reprovision:
    """Plan the provisioning again from fresh facts, and apply it: after a purge, that takes peers out of the mesh."""


@frozen
class WriteConfigFiles:
    servers: tuple[str, ...]
    files: Mapping[str, str | None]


@frozen
class Halt:
    longest_stops: Mapping[str, float]
    """Of the agents, by server."""
    replicas: Mapping[str, tuple[str, ...]]


@frozen
class ServerSwitch:
    rollback_point: RollbackPoint
    files: Mapping[str, str] = field(repr=False)
    start: tuple[str, ...]
    has_begun: bool
    """An earlier `up` may have migrated the stores, and has left copies."""


@frozen
class Switch:
    """All servers stop, copy their stores, and start from a release with new formats. If one fails, all go back."""

    release: str
    halt: Halt
    servers: Mapping[str, ServerSwitch]
    expected: ExpectedState


@frozen
class CommitSwitch:
    """A switch becomes final. The holds stay until the next wave."""

    replicas: Mapping[str, tuple[str, ...]]
    """Of the first on each server, the copy from before is kept."""


@frozen
class AwaitVotes:
    expected: ExpectedState


@frozen
class Salvage:
    """A member of the swarm takes what only the old stores of a server hold, which then stop."""

    server: str
    old: ExpectedState
    swarm: ExpectedState


@frozen
class Install:
    servers: tuple[str, ...]


@frozen
class ServerActions:
    """What one server does in a wave, in this order."""

    stop: tuple[str, ...] = ()
    files: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    release: str | None = None
    reload: bool = False
    start: tuple[str, ...] = ()


@frozen
class Wave:
    """Each server's actions, then a health check."""

    servers: Mapping[str, ServerActions]
    expected: ExpectedState
    undo: Wave | None = None
    trial: bool = False
    """Check twice, a moment apart, because the code is new."""


@frozen
class Rollout:
    """At the first wave that fails, it and those before it are undone, last first."""

    subject: str
    waves: tuple[Wave, ...]


@frozen
class SetAlerts:
    servers: tuple[str, ...]
    text: str | None = field(repr=False)
    """Of the file that holds the URLs."""


@frozen
class Undrain:
    expected: ExpectedState


@frozen
class Handover:
    """The leavers refuse new writes; then every other replica gets all that any replica holds."""

    expected: ExpectedState
    leavers: tuple[str, ...] = ()


@frozen
class MoveAgents:
    """Agents change replicas, and find their own writes on the new ones.

    Those that swarmctl did not launch can't be stopped. So the replicas that they leave refuse writes, which clients
    send again, from before a last handover until the rollout has published the move.
    """

    handover: Handover
    sources: tuple[str, ...]
    rollout: Rollout


@frozen
class Erase:
    replicas: Mapping[str, tuple[str, ...]]
    """By server."""
    undrained: frozenset[tuple[str, str]] = frozenset()
    """Each a server and a replica. Their stores are kept among the backups."""


@frozen
class SetAside:
    """The folders of agents that have moved, before a step that would delete them."""

    agents: Mapping[str, frozenset[str]]
    """By server: all that are placed on another, since an `up` that was cut short may have moved any."""


@frozen
class PurgeServers:
    """Servers leave the swarm and its mesh. The others then strike them from the roster."""

    servers: tuple[str, ...]
    roster: str


@frozen
class SendSource:
    """From the operator's disk, or else from a server that holds it."""

    source: str
    program: Program | None
    holders: tuple[str, ...]
    servers: tuple[str, ...]


@frozen
class Build:
    """Of one group's program, after its packages."""

    requests: Mapping[str, BuildRequest]
    """By server."""
    release: str | None
    """Of swarmctl, for `setup`. None for the active one."""
    record: RecordReleases | None = None
    """For a rollback, should `setup` fail."""


@frozen
class AgentActions:
    launch: Launch | None
    """None stops the supervisor."""
    former: Launch | None = None
    watched: tuple[str, ...] = ()
    """Agents that this starts, and whose health decides whether to go on."""
    supervised: bool = True
    """False only writes the launch file, for the next `up`."""
    former_release: str | None = None
    """Set if the supervisor runs an old release, and must restart."""
    reversible: bool = False
    """False where no healthy agent runs, so that there is nothing to go back to."""
    groups: frozenset[str] | None = None
    """Those to take from `launch`, while the others stay as they are. None for all of it."""
    fallback: Mapping[str, GroupLaunch] | None = None
    """The programs to go back to, if not those of `former`."""

    def only(self, groups: Collection[str]) -> AgentActions:
        watched = tuple(agent for agent in self.watched if group_of(agent) in groups)
        return replace(self, groups=frozenset(groups), watched=watched)

    def starting_from(self, current: Launch | None) -> AgentActions:
        """With the whole launch that these actions leave, where earlier ones have left `current`."""
        if self.groups is None or current is None or self.launch is None:
            return self
        return replace(self, launch=current.taking(self.groups, self.launch), former=current)


@frozen
class RecordReleases:
    servers: tuple[str, ...]
    histories: Histories
    groups: frozenset[str]
    """Those that the rollout is of."""
    is_early: bool = True
    """False writes them only once the rollout has gone well, so that running an interrupted one again finishes it."""
    balked: Histories = field(default_factory=dict)
    """For each group that is being rolled back: its history if that fails."""

    def settled(self, outcomes: Mapping[str, Outcome]) -> RecordReleases:
        """After a rollout. A release that was unfinished, and is not named, went well."""
        histories = dict(self.histories)
        for group, history in self.histories.items():
            if group in self.groups and history.current and history.current.outcome == "unfinished":
                ended = replace(history.current, outcome=outcomes.get(group, "done"))
                histories[group] = history.having(ended, history.changed)
        return replace(self, histories=histories)


@frozen
class AgentRollout:
    waves: tuple[Mapping[str, AgentActions], ...]
    record: RecordReleases | None = None


@frozen
class BackUp:
    """Before a step that deletes data."""

    expected: ExpectedState


@frozen
class Prune:
    releases: Mapping[str, frozenset[str]]
    """Those of swarmctl to keep, by server."""


@frozen
class PruneBuilds:
    sources: frozenset[str]
    servers: Mapping[str, tuple[frozenset[str], frozenset[str]]]
    """For each, the builds to keep, and the agents whose folders to keep."""


Step = (
    Provision
    | Reprovision
    | WriteConfigFiles
    | Halt
    | Switch
    | CommitSwitch
    | AwaitVotes
    | Salvage
    | Install
    | Rollout
    | SetAlerts
    | Undrain
    | Handover
    | MoveAgents
    | Erase
    | SetAside
    | PurgeServers
    | SendSource
    | Build
    | BackUp
    | AgentRollout
    | Prune
    | PruneBuilds
)


@frozen
class Plan:
    changes: tuple[PlannedChange, ...]
    steps: tuple[Step, ...]
    expected: ExpectedState
    """Where it ends."""
    addresses: Mapping[str, str] = field(default_factory=dict)
    absent: AbsentServers = field(default_factory=AbsentServers)
    """These two are for `Reprovision`."""
