"""A playbook as it will run."""

from pathlib import Path

from swarmctl.model.encoding.frozen import frozen


@frozen
class Step:
    name: str
    line: int
    words: tuple[str, ...]
    """The arguments of swarmctl."""
    exits: tuple[int, ...]
    """The exit statuses that pass."""
    expect: dict[str, object]
    """Fields of the command's JSON, by dotted path, and the values that pass."""
    wait_seconds: float | None
    """For how long to repeat it until it passes. None tries once, for as long as it takes."""


@frozen
class Playbook:
    path: Path
    description: str
    variables: dict[str, str]
    steps: tuple[Step, ...]
    cleanup: tuple[Step, ...]
