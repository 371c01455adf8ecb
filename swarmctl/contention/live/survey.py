"""The replicas' first answers, added up: which keys to ask about in detail, and how to cut up the period."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from heapq import nlargest

from swarmctl.contention.findings import Columns, Period, columns_for
from swarmctl.model.recording.contention import Ranking, Weight

RANKED = 5000
"""Keys asked of each replica."""
NOTICE = 4.0
"""Seconds that a server is out of reach before anyone calls it suspect, and that gossip needs once it is back."""
LOOK_BACK = 3600.0
"""How far before the period to look for the depth that each key had at its start."""


class ContentionSurvey:
    def __init__(self, answers: Mapping[str, Ranking]) -> None:
        self.buckets = [bucket for answer in answers.values() for bucket in answer.buckets]
        self.problems = {name: answer.problem for name, answer in answers.items() if answer.problem}
        self.cores_used = {name: answer.cores_used for name, answer in answers.items()}
        self.cores = {name: answer.cores for name, answer in answers.items()}
        self.keys: dict[str, Weight] = {}
        for answer in answers.values():
            for key, weight in answer.keys.items():
                self.keys[key] = self.keys[key].plus(weight) if key in self.keys else weight

    @property
    def period(self) -> Period | None:
        if not self.buckets:
            return None
        return Period(min(bucket.first for bucket in self.buckets), max(bucket.last for bucket in self.buckets))

    @property
    def columns(self) -> Columns | None:
        period = self.period
        return columns_for(period, max(bucket.width for bucket in self.buckets)) if period else None

    def busiest(self, count: int) -> list[str]:
        written = sorted(key for key, sums in self.keys.items() if sums.writes)
        return nlargest(count, written, key=lambda key: self.keys[key].writes)

    def suspects(self) -> list[str]:
        """The keys that may be contended, the likeliest first."""
        found = [key for key, sums in self.keys.items() if sums.rough_collisions]
        return sorted(found, key=lambda key: (-self.keys[key].rough_collisions, key))

    def edges(self, with_history: bool = True) -> list[float]:
        """Where to cut the period into cells: at each column, and around each disturbance, but never within a bucket.

        The first cell lies before the period.
        """
        spans = _outermost((bucket.start, bucket.start + bucket.width) for bucket in self.buckets)
        troubled = _joined((bucket.start, bucket.start + bucket.width) for bucket in self.buckets if bucket.disturbed)
        start, end = spans[0][0], spans[-1][1]
        wanted: list[float] = [start]
        if with_history and (columns := self.columns):
            wanted += [columns.start + columns.seconds * column for column in range(columns.count)]
        for began, ended in troubled:
            wanted += [began - NOTICE, began, ended, ended + NOTICE]
        starts = [span[0] for span in spans]
        cuts: set[float] = {end}
        for cut in wanted:
            if start <= cut < end:
                inside = spans[bisect_right(starts, cut) - 1]
                cuts.add(inside[0] if cut < inside[1] else cut)
        return [start - LOOK_BACK, *sorted(cuts)]


def _outermost(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Buckets nest, and a replica that has been idle still has narrow ones where the others have wide ones."""
    kept: list[tuple[int, int]] = []
    for start, end in sorted(set(spans), key=lambda span: (span[0], -span[1])):
        if not kept or start >= kept[-1][1]:
            kept.append((start, end))
    return kept


def _joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    kept: list[tuple[int, int]] = []
    for start, end in _outermost(spans):
        if kept and start - kept[-1][1] <= NOTICE:
            start = kept.pop()[0]
        kept.append((start, end))
    return kept
