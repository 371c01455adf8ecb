"""Every replica's metrics at once, and the two that only the whole swarm can give."""

import time

from swarmctl.contention.live.timeline import add_up
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.swarm.status import Sample
from swarmctl.ops.inspect.contention import EXAMINED
from swarmctl.ops.inspect.contention_logs import ContentionLogs
from swarmctl.ops.targets import require_some
from swarmctl.protocol.wire.requests import GetMetrics

RECENT_SECONDS = 300.0


@frozen
class MetricsReport:
    samples: list[Sample]
    unreachable: list[str]
    causes: dict[str, str]


async def swarm_metrics(swarm: SwarmAccess) -> MetricsReport:
    asked = await swarm.ask_all(lambda admin: admin.call(GetMetrics()))
    require_some(asked.answers, asked.unreachable)
    logs = ContentionLogs(swarm, asked.unreachable)
    survey = await logs.survey(time.time() - RECENT_SECONDS)
    timelines = await logs.timelines(survey, survey.suspects()[:EXAMINED], columns=1)
    conflicts = sum(add_up(line.cells).conflicts for line in timelines.values())

    ours = {"swarm": swarm.config.name}
    samples = [
        Sample("swarmctl_up", ours | {"server": each.server, "replica": each.name}, int(each.name in asked.answers))
        for each in swarm.config.members
    ]
    samples.append(Sample("swarmctl_recent_conflicts", ours, conflicts))
    samples += [Sample(*fields) for answer in asked.answers.values() for fields in answer]
    return MetricsReport(samples, list(logs.causes), logs.causes)
