"""A forced rollup: one replica collects the latest entries, summarises them, and gossip spreads the summaries."""

import time

from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput, WrongKind
from swarmctl.model.keys.read import fold
from swarmctl.model.keys.rollup import SummaryRow
from swarmctl.ops.inspect.listing import explain_absence
from swarmctl.ops.sync import Step, collect_on
from swarmctl.ops.targets import roll_call


@frozen
class LogSummary:
    key: str
    rows: list[SummaryRow]


@frozen
class RollupReport:
    logs: list[LogSummary]
    unreachable: list[str]
    """Entries that only these replicas hold are left for a later rollup."""
    causes: dict[str, str]


async def roll_up(
    swarm: SwarmAccess,
    key: str | None = None,
    since_seconds: float | None = None,
    all_rules: bool = False,
    step: Step = lambda text: None,
) -> RollupReport:
    """`since_seconds` and `all_rules` choose the rows returned, not what is rolled up."""
    present = await roll_call(swarm)
    # Outside a drill's cut, if there is one.
    pivot, *peers = sorted(present.answers, key=lambda name: swarm.config.by_name[name].server in swarm.cut)
    side = await collect_on(swarm, pivot, peers, step=step)

    step("Rolling up")
    admin, causes = await swarm.admin(pivot), {**present.unreachable, **side.failures}
    try:
        keys = await admin.rollup(key)
    except WrongKind:
        if key is None or fold(key, await admin.slots(key)).kind:
            raise
        raise InvalidInput(await explain_absence(swarm, key, causes)) from None
    start = float("-inf") if since_seconds is None else time.time() - since_seconds
    logs = [
        LogSummary(log, [row for row in await admin.summary(log, all_rules) if row.window + row.seconds > start])
        for log in keys
    ]
    return RollupReport(logs, list(causes), causes)
