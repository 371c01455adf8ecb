"""Concurrent versions, numbered alike wherever they are shown."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.wording import brief, moment
from swarmctl.model.keys.read import Sibling

if TYPE_CHECKING:
    from rich.table import Table


def sibling_table(siblings: Sequence[Sibling]) -> "Table":
    room = value_room()
    rows = [(number, one.writer, moment(one.time), brief(one.value, room)) for number, one in enumerate(siblings, 1)]
    return output.table([">sibling", "writer", "written", "value"], rows)


def value_room() -> int:
    """About two lines of what the other columns leave."""
    return max(40, min(2 * (output.console().width - 56), 300))
