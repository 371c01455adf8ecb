"""What sharding would do for a key of another store, and how far that can be trusted."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from swarmctl.contention.findings import SLIGHT, ContendedKey, Prediction, slightness
from swarmctl.contention.imported.history import KeyHistory
from swarmctl.contention.imported.replay import Logged, Replay
from swarmctl.contention.imported.sql import sharded_counter_sql

SHARD_COUNTS = (2, 4, 8, 16)
MOST_UNPREDICTED = 64
"""Shards. Writers that are database sessions come and go, so a long log has thousands."""
SATURATED = 0.5
"""The share of the writers' time spent inside writes, past which the log hides how much they want to write."""
RANGES = {"replay": (1.3, 1.45), "counts": (1.5, 3.0)}
"""How many times lower, and higher, than the prediction a rerun may come out. Both err low more often than high."""

_ASSUMES = (
    "Updates commute, as increments do. A balance with a floor, a lock or a sequence must stay one row.",
    "Each writer keeps to one shard: its number modulo the number of shards.",
)
_LOCK = (
    "Busy errors are waits for a lock, not version clashes. In SQLite and D1 one write lock covers every row, so "
    "shards in one file don't help: shorten transactions, batch writes, set busy_timeout, or use several databases."
)


def advise(found: ContendedKey, history: KeyHistory, names: Sequence[str]) -> ContendedKey:
    """Stores differ on whether a version clash is a retry or a conflict, so both count as failed attempts."""
    clashes = found.retries + found.conflicts
    rated = found.collisions_per_write is not None
    rate = clashes / found.writes if rated else None
    slight = slightness(clashes + found.waits, (clashes + found.waits) / found.writes if rated else None)
    if found.busy > clashes + found.waits or (found.busy and slight):
        minor = slightness(found.busy + clashes, found.collisions_per_write)
        return replace(found, status="fine" if minor else "unshardable", reason=f"{minor} {_LOCK}" if minor else _LOCK)
    if found.busy:
        found = replace(found, caveats=(f"The predictions leave out {found.busy:,} busy errors. {_LOCK}",))
    if found.writers == 1:
        why = "It has one writer, so a shard per writer changes nothing. It races itself, or someone not in this log."
        return replace(found, status="unshardable", reason=why)
    if rate and clashes:
        found = _predict(found, rate, history, names)
    if slight:
        return replace(found, status="fine", reason=slight)
    if rate is None:
        why = (
            f"It has {clashes + found.waits:,} collisions, but the log lacks some or all of its successful writes. "
            f"Shards are worth it only above {SLIGHT} collisions per write, so log those too, and report again."
        )
        return replace(found, status="unknown", reason=why)
    enough = [each.shards for each in found.predictions if each.retries_per_write <= SLIGHT]
    if found.waits > clashes:
        shards = min(found.writers or SHARD_COUNTS[-1], MOST_UNPREDICTED)
        why = f"Its writers waited for one another {found.waits:,} times. On separate shards they would not."
    elif found.saturated and found.writers:
        shards = found.writers
        why = f"It has {rate:.2g} retries per write, and only a shard per writer is sure to end them."
    elif enough:
        shards = enough[0]
        why = f"It has {rate:.2g} retries per write, and it takes {shards} shards to bring that under {SLIGHT}."
    else:
        shards = SHARD_COUNTS[-1]
        why = f"It has {rate:.2g} retries per write. Even {shards} shards leave some; one per writer would leave none."
    return replace(
        found,
        advice="shard",
        status="fixable",
        reason=why,
        shards=shards,
        assumes=_ASSUMES,
        read_cost=f"A read adds up {shards} rows instead of fetching one.",
        sql=sharded_counter_sql(found.key, shards),
    )


def _predict(found: ContendedKey, rate: float, history: KeyHistory, names: Sequence[str]) -> ContendedKey:
    writers = {writer: count for writer, count in history.attempts.items() if writer}
    counts = sorted({*SHARD_COUNTS, len(writers)} - {0})
    places = _places(list(writers), names)
    replay = Replay(history.sample)
    obstacle = _obstacle(history.sample, replay)
    saturated = not obstacle and (writing := replay.time_writing()) > SATURATED
    replayed = 0.0 if obstacle else replay.retries_per_write(dict.fromkeys(writers, 0))
    sampled = (len(history.sample) - replay.writes) / (replay.writes or 1)
    if not obstacle and not (replayed > 0 and sampled / 3 <= replayed <= sampled * 3):
        obstacle = (
            f"Replayed on one shard, this log gives {replayed:.2g} retries per write where it shows {sampled:.2g}: "
            "its clocks or durations are off, or the retries have another cause"
        )
    predictions = []
    for shards in counts:
        shard_of = {writer: place % shards for writer, place in places.items()}
        if obstacle:
            expected = (1 + rate) ** _rivals_left(writers, shard_of, shards) - 1
        else:
            # Scaled by how far the replay of one shard is from what really happened.
            expected = replay.retries_per_write(shard_of) * rate / replayed
        below, above = RANGES["counts" if obstacle else "replay"]
        # A replay that meets no retry among writers who share a shard has only shown that they are rare.
        most = expected * above or (0.0 if shards >= len(writers) else 3 / (replay.writes or 1))
        high = None if saturated and most else _rounded(most)
        predictions.append(Prediction(shards, _rounded(expected), _rounded(expected / below), high))
    caveats = list(found.caveats)
    if obstacle:
        caveats.append(
            f"{obstacle}. So the predictions come from counts alone, and are too low if writes come in bursts."
        )
    if saturated:
        caveats.append(
            f"The key is saturated: its writers spend {writing:.0%} of their time inside writes. That hides how much "
            "they want to write, so the real figures may be many times these."
        )
    return replace(
        found,
        predictions=tuple(predictions),
        predicted_by="counts" if obstacle else "replay",
        saturated=saturated,
        caveats=tuple(caveats),
    )


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")


def _obstacle(sample: Sequence[Logged], replay: Replay) -> str | None:
    if not replay.writes:
        return "A replay needs the time, writer and duration_ms of successes and retries alike"
    typical = median(attempt.seconds for attempt in sample)
    for grain in (1.0, 0.1, 0.01):
        if grain > typical and all(abs(each.end / grain - round(each.end / grain)) < 1e-3 for each in sample):
            return f"The times are in steps of {grain:g} s, too coarse to replay attempts of {typical * 1000:.3g} ms"
    return None


def _places(writers: list[int], names: Sequence[str]) -> dict[int, int]:
    """Number the writers in the order that people would: agent-2 before agent-10."""

    def padded(writer: int) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), names[writer])

    return {writer: place for place, writer in enumerate(sorted(writers, key=padded))}


def _rivals_left(attempts: Mapping[int, int], shard_of: Mapping[int, int], shards: int) -> float:
    """Of all pairs of attempts by different writers, the share that still meet on a shard."""
    if len(attempts) < 2:
        return 1 / shards
    by_shard: Counter[int] = Counter()
    for writer, count in attempts.items():
        by_shard[shard_of[writer]] += count
    own = sum(count**2 for count in attempts.values())
    return (sum(count**2 for count in by_shard.values()) - own) / (sum(attempts.values()) ** 2 - own)
