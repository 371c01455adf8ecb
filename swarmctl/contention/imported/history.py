"""A second pass, over the few keys that a report shows: who wrote them and when, and a sample to replay."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import compress

from swarmctl.contention.findings import Columns
from swarmctl.contention.imported.counting import LogCounter
from swarmctl.contention.imported.replay import MAX_PAUSE, Logged
from swarmctl.contention.imported.values import BUSY, MISSING, WRITE

REPLAYED = 20_000
"""Attempts, shared among the keys. A longer log is sampled, in slices of time spread over its period."""
MIN_REPLAYED = 3_000
SLICE = MAX_PAUSE + 1
"""Seconds. Longer than any backoff, so that no write is taken to span a hole in the sample."""

_GOLDEN = 0.6180339887
"""The golden ratio's multiples are spread evenly modulo 1, so the sample can't fall in step with a periodic job."""


@dataclass
class KeyHistory:
    attempts: Counter[int] = field(default_factory=Counter)
    """By writer; 0 stands for the unnamed."""
    lost_ms: float = 0.0
    collisions: list[int] = field(default_factory=list)
    sample: list[Logged] = field(default_factory=list)


def gather(
    counter: LogCounter, contended: Collection[int], busy: Collection[int], columns: Columns | None
) -> dict[int, KeyHistory]:
    histories = {key: KeyHistory(collisions=[0] * (columns.count if columns else 0)) for key in (*contended, *busy)}
    sizes = {key: sum(counts[key] for counts in counter.counts[:BUSY]) or 1 for key in contended}
    allowed = {key: max(MIN_REPLAYED, REPLAYED * size // sum(sizes.values())) for key, size in sizes.items()}
    sampler = _Sampler({key: allowed[key] / sizes[key] for key in contended})
    for keys, writers, events, times, durations in counter.blocks():
        shown = map(histories.__contains__, keys)
        for (key, writer), count in Counter(compress(zip(keys, writers, strict=True), shown)).items():
            histories[key].attempts[writer] += count
        for key, time, milliseconds in compress(zip(keys, times, durations, strict=True), events):  # WRITE is 0
            if key in sizes:
                history = histories[key]
                if milliseconds != MISSING:
                    history.lost_ms += milliseconds
                if time != MISSING and columns:
                    history.collisions[columns.index_of(time)] += 1
        chosen = {
            key: slices
            for key, slices in sampler.choose(keys, times).items()
            if len(histories[key].sample) < 10 * allowed[key]
        }
        rows = zip(keys, writers, events, times, durations, strict=True)
        for key, writer, event, time, milliseconds in compress(rows, map(chosen.__contains__, keys)) if chosen else ():
            if time // SLICE in chosen[key] and event < BUSY and milliseconds != MISSING and writer:
                histories[key].sample.append(Logged(time, milliseconds / 1000, writer, event == WRITE))
    for key in contended:
        histories[key].sample = sorted(histories[key].sample)[: 2 * allowed[key]]
    return histories


class _Sampler:
    """Picks slices by their time alone, so that it does not matter how the attempts are ordered or split in files."""

    def __init__(self, shares: Mapping[int, float]) -> None:
        self._shares = shares
        self._anchors: dict[int, float] = {}

    def choose(self, keys: list[int], times: list[float]) -> dict[int, set[float]]:
        chosen: defaultdict[int, set[float]] = defaultdict(set)
        low, high = int(min(times) // SLICE), int(max(times) // SLICE)
        slices = range(low, high + 1) if high - low < len(times) else {time // SLICE for time in times}
        for key in self._shares.keys() & keys:
            if key not in self._anchors:
                # The slice in which a key is first met is always taken, in case all of its writes are there.
                self._anchors[key] = times[keys.index(key)] // SLICE
            for each in slices:
                if each >= 0 and (each - self._anchors[key]) * _GOLDEN % 1 < self._shares[key]:
                    chosen[key].add(each)
        return chosen
