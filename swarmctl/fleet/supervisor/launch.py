"""What the operator asks to be run on a server."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, field, replace
from functools import cached_property
from hashlib import blake2b

from swarmctl.fleet.supervisor.process_spec import ProcessSpec
from swarmctl.fleet.supervisor.stopping import PATIENCE
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.records import decode_as
from swarmctl.model.swarm.groups import ResourceLimits, group_of
from swarmctl.replica.server_files import AGENTS_KEY

DEFAULT_DRAIN = 30.0
SHORTEST_SECRET = 8
"""Masking shorter values, such as "true", would garble a log and hide nothing."""


@frozen
class ReplicaBinding:
    """One agent's way to its replica."""

    replica: str
    host: str
    port: int
    token: str = field(repr=False)
    restarted: str = ""
    """Any text. `restart` changes it, and so the fingerprint, which restarts the agent."""


@frozen
class GroupLaunch:
    build: str
    command: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    secret_names: tuple[str, ...]
    """Those of `env` that came from the env_file."""
    grace: float
    probation: float
    limits: ResourceLimits = field(default=ResourceLimits())
    packages: tuple[str, ...] = ()
    drain: float = DEFAULT_DRAIN

    @property
    def source(self) -> str:
        """A build is named for its source and setup, then for its group, and then for which copy it is."""
        return self.build.partition(".")[0]


@frozen
class AgentLaunch:
    """One agent's share of a launch."""

    name: str
    server: str
    group: GroupLaunch
    binding: ReplicaBinding | None
    """None for a group's `setup`, which runs as its agent number 0."""

    @cached_property
    def fingerprint(self) -> str:
        """An agent is restarted exactly when this changes."""
        group = self.group
        parts = [group.build, group.command, sorted(group.env.items()), group.limits, self.binding]
        return blake2b(json.dumps(parts, default=asdict).encode(), digest_size=8).hexdigest()

    @cached_property
    def spec(self) -> ProcessSpec:
        group, binding = self.group, self.binding
        variables = {**group.env, "SWARMCTL_SERVER": self.server}
        secrets = {line.strip(): name for name in group.secret_names for line in group.env[name].splitlines()}
        if binding:
            url = f"http://{binding.host}:{binding.port}"
            variables |= {"SWARMCTL_AGENT": self.name, "SWARMCTL_TOKEN": binding.token, "SWARMCTL_URL": url}
            secrets[binding.token] = "SWARMCTL_TOKEN"
        longest_first = sorted(secrets, key=lambda secret: (-len(secret), secret))
        masks = {secret: f"[{secrets[secret]}]" for secret in longest_first if len(secret) >= SHORTEST_SECRET}
        variables = dict(sorted(variables.items()))
        spec = ProcessSpec(self.fingerprint, group.source, group.probation, list(group.command), variables, masks)
        return spec._replace(host=binding.host, port=binding.port) if binding else spec


@frozen
class BuildRequest:
    setup: AgentLaunch
    """Its command may be empty."""
    called: str
    """The inventory's field, for messages."""


@frozen
class Launch:
    server: str
    groups: Mapping[str, GroupLaunch]
    bindings: Mapping[str, ReplicaBinding]

    @cached_property
    def agents(self) -> dict[str, AgentLaunch]:
        return {
            name: AgentLaunch(name, self.server, self.groups[group_of(name)], binding)
            for name, binding in self.bindings.items()
        }

    @property
    def longest_stop(self) -> float:
        """In seconds, with a replica that hangs."""
        return max((group.drain + group.grace for group in self.groups.values()), default=0.0) + 2 * PATIENCE

    @property
    def builds(self) -> frozenset[str]:
        return frozenset(group.build for group in self.groups.values())

    def fingerprint(self, agent: str) -> str:
        return self.agents[agent].fingerprint

    def without(self, agents: Collection[str]) -> Launch:
        bindings = {name: binding for name, binding in self.bindings.items() if name not in agents}
        return Launch(self.server, {group_of(name): self.groups[group_of(name)] for name in bindings}, bindings)

    def taking(self, groups: Collection[str], other: Launch) -> Launch:
        """With these groups as `other` has them, and the rest as they are."""
        kept = self.without([name for name in self.bindings if group_of(name) in groups])
        taken = other.without([name for name in other.bindings if group_of(name) not in groups])
        return replace(self, groups={**kept.groups, **taken.groups}, bindings={**kept.bindings, **taken.bindings})

    def to_json(self) -> str:
        fields = asdict(self)
        fields[AGENTS_KEY] = fields.pop("bindings")
        return json.dumps(fields, indent=1, sort_keys=True) + "\n"

    @classmethod
    def from_json(cls, text: str | None) -> Launch | None:
        """None if it is missing, or not of this form."""
        try:
            fields = json.loads(text or "")
            launch = decode_as(cls, {**fields, "bindings": fields[AGENTS_KEY]})
        except (ValueError, KeyError, TypeError):
            return None
        return launch if all(group_of(name) in launch.groups for name in launch.bindings) else None
