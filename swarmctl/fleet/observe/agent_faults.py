"""A closer look at the agents' builds, units and packages, which only `up` needs."""

from swarmctl.fleet.hosts.concurrency import on_each
from swarmctl.fleet.hosts.host import NoPython
from swarmctl.fleet.hosts.site import Site
from swarmctl.fleet.inventory.records import Inventory
from swarmctl.fleet.machine import builds
from swarmctl.fleet.machine.machine import Machine
from swarmctl.fleet.observe.survey import FleetSurvey
from swarmctl.fleet.supervisor.launch import Launch
from swarmctl.model.encoding.frozen import frozen
from swarmctl.replica.server_files import LAUNCH_FILE


@frozen
class AgentFaults:
    """Where a server differs from its launch file, and the inventory's packages that it lacks."""

    builds: frozenset[str] = frozenset()
    agents: frozenset[str] = frozenset()
    packages: frozenset[str] = frozenset()


async def find_agent_faults(site: Site, survey: FleetSurvey, inventory: Inventory) -> dict[str, AgentFaults]:
    packages = sorted({name for group in inventory.agents.groups for name in group.packages})

    async def look_at(server: str) -> AgentFaults:
        host, found = site.host(survey.servers[server]), survey.facts[server]
        try:
            missing = frozenset(await host.call(Machine.missing_packages, packages) if packages else ())
        except NoPython:
            missing = frozenset(packages)
        launch = Launch.from_json(found.files.get(LAUNCH_FILE))
        if launch is None or found.release is None:
            return AgentFaults(packages=missing)
        changed = launch.builds.difference(await host.call(builds.whole, sorted(launch.builds)))
        return AgentFaults(
            changed, frozenset(await host.call(Machine.drifted_agents) if found.supervisor else ()), missing
        )

    return await on_each(survey.servers, look_at)
