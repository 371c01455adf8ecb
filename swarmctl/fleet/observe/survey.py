"""The facts of every server of a swarm: those in the inventory, and those that have been taken out of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import field

from swarmctl.fleet.hosts.concurrency import attempt_each
from swarmctl.fleet.hosts.host import Locked
from swarmctl.fleet.hosts.site import Site
from swarmctl.fleet.inventory.records import Inventory, Server
from swarmctl.fleet.machine.facts import Facts
from swarmctl.fleet.observe.deployment import IDENTITY_FILE, Deployment, config_in, read_deployment
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput, SwarmError, Unavailable


@frozen
class FleetSurvey:
    servers: Mapping[str, Server]
    """Those that answered, by name."""
    facts: Mapping[str, Facts]
    failures: Mapping[str, SwarmError]
    """Those that did not."""
    deployment: Deployment
    skipped: Mapping[str, Server] = field(default_factory=dict)
    """Those that were not asked, and keep their places."""

    @property
    def gone(self) -> set[str]:
        config = self.deployment.config
        return {*self.failures, *(config.by_server if config else ())} - {*self.servers, *self.skipped}

    @property
    def replaced(self) -> dict[str, Server]:
        """Names that the inventory gives to another machine than the roster does, each with the roster's.

        A new address alone may only be a new way to log in to the same machine. It is another machine if it also
        lacks the newest configuration. A replacement raises the configuration's number, so this holds too when an
        outdated inventory names the machine that was replaced.
        """
        newest = self.deployment.config.number if self.deployment.config else 0
        return {
            name: former
            for name, former in self.deployment.roster.items()
            if name in self.servers and former.ssh != self.servers[name].ssh
            if not (own := config_in(self.facts[name].files)) or own.number < newest
        }


def never_started(inventory: Inventory) -> Unavailable:
    if inventory.path:
        return Unavailable(f"The swarm {inventory.name!r} has not been started. Run `swarmctl up`.")
    return Unavailable(
        f"There is no swarm.yaml in this folder, and the built-in swarm {inventory.name!r} has not been started. "
        "Name your inventory with -i, or run `swarmctl up`."
    )


def unlisted_servers(site: Site, inventory: Inventory, deployment: Deployment) -> dict[str, Server]:
    listed = {server.name for server in inventory.servers}
    return {server.name: server for server in site.known_servers(deployment.roster) if server.name not in listed}


async def take_survey(
    site: Site, inventory: Inventory, *, lock: bool, abandon: Collection[str] = (), skip: Collection[str] = ()
) -> FleetSurvey:
    """One round, and more only if servers have left the inventory. Those in `abandon` or `skip` are not asked."""
    servers = {server.name: server for server in inventory.servers}
    facts, failures = await _observe(site, {name: servers[name] for name in servers if name not in skip}, lock)
    deployment = _deployment(facts)
    _check_identities(facts, {*servers, *unlisted_servers(site, inventory, deployment)})
    while more := {n: s for n, s in unlisted_servers(site, inventory, deployment).items() if n not in servers}:
        servers |= more
        more_facts, more_failures = await _observe(site, {n: s for n, s in more.items() if n not in abandon}, lock)
        failures |= more_failures | {n: Unavailable(f"{n} is abandoned, as you asked.") for n in more if n in abandon}
        for name, found in more_facts.items():
            # Its address may have passed to a machine that now has another name in the swarm.
            if found.files.get(IDENTITY_FILE, name).strip() == name:
                facts[name] = found
            else:
                failures[name] = Unavailable(f"The address of {name} now leads to another server.")
        deployment = _deployment(facts)
    skipped = {name: deployment.roster.get(name, servers[name]) for name in skip}
    return FleetSurvey({name: servers[name] for name in sorted(facts)}, facts, failures, deployment, skipped)


async def check_replaced_servers(site: Site, survey: FleetSurvey, abandon: Collection[str]) -> None:
    """Another machine under an old name takes over that name's replicas, which must not run on elsewhere."""
    replaced = {name: former for name, former in survey.replaced.items() if name not in abandon}
    answers, _ = await attempt_each(replaced, lambda name: site.host(replaced[name]).read_files())
    for name, files in answers.items():
        if files.get(IDENTITY_FILE, "").strip() == name:
            raise InvalidInput(
                f"The inventory has {name} at {survey.servers[name].ssh}, but the swarm's {name} still answers at "
                f"{replaced[name].ssh}. If the inventory is outdated, mend it. To replace that machine, give the new "
                f"one a new name, so that the old one is drained and cleaned; or pass --abandon {name}."
            )


async def _observe(
    site: Site, servers: Mapping[str, Server], lock: bool
) -> tuple[dict[str, Facts], dict[str, SwarmError]]:
    facts, failures = await attempt_each(servers, lambda name: site.host(servers[name]).observe(lock=lock))
    for failure in failures.values():
        if isinstance(failure, Locked):
            raise failure
    return facts, failures


def _deployment(facts: Mapping[str, Facts]) -> Deployment:
    return read_deployment({name: found.files for name, found in facts.items()})


def _check_identities(facts: Mapping[str, Facts], known: set[str]) -> None:
    """Else renaming a server would drain and purge the very machine that it is meant to keep."""
    for name, found in facts.items():
        identity = found.files.get(IDENTITY_FILE, name).strip()
        if identity != name and identity in known:
            raise InvalidInput(
                f"The machine listed as {name} belongs to the swarm as {identity}. Give it that name again. "
                "To rename a server, remove it with one `swarmctl up` and add it with the next."
            )
