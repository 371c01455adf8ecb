"""The logs of replicas and agents, read from a server's systemd journal."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from typing import NamedTuple, cast

from swarmctl.fleet.remote.connection.helper_client import HelperClient
from swarmctl.fleet.remote.helper import calls
from swarmctl.fleet.remote.helper.layout import Layout, replica_of
from swarmctl.fleet.supervisor.confined import LEVELS, OUT

_JOURNALCTL = ("journalctl", "--quiet", "--all", "--output=json", "--output-fields=MESSAGE,PRIORITY,_SYSTEMD_UNIT")

Connected = Callable[[], Awaitable[HelperClient]]


class _Entry(NamedTuple):
    name: str
    time: float
    priority: int
    text: str


async def replica_logs(
    connected: Connected, layout: Layout, names: Sequence[str], lines: int, follow: bool
) -> AsyncGenerator[tuple[str, str], None]:
    async with aclosing(_entries(connected, list(map(layout.replica_unit, names)), lines, follow)) as entries:
        async for entry in entries:
            yield entry.name, entry.text


async def agent_logs(
    connected: Connected, layout: Layout, names: Sequence[str], lines: int, follow: bool
) -> AsyncGenerator[tuple[str, str], None]:
    """With the time and the level in front, where a replica writes its own."""
    async with aclosing(_entries(connected, list(map(layout.agent_unit, names)), lines, follow)) as entries:
        async for entry in entries:
            stamp = datetime.fromtimestamp(entry.time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
            yield entry.name, f"{stamp} {LEVELS.get(entry.priority, 'OUT')} {entry.text}"


async def _entries(
    connected: Connected, units: Sequence[str], lines: int, follow: bool
) -> AsyncGenerator[_Entry, None]:
    if not units:
        return
    helper = await connected()
    # One instant divides the past from what is followed, so that no line is missed or repeated.
    now = await helper.call(calls.ReadClock())
    matches = [f"_SYSTEMD_UNIT={unit}" for unit in units]
    queries = [[f"--lines={lines}", match] for match in matches if lines]
    if follow:
        queries.append(["--follow", "--no-tail", f"--since=@{now:.6f}", *matches])
    for query in queries:
        stream = await helper.call(calls.RunProgram([*_JOURNALCTL, *query]))
        async with aclosing(helper.lines(stream)) as entries:
            async for line in entries:
                entry = json.loads(line)
                microseconds, priority = int(entry["__REALTIME_TIMESTAMP"]), _text(entry.get("PRIORITY"))
                if "--follow" in query or microseconds < round(now * 1e6):
                    name, level = replica_of(entry["_SYSTEMD_UNIT"]), int(priority) if priority.isdecimal() else OUT
                    yield _Entry(name, microseconds / 1e6, level, _text(entry.get("MESSAGE")))


def _text(field: str | list[object] | None) -> str:
    """The journal gives what is not plain text as a list of bytes, and a field that came twice as a list of both."""
    if isinstance(field, list) and all(isinstance(each, int) for each in field):
        return bytes(cast(list[int], field)).decode(errors="replace")
    return str(field or "")
