"""On servers: what an agent's unit runs before and after it, and the watcher beside the units.

systemd starts, confines, restarts and stops the agents. Nothing here stays between it and them.
"""

import os

from swarmctl.model.swarm.invocations import INVOCATION_BYTES

ERROR, WARNING, INFO, OUT = 3, 4, 5, 6
"""The journal's priorities, which stand for the levels of an agent's log."""
LEVELS = {ERROR: "ERROR", WARNING: "WARNING", INFO: "INFO", OUT: "OUT"}
PRIORITIES = {level: priority for priority, level in LEVELS.items()}


def invocation() -> str:
    """systemd draws one for each start of a unit, and tells it to all the unit's hooks."""
    return os.environ["INVOCATION_ID"][: 2 * INVOCATION_BYTES]
