"""Writing keys out, in order. Each is as it was when it was read: for one instant of them all, take a backup."""

from dataclasses import replace
from typing import IO

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.json_values import to_json_each
from swarmctl.model.encoding.values import check_text
from swarmctl.model.errors import LimitExceeded
from swarmctl.ops.queues import queue_names, tasks_of
from swarmctl.ops.sync import Step, filled_pivot
from swarmctl.ops.transfer.lines import LONGEST_LINE, lines_of_page
from swarmctl.ops.transfer.task_lines import line_of_task


@frozen
class ExportReport:
    keys: int
    tasks: int
    size_bytes: int
    unreachable: list[str]
    causes: dict[str, str]


async def export_keys(swarm: SwarmAccess, prefix: str, file: IO[bytes], step: Step) -> ExportReport:
    check_text(prefix, "prefix", may_be_empty=True)
    pivot = await filled_pivot(swarm, step)
    report = await export_from(pivot.admin, prefix, file, step)
    return replace(report, unreachable=list(pivot.causes), causes=pivot.causes)


async def export_from(admin: ReplicaAdmin, prefix: str, file: IO[bytes], step: Step) -> ExportReport:
    """What this one replica holds."""
    keys = size = 0
    async for some in admin.scan(prefix):
        lines = lines_of_page(some)
        texts = to_json_each(lines)
        if len(longest := max(texts, key=len, default="")) >= LONGEST_LINE:
            raise LimitExceeded(
                f"{lines[texts.index(longest)]['key']!r} needs a line of {len(longest) + 1:,} characters, and the "
                f"limit is {LONGEST_LINE:,}. Use `swarmctl backup`, or a --prefix that leaves it out."
            )
        keys, size = keys + len(lines), size + _write(file, texts)
        step(f"Exporting ({keys:,} keys)")
    tasks = 0
    for queue in await queue_names(admin, prefix):
        async for page in tasks_of(admin, queue, with_done=True):
            size += _write(file, to_json_each([line_of_task(queue, task) for task in page]))
            step(f"Exporting ({(tasks := tasks + len(page)):,} tasks)")
    file.flush()
    return ExportReport(keys, tasks, size, [], {})


def _write(file: IO[bytes], lines: list[str]) -> int:
    return file.write("\n".join([*lines, ""]).encode())
