"""Swarm time: the middle of those servers' clocks that agree, if they are a majority.

Each replica reads the other servers' clocks every few seconds, and keeps every reading as an offset from its own
monotonic clock. So a clock that jumps moves nothing, and without a majority the time runs on from where it was.

Only a reboot or a suspended machine breaks that run. The replica then asks before it serves. If nobody can tell it, it
goes by a guess that errs toward the past, because a time in the future would hide newer writes until it came.
"""

from __future__ import annotations

import math
from functools import partial
from statistics import median_low
from typing import NamedTuple

from swarmctl.model.swarm.status import CLOCK_TOLERANCE, TimeState
from swarmctl.protocol.membership import Membership
from swarmctl.protocol.runtime.environment import Environment
from swarmctl.protocol.runtime.scheduler import Promise
from swarmctl.protocol.runtime.state import TimeMark
from swarmctl.protocol.wire.membership import ClockReading, ReadClock

READ_EVERY = 5.0
_READ_AGAIN_AFTER = 1.0
_READ_ON_HEARING_EVERY = 0.25
ANSWER_TIMEOUT = 2.0
"""Also how long requests wait for the time. A reading is off by at most half of its round trip."""
READING_LIFETIME = 15.0
_ASKED_OF_EACH_SERVER = 3
"""When it is urgent. Otherwise one."""
_JUMP = 0.5
_DRIFT = 1e-4
_MARK_EVERY = 60.0
LONGEST_BELIEVED_GAP = 600.0
"""After a longer stop, the server's own clock can't be told from a wrong one."""


class _Reading(NamedTuple):
    """Bounds on another clock less our monotonic one."""

    low: float
    high: float
    taken: float

    @property
    def offset(self) -> float:
        return (self.low + self.high) / 2

    @property
    def width(self) -> float:
        return self.high - self.low

    def aged(self, now: float) -> _Reading:
        drift = _DRIFT * (now - self.taken)
        return _Reading(self.low - drift, self.high + drift, now)

    def narrowed_by(self, earlier: _Reading) -> _Reading:
        """So that one slow answer costs no precision. If the two conflict, the clock was set."""
        earlier = earlier.aged(self.taken)
        low, high = max(self.low, earlier.low), min(self.high, earlier.high)
        return _Reading(low, high, self.taken) if low <= high else self


class Timekeeper:
    """Keeps `env.time`."""

    def __init__(self, env: Environment, membership: Membership, wall: float) -> None:
        self._env = env
        self._time = env.time
        self._scheduler = env.scheduler
        self._membership = membership
        self._wall, self._own_offset = wall, wall - env.scheduler.now
        self._offset: float | None = None  # None while our own clock is as good as the middle one
        self._readings: dict[str, _Reading] = {}  # by server
        self._asked: list[Promise[ClockReading]] = []
        self._asked_on_hearing: dict[str, float] = {}  # by server
        self._asked_at = -math.inf
        self._rounds = 0
        self._mark: TimeMark | None = None
        self.state: TimeState = "unheard"
        self.is_finding_out = False
        """The time is not known, and may be in a moment."""
        env.network.serve(ReadClock, self._answer)
        self._resume(env.store.state.time_mark)
        self._find_out()

    @property
    def clock_offset(self) -> float | None:
        """How far this server's clock is ahead of swarm time."""
        return self._wall - self._time.now if self._time.is_sure else None

    def advance(self, wall: float) -> None:
        """Call whenever the scheduler's time has moved."""
        before, self._wall = self._own_offset, wall
        self._own_offset = wall - self._scheduler.now
        if abs(jump := self._own_offset - before) > _JUMP:
            self._offset = before if self._offset is None else self._offset
            if jump > 0:  # or the machine was suspended, and its monotonic clock with it
                self._time.is_sure = False
                self._readings.clear()
            self._find_out()
        self._publish()

    def tick(self) -> None:
        now = self._scheduler.now
        is_due = now - self._asked_at >= (READ_EVERY if self._time.is_agreed else _READ_AGAIN_AFTER)
        if is_due or any(now - each.taken > READING_LIFETIME for each in self._readings.values()):
            self.review()
        if is_due:
            self._ask_around()

    def heard_from(self, peer: str) -> None:
        """A server that has come into reach is asked at once, since writes that commit there should be in order."""
        if self._time.is_agreed or (server := self._env.server_of(peer)) in (self._env.server, *self._readings):
            return
        if self._scheduler.now - self._asked_on_hearing.get(server, -math.inf) >= _READ_ON_HEARING_EVERY:
            self._asked_on_hearing[server] = self._scheduler.now
            self._ask(peer)

    async def compare(self) -> None:
        """Return once the time is agreed, or the others have had their say."""
        self.review()
        if not self._time.is_agreed:
            self._ask_around()
            await self._scheduler.until(lambda: self._time.is_agreed, self._asked, ANSWER_TIMEOUT)

    def _resume(self, mark: TimeMark | None) -> None:
        now, store = self._scheduler.now, self._env.store
        if mark is None:
            return
        if store.provenance == "unbroken" and now >= mark.monotonic:  # so the machine is in the same boot
            gap = now - mark.monotonic
            self._time.is_sure = mark.is_sure and gap <= LONGEST_BELIEVED_GAP and self._wall - mark.wall <= gap + _JUMP
        else:  # the clock may be as wrong as it was, or have been put right
            gaps = (self._wall - mark.wall, self._wall - mark.time)
            gap = next((each for each in gaps if 0 <= each <= LONGEST_BELIEVED_GAP), 0.0)
        self._offset = max(mark.time + gap, store.state.last_time) - now

    def _find_out(self) -> None:
        async def wait() -> None:
            await self._scheduler.until(lambda: self._time.is_sure, self._asked, ANSWER_TIMEOUT)
            self.is_finding_out = False

        self._asked = []  # those answers may be from before a suspension
        self.review()
        self._ask_around()
        self.is_finding_out = True
        self._scheduler.spawn(wait())

    def _ask_around(self) -> None:
        env, is_sure = self._env, self._time.is_sure
        self._asked_at = self._scheduler.now
        self._rounds += 1
        for server, members in env.config.by_server.items():
            if server != env.server or not is_sure:
                names = [member.name for member in members if member.name != env.name]
                names = list(filter(self._membership.is_responsive, names)) or names
                for number in range(min(len(names), 1 if is_sure else _ASKED_OF_EACH_SERVER)):
                    self._ask(names[(self._rounds + number) % len(names)])

    def _ask(self, peer: str) -> None:
        self._asked.append(answer := self._env.network.ask(peer, ReadClock(), ANSWER_TIMEOUT))
        answer.then(partial(self._take, peer, self._scheduler.now))

    def _answer(self, peer: str, question: ReadClock) -> ClockReading:
        return ClockReading(self._wall, self._time.now if self._time.is_sure else None)

    def _take(self, peer: str, asked_at: float, answer: Promise[ClockReading]) -> None:
        env, now = self._env, self._scheduler.now
        if answer not in self._asked:
            return
        self._asked.remove(answer)
        if not answer.succeeded or now - asked_at > ANSWER_TIMEOUT or peer not in env.config.by_name:
            return
        (wall, swarm_time), server = answer.value, env.server_of(peer)
        if server != env.server:
            reading, earlier = _Reading(wall - now, wall - asked_at, now), self._readings.get(server)
            self._readings[server] = reading.narrowed_by(earlier or reading)
            # A first answer waits for its connection. Where our own clock is no guide, ask on while that pays.
            is_far = abs(reading.offset - self._own_offset) > CLOCK_TOLERANCE
            if is_far and (earlier is None or 2 * reading.width < earlier.width):
                self._ask(peer)
        if swarm_time is not None and not self._time.is_sure:
            self._offset, self._time.is_sure = swarm_time - (asked_at + now) / 2, True
        self.review()

    def review(self) -> None:
        now, own, servers = self._scheduler.now, self._own_offset, self._env.config.by_server
        self._readings = {
            server: reading
            for server, reading in self._readings.items()
            if server in servers and now - reading.taken <= READING_LIFETIME
        }
        clocks = {each.offset: each.aged(now) for each in self._readings.values()} | {own: _Reading(own, own, now)}
        offsets, majority = [own, *(each.offset for each in self._readings.values())], len(servers) // 2 + 1
        if agreeing := _agreeing(offsets, majority):
            middle = clocks[offset := median_low(agreeing)]
            self._offset = None if middle.low <= own <= middle.high else offset
            self.state, self._time.is_sure = "agreed", True
        else:
            self._offset = own if self._offset is None else self._offset
            self.state = "disputed" if len(offsets) >= majority else "unheard"
        self._time.is_agreed = bool(agreeing)
        self._publish()
        self._leave_mark()

    def _publish(self) -> None:
        self._time.now = now = self._wall if self._offset is None else self._scheduler.now + self._offset
        self._time.latest = now if self._time.is_sure else max(now, self._wall)

    def _leave_mark(self) -> None:
        last, mark = self._mark, TimeMark(self._time.now, self._scheduler.now, self._wall, self._time.is_sure)
        if not (mark.is_sure or self._env.store.state.time_mark):
            return  # a clock that nobody has confirmed is nothing to resume from
        if last and last.is_sure == mark.is_sure and (gap := mark.monotonic - last.monotonic) < _MARK_EVERY:
            moved = max(abs(mark.time - last.time - gap), abs(mark.wall - last.wall - gap))
            if moved <= _JUMP:
                return
        self._mark = self._env.store.state.time_mark = mark


def _agreeing(offsets: list[float], majority: int) -> list[float]:
    """Those that belong to some majority within the tolerance."""
    offsets = sorted(offsets)
    starts = [
        n for n in range(len(offsets) - majority + 1) if offsets[n + majority - 1] - offsets[n] <= CLOCK_TOLERANCE
    ]
    return offsets[starts[0] : starts[-1] + majority] if starts else []
