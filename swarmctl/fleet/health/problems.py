"""What is wrong with a swarm, in words, and the command that cures each thing or says more.

What only follows from another problem is not said again, since its own cure would fail: nothing can be started on a
full disk, and nothing but `up` ends an upgrade. For the same reason a cure depends on which servers answer.
"""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping

from swarmctl.fleet.health.agents import AgentState, agents_in, stopped_groups
from swarmctl.fleet.health.looking import Observation, links_in
from swarmctl.fleet.health.states import replica_health, server_health, tolerance
from swarmctl.model.encoding import wording
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.text import key_command, spelt
from swarmctl.model.errors import NewerFormat, Unavailable
from swarmctl.model.keys.task_listing import Counts
from swarmctl.model.swarm.groups import group_of
from swarmctl.model.swarm.status import CLOCK_TOLERANCE

LOW_DISK_BYTES = 1 << 30
FULL_DISK_BYTES = 64 << 20
"""With less than this, a replica that is down or can't store is taken to lack room."""
RESTARTS_IN_A_LOOP = 3
_SET_CLOCK = "sudo timedatectl set-ntp true"

SENTENCES = {
    "no-majority": "Claims and conditional writes fail: too few servers can vote together.",
    "server-down": "No answer from {names}. {detail}",
    "login-failed": "{names} answers, but swarmctl can't work there: {detail}",
    "disk-full": "The disk of {names} is full. Free some space on {detail}, and writes go on by themselves.",
    "drill": "A drill has cut off {names}.",
    "replica-down": "Down: the replica of {names}.",
    "replica-hung": "Running, but not answering: the replica of {names}.",
    "cut-off": "Out of reach of {names}: {peers}.",
    "cannot-store": "{names} cannot store writes: {detail}",
    "replica-crash-loop": "Crashing again and again: the replica of {names}.",
    "stuck": "Stuck, answering but not catching up: {names}.",
    "lagging": "Taking in writes, but far behind: {names}.",
    "syncing": "Still fetching the swarm's data: {names}.",
    "draining": "Draining for a removal, and refusing writes: {names}.",
    "not-voting": "No vote from {names} until it has compared notes with the other servers.",
    "pending": "Writes lack their copies on {names}.",
    "agent-crash-loop": "Crashing again and again: {names} ({detail}).",
    "agent-stopped": "Not running: {names}.",
    "dead-tasks": "The queue {keys} has {detail}. Mend the cause, or drop them with `{drop}`.",
    "clock-off": "The clock of {names} is {detail}. The swarm goes by the others.",
    "clocks-disagree": "No majority of the clocks agree, so `keep` and `ttl` delete nothing: {names}.",
    "unfinished": "A change was cut short, or is still under way, on {names}. {detail}",
    "behind": "Not level with the other servers: {names} ({detail}).",
    "backup-failed": "The last scheduled backup failed on {names}: {detail}",
    "group-stopped": "Stopped on purpose, until they are started: the agents of {names}.",
    "agent-refused": "Requests outside their scope were refused to {detail}.",
    "several-kinds": "Made as several kinds at once, of which reads give only one: {keys}.",
    "low-disk": "The disk is nearly full on {names}. A replica that can't store a write refuses it.",
    "restarted": "Started again after a crash in the last ten minutes: the replica of {names}.",
    "lossy-link": "The link between {pair} loses {detail} of its packets, which slows every write that crosses it.",
    "alerter-down": "No alerts are sent from {names}: the process that sends them is not running.",
    "alerts-failing": "Alerts from {names} don't get through. {detail}",
    "not-added": "In the inventory, but not in the swarm: {names}.",
}


@frozen
class Problem:
    kind: str
    names: list[str]
    """The servers, replicas, agents, queues or keys that have it."""
    cure: str
    """A command: one of swarmctl's, or else one to run on those servers."""
    detail: str = ""
    text: str = ""

    @property
    def advice(self) -> str:
        return f"Run `{self.cure}`" + " there" * (not self.cure.startswith("swarmctl "))


class Judgement:
    def __init__(self, seen: Observation) -> None:
        self.seen = seen
        self.replicas = replica_health(seen)
        self.agents = agents_in(seen.config, seen.reports)
        self.servers = server_health(seen, self.agents)
        self.tolerates = tolerance(seen)
        self._away = [server.name for server in self.servers if not server.answers]
        self._full = [server.name for server in self.servers if self._is_full(server.name)]
        self._upgrading = [name for name, report in seen.reports.items() if report.held]
        self._has_majority = 2 * len(self._away) < len(self.servers)

    @property
    def obscured(self) -> Collection[str]:
        """The servers on which one problem hides any others."""
        return self.seen.config.by_server.keys() if self._upgrading else {*self._away, *self._full}

    def problems(self, agents: list[AgentState] | None = None) -> list[Problem]:
        """The gravest first. Of the agents, only these count."""
        agents = [each for each in (self.agents if agents is None else agents) if each.server not in self.obscured]
        if self._upgrading:
            upgrade = "It is an upgrade, and until it ends the swarm takes no writes."
            cure = "doctor" if self._away else "up"  # no server can be skipped in it
            return [*self._of_servers(), *self._some("unfinished", self._upgrading, cure, upgrade)]
        return [
            *self._of_majority(),
            *self._of_servers(),
            *self._of_replicas(),
            *self._of_agents(agents),
            *(self._dead_tasks(queue) for queue in self.seen.queues or () if queue.dead > queue.unfinished),
            *self._of_upkeep(),
        ]

    def warnings(self) -> list[Problem]:
        """What wants a look, though the swarm works."""
        reports = self.seen.reports
        free = {name: report.disk_free_bytes for name, report in reports.items() if name not in self._full}
        low = [name for name, room in sorted(free.items()) if room is not None and room < LOW_DISK_BYTES]
        restarted = (each.name for each in self.replicas if 0 < each.recent_restarts < RESTARTS_IN_A_LOOP)
        unalerted = (name for name, it in reports.items() if it.has_alerts and not it.alerter and name in free)
        stopped = stopped_groups(reports).intersection(map(group_of, self.seen.config.by_agent))
        undelivered = {name: report.alerter.error for name, report in reports.items() if report.alerter}
        return [
            *(self._dead_tasks(queue) for queue in self.seen.queues or () if 0 < queue.dead <= queue.unfinished),
            *(
                self.problem("lossy-link", [link.server, link.peer], "swarmctl inspect mesh", f"{link.loss:.0%}")
                for link in links_in(self.seen.statuses)
                if link.is_lossy
            ),
            *(self.problem("group-stopped", [group], f"swarmctl start {group}") for group in sorted(stopped)),
            *self._some("low-disk", low, "doctor"),
            *self._some("restarted", restarted, "logs {}"),
            *self._some("alerter-down", unalerted, self.up),
            *self._by_detail("alerts-failing", undelivered, self.up),
        ]

    @property
    def up(self) -> str:
        """`up` as it would be accepted now, or else the command that says why the servers don't answer."""
        return "up" + "".join(f" --skip {name}" for name in self._away) if self._has_majority else "doctor"

    def problem(self, kind: str, names: list[str], cure: str, detail: str = "") -> Problem:
        placement = {server: [each.name for each in on] for server, on in self.seen.config.by_server.items()}
        text = SENTENCES[kind].format(
            names=wording.names(names, placement),
            pair=" and ".join(names),
            keys=wording.some(list(map(spelt, names)), 3),
            peers=wording.names(detail.split(), placement),
            drop=key_command("queue drop", "".join(names[:1]), "--state", "dead"),
            detail=detail,
        )
        return Problem(kind, names, cure, detail, text.rstrip())

    def _of_majority(self) -> Iterator[Problem]:
        if self.tolerates >= 0:
            return
        out = [server.name for server in self.servers if not server.decides]
        if self.seen.cut:
            cure = "swarmctl drill heal"
        elif self._full or any(each.cannot_reach for each in self.replicas) or {*self._away} >= {*out}:
            cure = "swarmctl doctor"
        else:
            hung = [name for name in self.seen.config.deciders if self._is_hung(name)]
            cure = f"swarmctl restart {' '.join(hung)} --only replicas" if hung else f"swarmctl {self.up}"
        yield self.problem("no-majority", out, cure)

    def _of_servers(self) -> Iterator[Problem]:
        refused = {name: e for name, e in self.seen.silent_servers.items() if not isinstance(e, Unavailable)}
        if self._upgrading:
            meanwhile = ""
        elif self._has_majority:
            meanwhile = f"Meanwhile `swarmctl {self.up}` changes the other servers."
        else:
            meanwhile = "Bring one back. Take any that is gone for good out of the inventory, and run `swarmctl up`."
        yield from self._some("server-down", (name for name in self._away if name not in refused), "doctor", meanwhile)
        for name, error in refused.items():
            yield self.problem("login-failed", [name], "swarmctl doctor", str(error).removeprefix(f"{name}: "))
        for name in self._full:
            disk = self.seen.reports[name].disk
            yield self.problem("disk-full", [name], f"sudo du -xh -d2 {shlex.quote(disk)} | sort -h | tail", disk)
        yield from self._some("drill", self.seen.cut, "drill heal")

    def _of_replicas(self) -> Iterator[Problem]:
        seen, replicas = self.seen, [each for each in self.replicas if each.server not in self.obscured]
        silent = [each.name for each in replicas if each.pid is None]
        yield from self._some("replica-down", (name for name in silent if not self._is_hung(name)), self.up)
        yield from self._some("replica-hung", filter(self._is_hung, silent), "restart {all} --only replicas")
        if not seen.cut:
            yield from self._by_detail("cut-off", {r.name: " ".join(r.cannot_reach) for r in replicas}, "doctor")
        yield from self._by_detail("cannot-store", {r.name: r.storage_error for r in replicas}, "logs {}")
        looping = (each.name for each in replicas if each.recent_restarts >= RESTARTS_IN_A_LOOP)
        yield from self._some("replica-crash-loop", looping, "logs {}")
        cures = {"stuck": "restart {all}", "lagging": "inspect clocks", "syncing": "sync", "draining": self.up}
        for state, cure in cures.items():
            yield from self._some(state, (each.name for each in replicas if each.state == state), cure)
        if self.tolerates >= 0 and not seen.cut:
            able = (each for each in replicas if each.state == "alive" and not each.storage_error)
            alive = {each.server for each in able if each.name in seen.config.deciders}
            yield from self._some(
                "not-voting", (s.name for s in self.servers if s.name in alive and not s.decides), self.up
            )
        yield from self._some("pending", (each.name for each in replicas if each.pending), "inspect pending")

    def _of_agents(self, agents: list[AgentState]) -> Iterator[Problem]:
        exits = {each.name: each.last_exit or "crashed" for each in agents if each.state == "crash-loop"}
        yield from self._by_detail("agent-crash-loop", exits, "logs {}")
        yield from self._some("agent-stopped", (a.name for a in agents if a.state in ("stopped", "waiting")), self.up)

    def _of_upkeep(self) -> Iterator[Problem]:
        for server in self.servers:
            if abs(offset := server.clock_offset or 0) > CLOCK_TOLERANCE:
                how = f"{wording.duration(abs(offset))} {'fast' if offset > 0 else 'slow'}"
                yield self.problem("clock-off", [server.name], _SET_CLOCK, how)
        if disputing := [server.name for server in self.servers if server.time_disputed]:
            yield self.problem("clocks-disagree", disputing, _SET_CLOCK)
        servers = [server for server in self.servers if server.name not in self.obscured]
        yield from self._some("unfinished", (server.name for server in servers if server.unfinished), self.up)
        yield from self._by_detail("behind", {server.name: ", ".join(server.behind) for server in servers}, self.up)
        yield from self._by_detail("backup-failed", {each.name: each.backup_error for each in self.servers}, "doctor")

    def _dead_tasks(self, queue: Counts) -> Problem:
        detail = f"{wording.count(queue.dead, 'dead task')} and {queue.unfinished:,} unfinished"
        detail += f"; `{key_command('queue show', queue.name)}` says why"
        return self.problem("dead-tasks", [queue.name], key_command("queue retry", queue.name), detail)

    def _is_hung(self, name: str) -> bool:
        """One that speaks an older format only needs the rest of its upgrade."""
        report, failure = (
            self.seen.reports.get(self.seen.config.by_name[name].server),
            self.seen.silent_replicas.get(name),
        )
        return bool(report and failure and name in report.running and not isinstance(failure, NewerFormat))

    def _is_full(self, server: str) -> bool:
        free = report.disk_free_bytes if (report := self.seen.reports.get(server)) else None
        suffers = any(each.storage_error or each.pid is None for each in self.replicas if each.server == server)
        return free is not None and (free == 0 or (suffers and free < FULL_DISK_BYTES))

    def _some(self, kind: str, names: Iterable[str], cure: str, detail: str = "") -> Iterator[Problem]:
        if found := list(names):
            yield self.problem(kind, found, f"swarmctl {cure.format(found[0], all=' '.join(found))}", detail)

    def _by_detail(self, kind: str, details: Mapping[str, str | None], cure: str) -> Iterator[Problem]:
        for detail in dict.fromkeys(filter(None, details.values())):
            yield from self._some(kind, (name for name in details if details[name] == detail), cure, detail)
