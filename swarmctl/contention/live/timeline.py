"""One key through time, over the whole swarm. This is where conflicts are counted.

A write's depth is one more than the deepest version that it replaced. So writes that each saw the one before gain one
depth apiece, and every write beyond the depth gained fell off the longest chain: conflicts = writes - depth gained.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from swarmctl.contention.findings import Columns, Exact, Figures
from swarmctl.contention.live.survey import NOTICE
from swarmctl.model.recording.contention import KeyTally, Tallies, add_tally, combine

CLOCK_SKEW = 60.0
"""Seconds by which a write may be filed later than its successor, on a server whose clock is ahead."""


@dataclass
class Cell:
    kinds: dict[str, KeyTally]
    conflicts: int = 0
    """Writes that were concurrent with another."""
    disturbed: bool = False

    @cached_property
    def total(self) -> KeyTally:
        return combine(self.kinds.values())

    @property
    def figures(self) -> Figures:
        total = self.total
        writes, waits = sum(total.writes.values()), total.waits + sum(total.refused.values())
        # A put may have been both stale and concurrent. To count it once, the two are taken to be independent.
        conflicts = self.conflicts + round(total.overwrites * (1 - self.conflicts / (writes or 1)))
        return Figures(writes + total.claims, conflicts, sum(total.retries.values()), total.seconds_lost, waits)

    @property
    def lost_updates(self) -> float:
        total = self.total
        concurrent = self.conflicts * total.puts_after_get / (sum(total.writes.values()) or 1)
        return self.figures.conflicts - self.conflicts + concurrent


class Timeline:
    def __init__(self, cells: Mapping[int, dict[str, KeyTally]]) -> None:
        """Cell 0 lies before the period, and only tells how deep each chain already was."""
        self.cells = [Cell(kinds) for number, kinds in sorted(cells.items()) if number]
        self._count_conflicts(combine(cells.get(0, {}).values()))
        self._mark_disturbed()
        self.connected = [cell for cell in self.cells if not cell.disturbed]
        """The cells in which every server was in reach."""
        self.total = combine(cell.total for cell in self.cells)

    @property
    def writers(self) -> int:
        return len(self.agents)

    @property
    def agents(self) -> set[str]:
        return self.total.writes.keys() | self.total.retries.keys() | self.total.refused.keys()

    def of_kind(self, kind: str) -> list[KeyTally]:
        return [cell.kinds[kind] for cell in self.cells if kind in cell.kinds]

    def latest_kind(self) -> str | None:
        written = [(tally.last, kind) for cell in self.cells for kind, tally in cell.kinds.items() if tally.writes]
        return max(written)[1] if written else None

    @property
    def lost_updates(self) -> int:
        return round(sum(cell.lost_updates for cell in self.cells))

    def history(self, columns: Columns) -> list[float]:
        """Collisions in each column. No cell spans two, as the cells are cut at the columns' edges."""
        counts = [0.0] * columns.count
        for cell in self.connected:
            counts[columns.index_of(cell.total.first)] += cell.figures.collisions
        return counts

    def rivals(self) -> Iterator[tuple[str, str, float]]:
        """An estimate of who lost to whom: a cell's collisions are shared among its writers by how much each wrote."""
        for cell in self.connected:
            figures, writes = cell.figures, cell.total.writes
            for loser in writes.keys() | cell.total.retries.keys() if figures.collisions else ():
                own = writes.get(loser, 0)
                lost = cell.total.retries.get(loser, 0) + (figures.conflicts * own / figures.writes if own else 0)
                for winner, won in writes.items():
                    if winner != loser and lost:
                        yield loser, winner, lost * won / (figures.writes - own)

    def _count_conflicts(self, before: KeyTally) -> None:
        deepest = {slot: high for slot, (_, _, high) in before.chains.items()}
        for slot, (_, low, _) in combine(self._opening()).chains.items():
            deepest.setdefault(slot, low - 1)
        # If the depth rose by more than the writes in a cell, the missing writes may have been filed in a later cell,
        # by a clock that is ahead. There they must not count as conflicts. Past CLOCK_SKEW they are taken for lost.
        owed: dict[str, tuple[int, float]] = {}
        for cell in self.cells:
            for slot, (writes, low, high) in cell.total.chains.items():
                reached = deepest.get(slot, low - 1)
                surplus = writes - max(0, high - max(reached, low - 1))
                debt, since = owed.get(slot, (0, 0.0))
                if cell.total.first - since > CLOCK_SKEW:
                    debt = 0
                # Only writes at depths that were already reached can be those missing ones.
                paid = min(debt, max(0, surplus), max(0, reached - low + 1))
                cell.conflicts += max(0, surplus) - paid
                new_debt = max(0, -surplus) + max(0, low - 1 - reached)
                owed[slot] = (debt - paid + new_debt, cell.total.last if new_debt else since)
                deepest[slot] = max(reached, high)

    def _opening(self) -> list[KeyTally]:
        """The cells that may hold a chain's earliest write, whichever clock filed it."""
        return [cell.total for cell in self.cells if cell.total.first <= self.cells[0].total.first + CLOCK_SKEW]

    def _mark_disturbed(self) -> None:
        seen = [cell.total for cell in self.cells if cell.total.disturbed]
        reach = 2 * NOTICE
        for cell in self.cells:
            first, last = cell.total.first, cell.total.last
            cell.disturbed = any(other.first - reach <= first and last <= other.last + reach for other in seen)


def exact_part(tally: KeyTally) -> Exact:
    shapes = Counter(tally.shapes) + Counter(tally.blind_shapes)
    return Exact(shapes["adjust"], shapes["rate"], tally.transaction_writes, tally.transaction_retries)


def add_up(cells: Iterable[Cell]) -> Figures:
    return sum((cell.figures for cell in cells), Figures())


def timelines(answers: Iterable[Tallies]) -> dict[str, Timeline]:
    keys: defaultdict[str, defaultdict[int, dict[str, KeyTally]]] = defaultdict(lambda: defaultdict(dict))
    for answer in answers:
        for key, cell, kind, row in answer.cells:
            add_tally(keys[key][cell], kind, row)
    return {key: Timeline(cells) for key, cells in keys.items() if cells.keys() - {0}}
