"""The replicas' first answers, added up: which keys to ask about in detail, and how to cut up the period."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from heapq import nlargest

from swarmctl.contention.findings import COLUMNS, Period
from swarmctl.model.contention import Ranking, Weight

RANKED = 5000
"""Keys asked of each replica."""
NOTICE = 4.0
"""Seconds that a server is out of reach before anyone calls it suspect, and that gossip needs once it is back."""
LOOK_BACK = 3600.0
"""How far before the period to look for the depth that each key had at its start."""


class Survey:
    def __init__(self, answers: Mapping[str, Ranking]) -> None:
        self.buckets = [bucket for answer in answers.values() for bucket in answer.buckets]
        self.problems = {name: answer.problem for name, answer in answers.items() if answer.problem}
        self.keys: dict[str, Weight] = {}
        for answer in answers.values():
            for key, weight in answer.keys.items():
                self.keys[key] = self.keys[key].plus(weight) if key in self.keys else weight

    @property
    def period(self) -> Period | None:
        if not self.buckets:
            return None
        return Period(min(bucket.first for bucket in self.buckets), max(bucket.last for bucket in self.buckets))

    def busiest(self, count: int) -> list[str]:
        written = sorted(key for key, sums in self.keys.items() if sums.writes)
        return nlargest(count, written, key=lambda key: self.keys[key].writes)

    def suspects(self) -> list[str]:
        """The most suspect first."""
        found = [key for key, sums in self.keys.items() if sums.suspicion]
        return sorted(found, key=lambda key: (-self.keys[key].suspicion, key))

    def edges(self, columns: int = COLUMNS) -> list[float]:
        """Cuts for about that many cells, with each disturbance in cells of its own. None runs through a bucket.

        The first cell lies before the period.
        """
        spans = _outermost((bucket.start, bucket.start + bucket.width) for bucket in self.buckets)
        troubled = _joined((bucket.start, bucket.start + bucket.width) for bucket in self.buckets if bucket.disturbed)
        start, end = spans[0][0], spans[-1][1]
        wanted = [start + (end - start) * column / columns for column in range(columns)]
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
