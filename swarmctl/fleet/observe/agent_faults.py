"""A closer look at the agents' builds, units and packages, which only `up` needs."""

from swarmctl.fleet.hosts.concurrency import on_each
from swarmctl.fleet.hosts.host import AgentFaults, Site
from swarmctl.fleet.inventory.records import Inventory
from swarmctl.fleet.observe.survey import FleetSurvey
from swarmctl.fleet.supervisor.launch import Launch
from swarmctl.replica.server_files import LAUNCH_FILE


async def find_agent_faults(site: Site, survey: FleetSurvey, inventory: Inventory) -> dict[str, AgentFaults]:
    packages = sorted({name for group in inventory.agents.groups for name in group.packages})

    async def look_at(server: str) -> AgentFaults:
        agents, found = site.host(survey.servers[server]).agents, survey.facts[server]
        missing = frozenset(await agents.missing_packages(packages) if packages else ())
        launch = Launch.from_json(found.files.get(LAUNCH_FILE))
        if launch is None or found.release is None:
            return AgentFaults(packages=missing)
        builds = launch.builds.difference(await agents.whole_builds(sorted(launch.builds)))
        return AgentFaults(builds, frozenset(await agents.amiss(launch) if found.supervisor else ()), missing)

    return await on_each(survey.servers, look_at)
