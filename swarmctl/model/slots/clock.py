"""Version vectors: for each actor, the highest counter seen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated

from swarmctl.model.encoding.records import Malformed

Clock = dict[str, int]


def actor_name(replica: str, random_bits: int, *, provisional: bool = False, proposes: bool = False) -> str:
    return f"{replica}#{random_bits:012x}{'!' * proposes}{'?' * provisional}"


def is_proposers(actor: str) -> bool:
    """Its writes were decided in batches, which a store holds whole only as far as its progress goes."""
    return actor.endswith(("!", "!?"))


def is_provisional(actor: str) -> bool:
    """Its replica did not know swarm time, so its versions may be younger than their times say."""
    return actor[-1] == "?"


def replica_of(actor: str) -> str:
    return actor.rpartition("#")[0]


def covers(clock: Mapping[str, int], other: Mapping[str, int]) -> bool:
    for actor, counter in other.items():  # noqa: SIM110 - all() takes twice as long, on every replica for every write
        if clock.get(actor, 0) < counter:
            return False
    return True


def join(clock: Mapping[str, int], other: Mapping[str, int]) -> Clock:
    """The least clock that covers both. Actors are sorted, so that equal clocks encode alike."""
    joined = dict(clock)
    for actor, counter in other.items():
        if joined.get(actor, 0) < counter:
            joined[actor] = counter
    return joined if len(joined) == len(clock) or len(joined) == 1 else dict(sorted(joined.items()))


def with_dot(clock: Clock, actor: str, counter: int) -> Clock:
    """The `join` with an actor's next dot. Most clocks have one actor, and need no sorting."""
    if len(clock) == 1:
        [other] = clock
        return {other: clock[other], actor: counter} if other <= actor else {actor: counter, other: clock[other]}
    return join(clock, {actor: counter}) if clock else {actor: counter}


def meet(clock: Mapping[str, int], other: Mapping[str, int]) -> Clock:
    """The greatest clock that both cover."""
    return {actor: least for actor, counter in clock.items() if (least := min(counter, other.get(actor, 0)))}


def checked_counter(counter: object) -> int:
    """Raise Malformed unless it can rise, and still be packed and stored."""
    if type(counter) is not int or not 0 <= counter < 2**62:
        raise Malformed("not a counter")
    return counter


def checked_clock(clock: object) -> Clock:
    """Raise Malformed for anything that arrived in a clock's place."""
    if type(clock) is not dict:
        raise Malformed("not a clock")
    for actor, counter in clock.items():
        if type(actor) is not str or type(counter) is not int or not 0 <= counter < 2**62:
            raise Malformed("not a clock")
    return clock


def checked_time(time: float) -> float:
    """Raise Malformed unless it is a date, which NaN is not."""
    if not abs(time) < 1e12:
        raise Malformed("not a time")
    return time


CheckedTime = Annotated[float, checked_time]
CheckedClock = Annotated[Clock, checked_clock]
CheckedCounter = Annotated[int, checked_counter]
