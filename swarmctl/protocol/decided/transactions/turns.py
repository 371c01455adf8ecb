"""Who may write contested keys next, at the proposer. It is only for fairness: no decision depends on it.

Each transaction gets a number when it first comes, and stands in the line of each of its keys, by that number. Its turn
comes when it is first in them all. So one only ever waits for an older one, which rules out a deadlock, and the oldest
waits for nobody, so none starves. That also holds when a second attempt reads other keys than the first did.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from swarmctl.protocol.runtime.scheduler import Promise, Scheduler, Timer


@dataclass(eq=False)
class PlaceInLine:
    """One waiter's, in each of some lines."""

    number: int
    lines: Collection[Hashable]
    turn: Promise[None]
    """Resolved when it is first in all of them."""
    refusals: int = 0


class Turns:
    def __init__(self, scheduler: Scheduler, ended: Promise[None]) -> None:
        self._scheduler = scheduler
        self._ended = ended
        self._numbers = count()
        self._lines: dict[Hashable, list[PlaceInLine]] = {}
        self._kept: dict[Hashable, tuple[PlaceInLine, Timer]] = {}
        """By who will come back for it."""
        ended.then(lambda _: self._wake_all())

    def __contains__(self, line: Hashable) -> bool:
        return line in self._lines

    async def wait(self, who: Hashable, lines: Collection[Hashable], patience: float) -> PlaceInLine:
        """Until its turn comes, or its patience runs out. It must then `leave`, or have its place kept."""
        before, timer = self._kept.pop(who, (None, None))
        place = PlaceInLine(before.number if before else next(self._numbers), lines, self._scheduler.promise())
        place.refusals = before.refusals + 1 if before else 0
        for name in lines:
            insort(self._lines.setdefault(name, []), place, key=attrgetter("number"))
        if before and timer:
            timer.cancel()
            self.leave(before)
        self._call(place)
        if not (place.turn.done or self._ended.done):
            await self._scheduler.first([place.turn], patience)
        return place

    def keep(self, place: PlaceInLine, who: Hashable, seconds: float) -> None:
        """For one that was refused, and is about to come back with what it has been told."""
        self._give_up(who)
        self._kept[who] = place, self._scheduler.later(seconds, lambda: self._give_up(who))

    def leave(self, place: PlaceInLine) -> int:
        """Returns how many are still in the longest of its lines."""
        for name in place.lines:
            self._lines[name].remove(place)
        longest = 0
        for name in place.lines:
            if line := self._lines[name]:
                self._call(line[0])
                longest = max(longest, len(line))
            else:
                del self._lines[name]
        return longest

    def _give_up(self, who: Hashable) -> None:
        if kept := self._kept.pop(who, None):
            kept[1].cancel()
            self.leave(kept[0])

    def _call(self, place: PlaceInLine) -> None:
        if all(self._lines[name][0] is place for name in place.lines):
            place.turn.resolve(None)

    def _wake_all(self) -> None:
        for line in self._lines.values():
            for place in line:
                place.turn.resolve(None)
