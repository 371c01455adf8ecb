"""Queues' counts, as `queue` and `top` show them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from swarmctl.cli.terminal import output
from swarmctl.model.keys.task_listing import Counts

if TYPE_CHECKING:
    from rich.table import Table


def counts_table(queues: Iterable[Counts]) -> Table:
    rows = [
        (
            each.name + " (paused)" * each.paused,
            *(each.ready, each.delayed, each.blocked, each.running),
            output.styled(f"{each.dead:,}", "red" if each.dead else ""),
            each.cancelled,
        )
        for each in queues
    ]
    return output.table(["queue", ">ready", ">delayed", ">blocked", ">running", ">dead", ">cancelled"], rows)


def fullest(queues: Iterable[Counts], most: int) -> list[Counts]:
    return sorted(queues, key=lambda each: -each.unfinished - each.dead)[:most]
