"""Who may write a contested key next, at the proposer. It is only for fairness: no decision depends on it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from swarmctl.protocol.runtime.scheduler import Promise, Scheduler, Timer


@dataclass
class _Line:
    waiting: dict[Promise[None], None] = field(default_factory=dict)
    kept_for: Hashable = None
    """A writer that was refused, and is about to come back."""
    timer: Timer | None = None


class Turns:
    def __init__(self, scheduler: Scheduler, ended: Promise[None]) -> None:
        self._scheduler = scheduler
        self._ended = ended
        self._lines: dict[Hashable, _Line] = {}  # a place has one while somebody has the turn
        ended.then(lambda _: self._wake_all())

    async def take(self, place: Hashable, who: Hashable, patience: float) -> bool:
        """Returns whether it got the turn in time. It must then `pass_on` or `keep` it."""
        if (line := self._lines.get(place)) is None:
            self._lines[place] = _Line()
            return True
        if line.kept_for == who and line.timer:
            line.timer.cancel()
            line.kept_for = line.timer = None
            return True
        if self._ended.done:
            return False
        turn: Promise[None] = self._scheduler.promise()
        line.waiting[turn] = None
        await self._scheduler.first([turn], patience)
        return line.waiting.pop(turn, True) is True

    def keep(self, place: Hashable, who: Hashable, seconds: float) -> None:
        line = self._lines[place]
        line.kept_for, line.timer = who, self._scheduler.later(seconds, lambda: self.pass_on(place))

    def pass_on(self, place: Hashable) -> int:
        """Returns how many were waiting."""
        line = self._lines[place]
        line.kept_for = line.timer = None
        if waiting := len(line.waiting):
            del line.waiting[turn := next(iter(line.waiting))]
            turn.resolve(None)
        else:
            del self._lines[place]
        return waiting

    def _wake_all(self) -> None:
        for line in self._lines.values():
            for turn in line.waiting:
                turn.resolve(None)
