"""A replica's figures as Prometheus metrics, in the text format."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

from swarmctl.model.keys.task_listing import Counts
from swarmctl.model.swarm.config import SwarmConfig
from swarmctl.model.swarm.groups import group_of
from swarmctl.model.swarm.status import ReplicaStatus, Sample
from swarmctl.replica.server_files import UNFINISHED_FILE, current_report, launched_agents

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SCRAPER = "metrics"
"""The name on a token that opens /metrics on every replica, and nothing else."""

_COUNTERS = {
    "writes": ("writes", "Writes that agents made through this replica."),
    "reads": ("reads", "Keys read through this replica."),
    "retries": ("retries", "Conditional writes refused because the key had moved on."),
    "repeats": ("repeats", "Writes that came again, and took no second effect."),
    "resends": ("resends", "Times that writes were sent again to reach their quorum."),
    "conflict_candidates": ("chained_writes", "Writes made here to registers and map fields, which can conflict."),
    "conflict_free_writes": ("depth_gained", "Such writes, by any replica, that lengthened their causal chain here."),
    "claims": ("claims", "Claims granted."),
    "refused_claims": ("refused_claims", "Claims refused."),
    "tasks_taken": ("tasks_taken", "Tasks that agents took through this replica."),
    "tasks_done": ("tasks_done", "Tasks that they finished."),
    "tasks_failed": ("tasks_failed", "Attempts that they reported as failed."),
    "repaired_slots": ("repaired", "Slots mended by anti-entropy."),
    "rolled_up_entries": ("rolled_up", "Log entries that this replica summarised."),
    "pruned_entries": ("pruned", "Log entries dropped."),
    "collected_slots": ("collected", "Slots rid of tombstones, released leases or finished actors."),
    "expired_values": ("expired", "Values that this replica deleted because their ttl ran out."),
    "damaged_rows": ("damaged", "Rows that failed their checksums."),
    "refused_connections": ("refused_connections", "Connections turned away."),
}
"""Each with its name among the status's counters."""
_GAUGES = {
    "pending_writes": "Writes that are durable here and still short of their quorum.",
    "lag_seconds": "How long it has known of writes that it lacks, without catching up.",
    "members": "Replicas, by the state in which this one sees them.",
    "synced": "0 while a new, restored or rebooted store has yet to catch up with every peer.",
    "storage_failed": "1 while it refuses writes because it can't store them.",
    "uncollected_slots": "Slots that wait to be collected. They pile up while any replica is away.",
    "disk_used_bytes": "The size of its store.",
    "disk_free_bytes": "The room left on its disk.",
    "clients": "Clients connected.",
    "uptime_seconds": "The age of its process.",
    "config_number": "The number of the configuration that it runs.",
    "build_info": "Always 1. The labels are its version and release.",
    "change_unfinished": "1 while a change to this server is under way, or was cut short.",
    "decider_votes": "1 if this server's decider can vote on claims and conditional writes.",
    "queue_tasks": "The tasks of each queue, by state, as this server's decider holds them.",
    "deciders": "How many deciders the swarm has.",
    "clock_offset_seconds": "How far this server's clock is ahead of swarm time.",
    "time_disputed": "1 while no majority of the servers' clocks agree, and nothing is deleted by time.",
    "agent_up": "0 if the agent is stopped, waiting for its replica, or in a crash loop.",
    "agent_info": "Always 1. The labels are the agent's state, group and source.",
    "agent_cpu_cores": "The CPU that the agent's processes have used in the last seconds.",
    "agent_memory_bytes": "Their resident memory, added up.",
    "link_loss_ratio": "The share of the last minute's probes that did not get to the peer and back.",
    "link_round_trip_seconds": "The quickest of the last ten.",
    "backup_age_seconds": "The age of this server's newest scheduled backup.",
    "backup_interval_seconds": "How often one is to be taken.",
    "backup_failed": "1 if the last attempt failed.",
    "up": "Whether the replica answered. Only from `swarmctl metrics`.",
    "recent_conflicts": "The swarm's conflicts in the last five minutes. Only from `swarmctl metrics`.",
}
_LATENCY = "swarmctl_write_duration_seconds"

FAMILIES = {
    **{f"swarmctl_{name}_total": ("counter", text) for name, (_, text) in _COUNTERS.items()},
    **{f"swarmctl_{name}": ("gauge", text) for name, text in _GAUGES.items()},
    "swarmctl_restarts_total": ("counter", "Starts after a crash, a kill or a power cut."),
    "swarmctl_agent_restarts_total": ("counter", "The agent's crashes since it was last changed."),
    "swarmctl_agent_refusals_total": ("counter", "The agent's requests that were outside its scope."),
    _LATENCY: ("histogram", "From a single write's arrival to its receipt, committed or pending."),
}


def samples_of(
    swarm: str, status: ReplicaStatus, bounds: Sequence[float], latencies: Sequence[int], seconds: float
) -> list[Sample]:
    """`latencies` has a count for each of `bounds`, and one for the rest."""
    own = {"swarm": swarm, "server": status.server, "replica": status.name}
    states = Counter(member.state for member in status.members)
    gauges = {
        "pending_writes": status.pending,
        "lag_seconds": status.lag_seconds,
        "synced": int(status.synced),
        "storage_failed": int(status.storage_error is not None),
        "uncollected_slots": status.uncollected,
        "disk_used_bytes": status.disk_bytes,
        "disk_free_bytes": status.disk_free_bytes,
        "clients": status.counters["clients"],
        "uptime_seconds": status.uptime_seconds,
        "config_number": status.config_number,
    }
    buckets = zip([*map(str, bounds), "+Inf"], accumulate(latencies), strict=True)
    return [
        *(Sample(f"swarmctl_{name}_total", own, status.counters.get(key, 0)) for name, (key, _) in _COUNTERS.items()),
        *(Sample(f"swarmctl_{name}", own, value) for name, value in gauges.items()),
        *(Sample("swarmctl_members", own | {"state": s}, states[s]) for s in ("alive", "suspect", "dead", "left")),
        *(Sample("swarmctl_agent_refusals_total", own | {"agent": a}, n) for a, n in status.refusals.items()),
        Sample("swarmctl_build_info", own | {"version": status.version, "release": status.release}, 1),
        Sample("swarmctl_restarts_total", own, status.restarts),
        *(Sample(f"{_LATENCY}_bucket", own | {"le": bound}, count) for bound, count in buckets),
        Sample(f"{_LATENCY}_sum", own, seconds),
        Sample(f"{_LATENCY}_count", own, sum(latencies)),
    ]


def server_samples(config: SwarmConfig, status: ReplicaStatus, settings: Path, runtime: Path) -> list[Sample]:
    """What only a server's decider reports, so that each server counts once."""
    own = {"swarm": config.name, "server": status.server, "replica": status.name}
    gauges: dict[str, float | None] = {
        "change_unfinished": int(status.held or (settings / UNFINISHED_FILE).exists()),
        "decider_votes": int(status.votes and not status.storage_error),
        "deciders": len(config.deciders),
        "clock_offset_seconds": status.clock_offset,
        "time_disputed": int(status.swarm_time == "disputed"),
    }
    if config.backups:
        gauges["backup_age_seconds"] = status.backup_age_seconds
        gauges["backup_interval_seconds"] = config.backups.every
        gauges["backup_failed"] = int(status.backup_error is not None)
    samples = [Sample(f"swarmctl_{name}", own, value) for name, value in gauges.items() if value is not None]
    for link in status.links:
        samples += [
            Sample("swarmctl_link_loss_ratio", own | {"peer": link.peer}, link.loss),
            Sample("swarmctl_link_round_trip_seconds", own | {"peer": link.peer}, link.round_trip_seconds),
        ]
    report = current_report(runtime)
    for name in launched_agents(settings):
        agent, labels = report.agents.get(name) if report else None, own | {"agent": name}
        state, restarts, build = (agent.state, agent.restarts, agent.build) if agent else ("stopped", 0, "")
        samples += [
            Sample("swarmctl_agent_up", labels, int(state not in ("stopped", "waiting", "crash-loop"))),
            Sample("swarmctl_agent_restarts_total", labels, restarts),
            Sample("swarmctl_agent_info", labels | {"state": state, "group": group_of(name), "source": build[:8]}, 1),
        ]
        usage = {"cpu_cores": agent.cpu_cores, "memory_bytes": agent.memory_bytes} if agent else {}
        samples += [Sample(f"swarmctl_agent_{what}", labels, it) for what, it in usage.items() if it is not None]
    return samples


def queue_samples(swarm: str, status: ReplicaStatus, queues: Iterable[Counts]) -> list[Sample]:
    own = {"swarm": swarm, "server": status.server, "replica": status.name}
    return [
        Sample("swarmctl_queue_tasks", own | {"queue": each.name, "state": state}, getattr(each, state))
        for each in queues
        for state in ("ready", "delayed", "blocked", "running", "dead", "cancelled")
    ]


def exposition(samples: Iterable[Sample]) -> str:
    families: defaultdict[str, list[str]] = defaultdict(list)
    for name, labels, value in samples:
        pairs = ",".join(f'{label}="{_escaped(text)}"' for label, text in labels.items())
        families[_LATENCY if name.startswith(_LATENCY) else name].append(f"{name}{{{pairs}}} {round(value, 6)}\n")
    parts = []
    for family, lines in families.items():
        kind, text = FAMILIES.get(family, ("untyped", "From a later version of swarmctl."))
        parts += [f"# HELP {family} {text}\n", f"# TYPE {family} {kind}\n", *lines]
    return "".join(parts)


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
