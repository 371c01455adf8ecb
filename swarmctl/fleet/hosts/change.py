"""One line of a plan, and how work on it is reported."""

from collections.abc import Callable
from dataclasses import field
from typing import Literal

from swarmctl.model.encoding.frozen import frozen

Kind = Literal["replica", "agent", "server"]


@frozen
class PlannedChange:
    server: str | None
    """None if it concerns the whole swarm."""
    action: str
    """A verb: install, configure, start, restart, stop, remove."""
    name: str
    """What it is done to: "agent-7", "WireGuard"."""
    reason: str = ""
    diff: str = ""
    """Shown by `--dry-run`. It never holds a secret."""
    destructive: bool = False
    """Needs a yes."""
    kind: Kind | None = None
    subject: str = field(init=False)
    """For people: "replica agent-7"."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "subject", f"{self.kind} {self.name}" if self.kind else self.name)


Progress = Callable[[str | None, str], None]
"""Told the server (None for the whole swarm) and what is now being done there, as in "installing packages"."""


def quietly(server: str | None, activity: str) -> None:
    """The progress that nobody watches."""
