"""What is wrong with a swarm, and the command that cures each thing or says more."""

from collections.abc import Iterable, Iterator, Mapping

from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.observe.agent_states import AgentState
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.text import key_command
from swarmctl.model.swarm.status import CLOCK_TOLERANCE
from swarmctl.ops.inspect.health import ReplicaHealth, ServerHealth

LOW_DISK_BYTES = 1 << 30
RESTARTS_IN_A_LOOP = 3
_SET_CLOCK = "sudo timedatectl set-ntp true"
_CURES = {"stuck": "restart {}", "lagging": "inspect clocks", "syncing": "sync", "draining": "up"}


@frozen
class Problem:
    kind: str
    names: list[str]
    """The servers, replicas, agents or keys that have it."""
    cure: str
    """A command: one of swarmctl's, or else one to run on those servers."""
    detail: str = ""


def find_problems(
    swarm: SwarmAccess,
    tolerates: int,
    servers: list[ServerHealth],
    replicas: list[ReplicaHealth],
    agents: list[AgentState],
    facts: Mapping[str, Facts],
) -> Iterator[Problem]:
    """The gravest first. What follows from a server being away, or from a drill, is not said again."""
    away = [server.name for server in servers if not server.answers]
    replicas = [replica for replica in replicas if replica.server not in away]
    if tolerates < 0:
        cure = "drill heal" if swarm.cut else "doctor" if away or any(r.cannot_reach for r in replicas) else "up"
        yield Problem("no-majority", [server.name for server in servers if not server.decides], f"swarmctl {cure}")
    yield from _some("server-down", away, "doctor")
    yield from _some("drill", swarm.cut, "drill heal")
    silent = [replica for replica in replicas if replica.pid is None]
    hung = [r.name for r in silent if r.server in facts and facts[r.server].replicas.get(r.name)]
    yield from _some("replica-down", (replica.name for replica in silent if replica.name not in hung), "up")
    yield from _some("replica-hung", hung, "restart {} --only replicas")
    if not swarm.cut:
        yield from _by_detail(
            "cut-off", {replica.name: " ".join(replica.cannot_reach) for replica in replicas}, "doctor"
        )
    yield from _by_detail("cannot-store", {replica.name: replica.storage_error for replica in replicas}, "logs {}")
    yield from _some(
        "replica-crash-loop", (r.name for r in replicas if r.recent_restarts >= RESTARTS_IN_A_LOOP), "logs {}"
    )
    for state, cure in _CURES.items():
        yield from _some(state, (replica.name for replica in replicas if replica.state == state), cure)
    if tolerates >= 0 and not swarm.cut:
        up = {
            replica.server for replica in replicas if replica.name in swarm.config.voters and replica.state == "alive"
        }
        yield from _some("not-voting", (s.name for s in servers if s.name in up and not s.decides), "up")
    yield from _some("pending", (replica.name for replica in replicas if replica.pending), "inspect pending")
    yield from agent_problems(agents)
    for server in servers:
        if abs(server.clock_offset or 0) > CLOCK_TOLERANCE:
            yield Problem("clock-off", [server.name], _SET_CLOCK)
    if disputing := [server.name for server in servers if server.time_disputed]:
        yield Problem("clocks-disagree", disputing, _SET_CLOCK)
    yield from _some("unfinished", (server.name for server in servers if server.unfinished), "up")
    yield from _by_detail("behind", {server.name: ", ".join(server.behind) for server in servers}, "up")
    yield from _by_detail("backup-failed", {server.name: server.backup_error for server in servers}, "doctor")


def agent_problems(agents: list[AgentState]) -> Iterator[Problem]:
    yield from _some("agent-crash-loop", (agent.name for agent in agents if agent.state == "crash-loop"), "logs {}")
    yield from _some("agent-stopped", (agent.name for agent in agents if agent.state in ("stopped", "waiting")), "up")


def refusal_warnings(refusals: Mapping[str, int]) -> Iterator[Problem]:
    agents = sorted(refusals, key=lambda agent: (-refusals[agent], agent))
    counts = ", ".join(f"{agent} ({refusals[agent]:,})" for agent in agents)
    yield from _some("agent-refused", agents, "logs {} --only replicas --grep refusal", counts)


def find_warnings(
    swarm: SwarmAccess, servers: list[ServerHealth], replicas: list[ReplicaHealth], mixed_keys: list[str]
) -> Iterator[Problem]:
    """What wants a look, though the swarm works."""
    if mixed_keys:
        yield Problem("several-kinds", mixed_keys, key_command("inspect key", mixed_keys[0]))
    low = {r.server for r in replicas if r.disk_free_bytes is not None and r.disk_free_bytes < LOW_DISK_BYTES}
    yield from _some("low-disk", sorted(low), "doctor")
    yield from _some("restarted", (r.name for r in replicas if 0 < r.recent_restarts < RESTARTS_IN_A_LOOP), "logs {}")
    yield from _some(
        "not-added", (s.name for s in swarm.inventory.servers if s.name not in swarm.config.by_server), "up"
    )


def _some(kind: str, names: Iterable[str], cure: str, detail: str = "") -> Iterator[Problem]:
    if found := list(names):
        yield Problem(kind, found, f"swarmctl {cure.format(found[0])}", detail)


def _by_detail(kind: str, details: Mapping[str, str | None], cure: str) -> Iterator[Problem]:
    for detail in dict.fromkeys(filter(None, details.values())):
        yield from _some(kind, (name for name in details if details[name] == detail), cure, detail)
