"""Runs a key's logged writes again, on more shards, and counts the retries.

A write starts when it really did, and its attempts take as long as they really did. An attempt fails if another commits
on its shard meanwhile. Dividing by the number of shards would ignore both bursts and the retries that retries cause.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from heapq import heapify, heappop, heapreplace
from itertools import cycle, pairwise
from typing import NamedTuple

MAX_PAUSE = 5.0
"""Seconds. After a longer wait a writer has given up, and its next attempt is a new write."""
MAX_ATTEMPTS = 200
"""At which a replayed write gives up."""


class Logged(NamedTuple):
    end: float
    seconds: float
    writer: int
    succeeded: bool


class _ReplayedWrite(NamedTuple):
    start: float
    end: float
    steps: list[tuple[float, float]]
    """For each attempt: the pause before it, and its length."""


class Replay:
    def __init__(self, attempts: Iterable[Logged]) -> None:
        self._attempts = sorted(attempts)
        self._writes: defaultdict[int, list[_ReplayedWrite]] = defaultdict(list)
        self._retry_steps: list[tuple[float, float]] = []
        unfinished: dict[int, _ReplayedWrite] = {}
        for end, seconds, writer, succeeded in self._attempts:
            write = unfinished.pop(writer, None)
            if write is None or (pause := max(0.0, end - seconds - write.end)) > MAX_PAUSE:
                write = _ReplayedWrite(end - seconds, end, [(0.0, seconds)])
            else:
                write.steps.append((pause, seconds))
                self._retry_steps.append((pause, seconds))
                write = _ReplayedWrite(write.start, end, write.steps)
            if succeeded:
                self._writes[writer].append(write)
            else:
                unfinished[writer] = write
        self.writes = sum(map(len, self._writes.values()))

    def retries_per_write(self, shard_of: Mapping[int, int]) -> float:
        shards: defaultdict[int, list[list[_ReplayedWrite]]] = defaultdict(list)
        for writer, writes in self._writes.items():
            shards[shard_of[writer]].append(writes)
        return sum(self._retries(rivals) for rivals in shards.values() if len(rivals) > 1) / self.writes

    def _retries(self, rivals: list[list[_ReplayedWrite]]) -> int:
        spare_steps = cycle(self._retry_steps or [write.steps[0] for write in rivals[0]])
        # For each writer: its attempt's end and start, then which writer, write and attempt it is.
        running = [(its[0].start + its[0].steps[0][1], its[0].start, who, 0, 0) for who, its in enumerate(rivals)]
        heapify(running)
        committed, retries = float("-inf"), 0
        while running:
            end, start, who, number, attempt = running[0]
            writes = rivals[who]
            if committed > start and attempt < MAX_ATTEMPTS:
                retries += 1
                attempt += 1
                steps = writes[number].steps
                pause, seconds = steps[attempt] if attempt < len(steps) else next(spare_steps)
                start = end + pause
            else:
                committed, number, attempt = end, number + 1, 0
                if number == len(writes):
                    heappop(running)
                    continue
                start, seconds = max(end, writes[number].start), writes[number].steps[0][1]
            heapreplace(running, (start + seconds, start, who, number, attempt))
        return retries

    def time_writing(self) -> float:
        """The share of their time that the writers spent inside writes, backoff included."""
        inside = outside = 0.0
        for writes in self._writes.values():
            gaps = [max(0.0, later.start - earlier.end) for earlier, later in pairwise(writes)]
            short = [gap for gap in gaps if gap <= MAX_PAUSE]
            # A few long gaps are rests between spells of work, or holes in the sample. Many are the writer's pace.
            outside += sum(short if len(short) >= 0.9 * len(gaps) else gaps)
            inside += sum(write.end - write.start for write in writes[:-1])
        return inside / (inside + outside) if inside else 0.0

    def rivals(self) -> Counter[tuple[int, int]]:
        """Blames each logged retry on the first other writer who committed during it."""
        commits = [attempt for attempt in self._attempts if attempt.succeeded]
        times = [commit.end for commit in commits]
        blamed: Counter[tuple[int, int]] = Counter()
        for end, seconds, writer, succeeded in self._attempts:
            if not succeeded and (at := bisect_left(times, end - seconds)) < len(times):
                rival = commits[at]
                # A commit is logged when it returns, which can be after the failure that it caused.
                if rival.writer != writer and rival.end - rival.seconds < end:
                    blamed[writer, rival.writer] += 1
        return blamed
