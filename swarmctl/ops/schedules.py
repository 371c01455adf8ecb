"""A queue's schedules, as the operator is shown them."""

import time
from typing import Any

from swarmctl.fleet.inventory.schedules import describe_times
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.json_values import from_json
from swarmctl.model.swarm.config import SwarmConfig


@frozen
class Upcoming:
    id: str
    times: str
    next: float
    value: Any


def upcoming(config: SwarmConfig, queue: str) -> list[Upcoming]:
    own, now = [each for each in config.schedules if each.queue == queue], time.time()
    found = [Upcoming(each.id, describe_times(each), each.after(now), from_json(each.value)) for each in own]
    return sorted(found, key=lambda each: each.next)
