"""Who may write contested keys next, at the proposer. It is only for fairness: no decision depends on it.

Each transaction gets a number when it first comes, and stands in the line of each of its keys, by that number. Its turn
is for all its lines at once, and nobody waits while it has a turn, which rules out a deadlock.

One whose keys are free may pass an older one that is waiting for another key, or most keys would stand idle. But each
lets only so many pass, and from then on its lines are kept free for it, so none starves.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from swarmctl.protocol.runtime.scheduler import Promise, Scheduler, Timer

_MOST_PASSING = 16
"""With half as many, ten hot keys get a tenth fewer turns. Twice as many gain little, and lengthen the worst waits."""
_number, _passed = attrgetter("number"), attrgetter("passed")


@dataclass(eq=False, slots=True)
class PlaceInLine:
    """One waiter's, in each of some lines."""

    number: int
    lines: Collection[Hashable]
    go_on: Callable[[PlaceInLine], object] | None = None
    """None once it has been called."""
    timer: Timer | None = None
    has_turn: bool = False
    passed: int = 0
    refusals: int = 0


class Turns:
    def __init__(self, scheduler: Scheduler, ended: Promise[None]) -> None:
        self._scheduler = scheduler
        self._ended = ended
        self._numbers = count()
        self._lines: dict[Hashable, list[PlaceInLine]] = {}
        self._taken: set[Hashable] = set()
        """The lines in which somebody has a turn."""
        self._kept: dict[Hashable, PlaceInLine] = {}
        """By who will come back for it."""
        self.waiting = 0
        """The lengths of all the lines together."""
        ended.then(lambda _: self._wake_all())

    def __contains__(self, line: Hashable) -> bool:
        return line in self._lines

    def wait(
        self, who: Hashable, lines: Collection[Hashable], patience: float, go_on: Callable[[PlaceInLine], object]
    ) -> None:
        """Calls `go_on` when its turn comes, or its patience runs out. It must then `leave`, or have its place kept."""
        if (before := self._kept.pop(who, None)) and before.timer:
            before.timer.cancel()
            before.refusals += 1
            if before.lines == lines:
                go_on(before)
                return
        place = PlaceInLine(before.number if before else next(self._numbers), lines, go_on)
        for name in lines:
            insort(self._lines.setdefault(name, []), place, key=_number)
        self.waiting += len(lines)
        if before:
            place.refusals = before.refusals
            self.leave(before)
        if place.go_on and not self._try_turn(place):
            place.timer = self._scheduler.later(0.0 if self._ended.done else patience, lambda: _wake(place))

    def keep(self, place: PlaceInLine, who: Hashable, seconds: float) -> None:
        """For one that was refused in its turn, and is about to come back with what it has been told."""
        self._give_up(who)
        self._kept[who], place.timer = place, self._scheduler.later(seconds, lambda: self._give_up(who))

    def longest_line(self, place: PlaceInLine) -> int:
        return max([len(self._lines[name]) for name in place.lines])

    def leave(self, place: PlaceInLine) -> None:
        self.waiting -= len(place.lines)
        for name in place.lines:
            self._lines[name].remove(place)
        if place.has_turn:
            self._taken.difference_update(place.lines)
        for name in place.lines:
            if not (line := self._lines[name]):
                del self._lines[name]
            for each in line if name not in self._taken else ():
                if (each.go_on and self._try_turn(each)) or each.passed >= _MOST_PASSING:
                    break

    def _give_up(self, who: Hashable) -> None:
        if (place := self._kept.pop(who, None)) and place.timer:
            place.timer.cancel()
            self.leave(place)

    def _try_turn(self, place: PlaceInLine) -> bool:
        if not self._taken.isdisjoint(place.lines):
            return False
        older = [each for name in place.lines for each in self._lines[name][: self._lines[name].index(place)]]
        if max(map(_passed, older), default=0) >= _MOST_PASSING:
            return False
        for each in older:
            each.passed += 1
        self._taken.update(place.lines)
        place.has_turn = True
        _wake(place)
        return True

    def _wake_all(self) -> None:
        for place in [place for line in self._lines.values() for place in line]:
            _wake(place)


def _wake(place: PlaceInLine) -> None:
    if go_on := place.go_on:
        place.go_on = None
        if place.timer:
            place.timer.cancel()
        go_on(place)
