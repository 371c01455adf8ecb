"""How many writes a second a key gets, and how many it would get once sharded.

A writer's time goes to its own work and to its updates. Sharding makes updates far quicker, so the share of the time
that they take bounds the gain, as in Amdahl's law. The CPU bounds it too. Neither bound is known exactly, so the
prediction is a range.
"""

import math
from collections.abc import Sequence

from swarmctl.contention.findings import Gain
from swarmctl.contention.live.advice import field_overlap
from swarmctl.model.recording.contention import KeyTally, combine

SHORTEST_TIMED = 0.1
"""Seconds of writing that it takes to tell a rate."""
MOST_GAIN = 10.0
"""A sharded write still costs CPU and a round trip. Writers that do nothing else were measured to gain 3 to 5 times,
and up to 9 on an overloaded machine, where each of an update's several hops waits for a core."""
_ROOMY = 2.5
"""Up to this many replicas on a core, the copies of a write don't limit the rate."""
_SURE_PART = 0.25
_NOISE = 1.15
_LEAST_WAITING, _LEAST_UPDATING = 0.01, 0.1
"""For a change to be worth making: the shares of their time that writers surely lose to a key, and that they may."""
_SATURATED = 0.9
"""When this share of the updates is refused at first, the share no longer tells how long they take."""


def gain_of(before: Sequence[KeyTally], after: Sequence[KeyTally], kind: str, replicas_per_core: float) -> Gain | None:
    """`before` are its tallies as a register, and `after` those since it became `kind`, if it has."""
    whole = combine(before)
    if not (rate := _rate(whole)) or not (whole.seconds_lost or whole.retries):
        return None
    writers = _steady_writers(whole)
    waiting = _share_waiting(whole)
    updating = _share_updating(whole, writers, waiting)
    if kind == "map":  # writers of the same field go on taking turns
        updating *= 1 - field_overlap(whole)
    # Every replica applies every write, so where they crowd the cores, that work soon takes what the queue gave up.
    cpu_bound = 1 + (MOST_GAIN - 1) / math.sqrt(max(1, replicas_per_core / _ROOMY))
    most = 1 / max(1 - updating, 1 / cpu_bound)
    # Only the wait in line is sure to end, and on a busy machine most of it comes back as a wait for the CPU.
    least = 1.0 if kind == "map" else min(most, 1 / (1 - waiting)) ** _SURE_PART
    margin = _NOISE + 1 / math.sqrt(sum(whole.writes.values()))  # a rate from few writes is itself uncertain
    return Gain(
        rate=rate,
        waiting=waiting,
        expected_rate=rate * math.sqrt(least * most),
        measured_rate=_rate(combine(after)),
        low_rate=rate * least / margin,
        high_rate=rate * most * margin,
    )


def nothing_to_gain(tally: KeyTally) -> str | None:
    """Why writers who only take turns would gain too little from any change, if so."""
    if not tally.writes or tally.active_seconds <= 0:
        return None
    waiting = _share_waiting(tally)
    if waiting < _LEAST_WAITING or _share_updating(tally, _steady_writers(tally), waiting) < _LEAST_UPDATING:
        return f"Its writers lose {waiting:.1%} of their time in line, so there is next to nothing to gain."
    return None


def _share_waiting(tally: KeyTally) -> float:
    writers = _steady_writers(tally)
    return min(tally.seconds_lost / (writers * tally.active_seconds), 1 - 1 / writers)


def _rate(tally: KeyTally) -> float | None:
    seconds = tally.active_seconds if tally.writes else 0.0
    return sum(tally.writes.values()) / seconds if seconds >= SHORTEST_TIMED else None


def _steady_writers(tally: KeyTally) -> float:
    """How many equally busy writers these amount to, so that one who wrote once does not count as a whole one."""
    counts = tally.writes.values()
    return max(2.0, sum(counts) ** 2 / sum(count**2 for count in counts))


def _share_updating(tally: KeyTally, writers: float, waiting: float) -> float:
    """At most this share of the writers' time goes to updates: in line, refused, or with the deciders.

    Only the wait in line is recorded. But an update is refused if another lands while it is under way, so for writers
    who come at random, the share that is refused tells how long one takes. Bursts make that too long, and there the
    time in which the key was being written at all is the better bound.
    """
    refused = sum(tally.retries.values()) / sum(tally.writes.values())
    by_refusals = 1.0 if refused >= _SATURATED else waiting - 2 * math.log(1 - refused) / (writers - 1)
    return max(waiting, min(1.0, by_refusals, tally.busy_seconds / tally.active_seconds))
