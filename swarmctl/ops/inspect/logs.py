"""The logs of replicas and agents, from all servers, merged by time."""

from __future__ import annotations

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from datetime import datetime

from swarmctl.fleet.access import SwarmAccess
from swarmctl.fleet.hosts.host import Host
from swarmctl.fleet.machine.machine import LogEntry, Machine
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput, SwarmError
from swarmctl.ops.targets import Selection

SEARCHED_LINES = 5000
"""How far back a filter looks in each log."""
_OVERLAP = 200
"""Following starts this many lines back, to catch what came while the past was being read."""
_DEEPEST = 100_000
_GATHER_SECONDS = 0.15
_STAMPED = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:.]+Z) ([A-Z]+) ?(.*)", re.DOTALL)


@frozen
class LogLine:
    stamp: str
    """UTC, in ISO 8601. A line without one, as in a traceback, has that of the line before."""
    server: str
    name: str
    source: str
    """agent or replica."""
    level: str
    text: str

    @property
    def time(self) -> float | None:
        try:
            return datetime.fromisoformat(self.stamp).timestamp()
        except ValueError:
            return None


@frozen
class _Feed:
    server: str
    source: str
    host: Host
    read: Callable[[Machine, Sequence[str], int, bool], Iterator[list[LogEntry]]]
    names: Sequence[str]


class LogReader:
    def __init__(
        self,
        swarm: SwarmAccess,
        chosen: Selection,
        pattern: re.Pattern[str] | None,
        lost: Callable[[str, str], None],
        since: float | None = None,
    ) -> None:
        """`lost` is told of each server whose logs can't be read, and why."""
        if not chosen.replicas and not swarm.launches_agents:
            raise InvalidInput("swarmctl launches no program for these agents. For replicas, pass --only replicas.")
        self._pattern, self._lost, self._since = pattern, lost, since
        self._feeds: list[_Feed] = []
        self._newest: dict[tuple[str, str], tuple[str, Counter[str]]] = {}
        for server, members in swarm.config.by_server.items():
            replicas = [member.name for member in members if member.name in chosen.replicas]
            agents = [agent for member in members for agent in member.agents if agent in chosen.agents]
            if server in swarm.unreachable_servers or server not in swarm.hosts:
                if replicas or agents:
                    lost(server, swarm.unreachable_servers.get(server, f"{server} is not in the inventory."))
                continue
            if replicas:
                self._feeds.append(_Feed(server, "replica", swarm.hosts[server], Machine.replica_logs, replicas))
            if agents and swarm.launches_agents:
                self._feeds.append(_Feed(server, "agent", swarm.hosts[server], Machine.agent_logs, agents))

    async def last(self, count: int) -> list[LogLine]:

        async def read(feed: _Feed) -> list[LogLine]:
            depth = SEARCHED_LINES if self._pattern else _OVERLAP
            depth = depth if self._since is not None else max(count, depth)
            while True:
                async with aclosing(self._lines(feed, depth, follow=False)) as lines:
                    found = [line async for line in lines]
                if self._since is None or depth >= _DEEPEST or not _stops_short(found, depth, self._since):
                    return found
                depth = min(8 * depth, _DEEPEST)

        found = [line for lines in await asyncio.gather(*map(read, self._feeds)) for line in lines]
        for line in found:
            if self._newest.get((line.source, line.name), ("", None))[0] != line.stamp or not line.stamp:
                self._newest[line.source, line.name] = line.stamp, Counter()
            self._newest[line.source, line.name][1][line.text] += 1
        return self._shown(found)[-count:] if count else []

    async def follow(self) -> AsyncGenerator[list[LogLine], None]:
        """What comes after `last`, in batches. It ends only if every server is lost."""
        arrived: asyncio.Queue[LogLine] = asyncio.Queue(10_000)

        async def pump(feed: _Feed) -> None:
            async with aclosing(self._lines(feed, _OVERLAP, follow=True)) as lines:
                async for line in lines:
                    if self._is_new(line):
                        await arrived.put(line)

        pumps = asyncio.gather(*map(pump, self._feeds))
        try:
            while not pumps.done():
                await asyncio.wait([pumps], timeout=_GATHER_SECONDS)
                if batch := self._shown([arrived.get_nowait() for _ in range(arrived.qsize())]):
                    yield batch
            pumps.result()
        finally:
            pumps.cancel()
            await asyncio.gather(pumps, return_exceptions=True)

    def _is_new(self, line: LogLine) -> bool:
        stamp, seen = self._newest.get((line.source, line.name), ("", Counter[str]()))
        if line.stamp > stamp:
            # The overlap is over. From here on every line counts, even if the server's clock steps back.
            self._newest.pop((line.source, line.name), None)
            return True
        # `last` may have read only the end of a burst of lines that share one stamp.
        is_last_seen = line.stamp == stamp and seen[line.text] > 0
        is_new = line.stamp == stamp and seen.total() == 0
        if is_last_seen:
            seen[line.text] -= 1
        return is_new

    def _shown(self, lines: list[LogLine]) -> list[LogLine]:
        return sorted(filter(self._matches, lines), key=lambda line: line.stamp)

    def _matches(self, line: LogLine) -> bool:
        """So that `^` works before the level, and before the text."""
        if self._since is not None and (line.time or 0) < self._since:
            return False
        return not self._pattern or any(map(self._pattern.search, (line.text, f"{line.level} {line.text}")))

    async def _lines(self, feed: _Feed, count: int, follow: bool) -> AsyncGenerator[LogLine, None]:
        heads: dict[str, tuple[str, str]] = {}
        try:
            async with aclosing(feed.host.stream(feed.read, feed.names, count, follow)) as batches:
                async for batch in batches:
                    for name, text in batch:
                        if stamped := _STAMPED.fullmatch(text):
                            heads[name], text = (stamped[1], stamped[2]), stamped[3]
                        stamp, level = heads.get(name, ("", ""))
                        yield LogLine(stamp, feed.server, name, feed.source, level, text)
        except (SwarmError, OSError) as failure:
            self._lost(feed.server, str(failure))


def _stops_short(lines: list[LogLine], depth: int, since: float) -> bool:
    """Whether some log was read to the full depth without reaching back to `since`."""
    reached = {line.name for line in lines if (line.time or since) < since}
    return any(read >= depth for read in Counter(line.name for line in lines if line.name not in reached).values())
