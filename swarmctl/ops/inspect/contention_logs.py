"""Asks the replicas for their contention logs."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from swarmctl.client.admin import ReplicaAdmin
from swarmctl.contention.findings import COLUMNS, RecentContention, slightness
from swarmctl.contention.live.survey import RANKED, ContentionSurvey
from swarmctl.contention.live.timeline import Cell, Timeline, add_up, exact_part, timelines
from swarmctl.fleet.access import SwarmAccess
from swarmctl.model.recording.contention import RankingQuestion, TalliesQuestion
from swarmctl.ops.targets import require_some

T = TypeVar("T")
PAGE = 5000
"""Keys in one question. Each makes a replica read its whole log, and this many of the longest still fit a frame."""
RECENT = 300.0
"""Seconds over which a single key is judged."""


class ContentionLogs:
    """Asks each replica for its contention log. One that does not answer goes into `causes`, and is then skipped."""

    def __init__(self, swarm: SwarmAccess, silent: Mapping[str, str] | None = None) -> None:
        self._swarm = swarm
        self.causes = dict(silent or {})

    async def survey(self, since: float, limit: int = RANKED) -> ContentionSurvey:
        question = RankingQuestion(since, time.time() + 86400, limit)  # a replica's clock may be ahead of ours
        return ContentionSurvey(await self._ask(lambda admin: admin.contention_ranking(question)))

    async def timelines(
        self, survey: ContentionSurvey, keys: Sequence[str], columns: int = COLUMNS
    ) -> dict[str, Timeline]:
        found: dict[str, Timeline] = {}
        for at in range(0, len(keys) if survey.buckets else 0, PAGE):
            question = TalliesQuestion(list(keys[at : at + PAGE]), survey.edges(with_history=columns > 1))
            found |= timelines((await self._ask(partial(ReplicaAdmin.contention_tallies, question=question))).values())
        return found

    async def timeline(self, key: str, since: float) -> Timeline | None:
        return (await self.timelines(await self.survey(since, limit=0), [key], columns=1)).get(key)

    async def _ask(self, ask: Callable[[ReplicaAdmin], Awaitable[T]]) -> dict[str, T]:
        names = [name for name in self._swarm.config.by_name if name not in self.causes]
        asked = await self._swarm.ask_all(ask, names)
        self.causes |= asked.unreachable
        require_some(asked.answers, self.causes)
        return dict(asked.answers)


async def recent_contention(swarm: SwarmAccess, key: str, silent: Mapping[str, str]) -> RecentContention | None:
    """None if nobody has tried to write the key of late."""
    if not (line := await ContentionLogs(swarm, silent).timeline(key, time.time() - RECENT)):
        return None
    # What a key suffered before it was sharded is over.
    kind = line.latest_kind()
    was_sharded = kind not in (None, "register") and line.of_kind("register")
    seen = add_up(
        Cell({name: each for name, each in cell.kinds.items() if name != "register"}) if was_sharded else cell
        for cell in line.cells
    )
    fought_over = not slightness(seen.collisions, seen.collisions / (seen.writes or 1))
    return RecentContention(
        RECENT,
        seen.writes,
        line.writers,
        seen.conflicts,
        seen.retries,
        seen.waits,
        seen.lost_seconds,
        fought_over,
        exact_part(line.total),
    )
