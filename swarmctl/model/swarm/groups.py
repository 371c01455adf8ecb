"""Agents come in groups. An agent's name is its group's and a number, as in worker-7."""

from swarmctl.model.encoding.frozen import frozen

DEFAULT_GROUP = "agent"
"""That of an inventory that has only a count."""


@frozen
class ResourceLimits:
    """For each agent of a group, with all its children."""

    memory: int | None = None
    """Bytes."""
    cpu: float | None = None
    """Cores."""
    tasks: int | None = None
    """Processes and threads."""


def group_of(agent: str) -> str:
    return agent.rpartition("-")[0]


def agent_order(name: str) -> tuple[str, int]:
    """A sort key: worker-2 before worker-10."""
    group, _, number = name.rpartition("-")
    return (group, int(number)) if number.isdecimal() else (name, 0)
