"""The report on a live swarm, from its keys' timelines."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile

from swarmctl.contention.families import MIN_MEMBERS, find_families, members_by_pattern
from swarmctl.contention.findings import (
    ENOUGH,
    BusyKey,
    ClaimedKey,
    Columns,
    ContendedKey,
    ContentionReport,
    Conversion,
    DisturbedKey,
    Family,
    Figures,
    Period,
    Prediction,
    Recommendation,
    period_warnings,
    slightness,
    trend_of,
)
from swarmctl.contention.live.advice import doubt_about, judge, read_cost
from swarmctl.contention.live.cures import no_cure, use_update
from swarmctl.contention.live.gain import gain_of, nothing_to_gain
from swarmctl.contention.live.survey import ContentionSurvey
from swarmctl.contention.live.timeline import Cell, Timeline, add_up, exact_part
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.encoding.text import key_command
from swarmctl.model.recording.contention import KeyTally, combine
from swarmctl.model.slots.kinds import SHARDED_KINDS

_SHARDED_SHOWN = 3
SPREAD_SECONDS = 10.0
"""How long every replica may take to learn that a key is sharded. Writes to the register meanwhile count as before."""


@frozen
class KeyState:
    """What a key is now. Only a register's value is fetched."""

    kind: str | None
    value: object = None


@frozen
class _Setting:
    """What the findings of all keys have in common."""

    columns: Columns
    inventory: str | None
    replicas_per_core: float


def rank(timelines: Mapping[str, Timeline]) -> list[str]:
    """The contended keys: first those that lose data, then by the time lost. One writer alone contends with nobody."""
    harms = {
        key: (line.lost_updates, (figures := add_up(line.connected)).lost_seconds, figures.collisions)
        for key, line in timelines.items()
        if line.writers > 1 or any(line.total.refused.values())
    }
    return sorted((key for key in sorted(harms) if any(harms[key])), key=harms.__getitem__, reverse=True)


def other_family_members(timelines: Mapping[str, Timeline], keys: Iterable[str]) -> list[str]:
    """The other keys that a rule for a contended family would take too."""
    globs = list(map(_glob, members_by_pattern(rank(timelines))))
    return [key for key in keys if key not in timelines and any(fnmatchcase(key, glob) for glob in globs)]


def live_report(
    source: str,
    survey: ContentionSurvey,
    timelines: Mapping[str, Timeline],
    states: Mapping[str, KeyState],
    *,
    top: int,
    inventory: str | None = None,
    with_rivals: bool = False,
    replicas_per_core: float = 1.0,
    ruled_kind: Callable[[str], str | None] = lambda key: None,
    forbidden_by: Callable[[str], str | None] = lambda key: None,
) -> ContentionReport:
    """`inventory` is the file that advised commands must name, if any.

    `ruled_kind` gives the kind that its `shards:` make of a key, and `forbidden_by` the item of its `never_shard`.
    """
    period = survey.period or Period(0.0, 0.0)
    ranked = rank(timelines)
    members = members_by_pattern(ranked)
    passing = {key for keys in members.values() for key in keys if _is_short_lived(timelines[key], len(keys), period)}
    setting = _Setting(survey.columns or Columns(0.0, 1.0, 1), inventory, replicas_per_core)
    findings = [_finding(key, timelines[key], states, setting, key in passing) for key in ranked]
    # What is over, or too slight to act on, must not push a key that needs attention out of the top.
    findings.sort(key=lambda found: (found.status in ("sharded", "fine"), found.status == "fine"))
    findings = [_never_sharded(each, glob) if (glob := forbidden_by(each.key)) else each for each in findings]
    # Whoever has just sharded a key looks for its before and after, so the latest few are shown beyond the top too.
    sharded = [found for found in findings[top:] if found.sharded]
    sharded.sort(key=lambda found: (found.sharded and found.sharded.time) or period.end, reverse=True)
    judged = [found for found in findings if _current(timelines[found.key], found.sharded).collisions >= ENOUGH]
    families = find_families({found.key: _figures(found) for found in findings})[:top]
    allowed = {key: line for key, line in timelines.items() if not forbidden_by(key)}
    worst = max(judged, key=lambda found: found.collisions_per_write or 0.0, default=None)
    claims = [ClaimedKey(key, line.total.claims, sum(line.total.refused.values())) for key, line in timelines.items()]
    busiest = [
        BusyKey(
            key,
            sum(line.total.writes.values()),
            len(line.total.writes),
            key in ranked,
            _state(key, line, states).kind,
            exact_part(line.total),
        )
        for key in survey.busiest(top)
        if (line := timelines.get(key))
    ]
    # The keys are read after the survey, so on a busy swarm they may have more writes than it counted in all.
    looked_at = sum(sum(line.total.writes.values()) for line in timelines.values())
    return ContentionReport(
        source=source,
        period=survey.period,
        writes=max(sum(bucket.writes for bucket in survey.buckets), looked_at),
        contended=findings[:top] + sharded[:_SHARDED_SHOWN],
        contended_count=len(findings),
        busiest=sorted(busiest, key=lambda busy: -busy.writes),
        families=[
            each if ruled_kind(each.worst) or forbidden_by(each.worst) else _advised(each, allowed, states)
            for each in families
        ],
        worst_key=worst.key if worst else None,
        worst_collisions_per_write=(worst.collisions_per_write or 0.0) if worst else 0.0,
        warnings=[*period_warnings(survey.period), *_warnings(survey)],
        rivals=_rivals([timelines[found.key] for found in findings[:top]]) if with_rivals else {},
        rivals_estimated=True,
        columns=survey.columns,
        disturbed=sorted(_disturbed(timelines), key=lambda each: (-each.conflicts - each.retries, each.key))[:top],
        claims=sorted((each for each in claims if each.refused), key=lambda each: (-each.refused, each.key))[:top],
        refused_claims=sum(each.refused for each in claims),
    )


def _never_sharded(found: ContendedKey, glob: str) -> ContendedKey:
    if found.advice not in (*SHARDED_KINDS, "own-key"):
        return found
    why = f"It matches {glob!r} under `never_shard` in the inventory. Its writers take turns, and none is lost."
    return replace(
        found,
        advice="none",
        status="unshardable",
        reason=why,
        assumes=(),
        read_cost=None,
        command=None,
        code={},
        how="",
        gain=None,
        shards=None,
        predictions=(),
    )


def _figures(found: ContendedKey) -> Figures:
    return Figures(found.writes, found.conflicts, found.retries, waits=found.waits)


def _state(key: str, line: Timeline, states: Mapping[str, KeyState]) -> KeyState:
    return states.get(key) or KeyState(line.latest_kind())


def _current(line: Timeline, conversion: Conversion | None) -> Figures:
    """Since it was cured, if it was."""
    return conversion.after if conversion else add_up(_since_adjusted(line) or line.connected)


def _is_short_lived(line: Timeline, members: int, period: Period) -> bool:
    """Such as one task's status: it is too late to shard it, and the next task will have another key."""
    brief = (period.end - period.start) / 10
    return members >= MIN_MEMBERS and line.total.last - line.total.first < brief < period.end - line.total.last


def _advised(family: Family, timelines: Mapping[str, Timeline], states: Mapping[str, KeyState]) -> Family:
    collisions = family.conflicts + family.retries + family.waits
    if slightness(collisions, collisions / (family.writes or 1)):
        return family
    # A rule shards every key that fits its glob, contended or not, so the writes of all of them are checked.
    glob = _glob(family.pattern)
    taken = {key: _as_register(line.cells) for key, line in timelines.items() if fnmatchcase(key, glob)}
    tally = combine(taken.values())
    if _is_lease(timelines[family.worst].total):
        why = "Agents race to `claim` these. If they are tasks, hand them out with `swarm.queue`."
        return replace(family, advice="queue", reason=why)
    if not tally.writes:
        return family
    if not family.conflicts and nothing_to_gain(tally):
        return family
    verdict = judge(family.worst, tally, _state(family.worst, timelines[family.worst], states).value)
    family = replace(
        family,
        advice=verdict.advice,
        reason=verdict.reason,
        assumes=verdict.assumes,
        code=verdict.code,
        how=verdict.how,
    )
    if verdict.advice not in SHARDED_KINDS:
        return family
    for key, own in taken.items():  # one by one too: in their sum, many counters would hide one budget
        if doubt := doubt_about(own, verdict.advice):
            why = f"A rule for these would take {key!r} too. {doubt} Shard the others one by one, or narrow the glob."
            return replace(family, advice="none", reason=why, assumes=())
    return replace(family, rule=f"- {{key: {json.dumps(glob, ensure_ascii=False)}, as: {verdict.advice}}}")


def _glob(pattern: str) -> str:
    return re.sub(r"[?[]", r"[\g<0>]", pattern)


def _is_lease(tally: KeyTally) -> bool:
    """Whether it is claims, more than writes, that collide."""
    refused = sum(tally.refused.values())
    return refused + min(tally.claims, tally.waits) > sum(tally.retries.values())


def _as_register(cells: Iterable[Cell]) -> KeyTally:
    return combine(cell.kinds["register"] for cell in cells if "register" in cell.kinds)


def _finding(
    key: str, line: Timeline, states: Mapping[str, KeyState], setting: _Setting, passing: bool
) -> ContendedKey:
    state = _state(key, line, states)
    connected = add_up(line.connected)
    conversion = _conversion(line, state.kind)
    current = _current(line, conversion)
    history = line.history(setting.columns)
    per_write = current.collisions / (current.writes or 1)
    over = (
        "It was written only briefly, so it is too late to shard it. See the advice for its family."
        if passing
        else None
    )
    slight = slightness(current.collisions, per_write) or over
    if slight and _since_adjusted(line):
        slight = f"Its last {current.writes:,} writes were made at the deciders, with no read and no retry."
    verdict = _verdict(key, line, state, conversion, slight)
    found = ContendedKey(
        key=key,
        writes=sum(line.total.writes.values()) + line.total.claims,
        writers=line.writers,
        conflicts=connected.conflicts,
        retries=connected.retries,
        waits=connected.waits,
        lost_updates=line.lost_updates,
        collisions_per_write=per_write,
        lost_seconds=round(connected.lost_seconds, 6),
        trend="falling" if conversion and not current.collisions else trend_of(history),
        history=tuple(round(count, 2) for count in history),
        advice=verdict.advice,
        status=verdict.status,
        reason=verdict.reason,
        assumes=verdict.assumes,
        sharded=conversion,
        code=verdict.code,
        how=verdict.how,
        exact=exact_part(line.total),
    )
    before = line.of_kind("register")
    if verdict.advice not in SHARDED_KINDS:
        if not conversion:
            return found
        after = [tally for tally in line.of_kind(conversion.kind) if tally.first >= (conversion.time or 0)]
        return replace(found, gain=gain_of(before, after, conversion.kind, setting.replicas_per_core))
    inventory = ["-i", setting.inventory] if setting.inventory else []
    return replace(
        found,
        read_cost=read_cost(verdict.advice),
        command=key_command("shard", key, "--as", verdict.advice, *inventory),
        gain=gain_of(before, [], verdict.advice, setting.replicas_per_core),
        shards=line.writers,
        predictions=(Prediction(line.writers, 0.0, 0.0, 0.0),),
    )


def _verdict(
    key: str, line: Timeline, state: KeyState, conversion: Conversion | None, slight: str | None
) -> Recommendation:
    if conversion and slight:
        return Recommendation("none", f"It is already sharded, as {conversion.kind}.", status_if_none="sharded")
    if line.lost_updates and state.kind in ("register", None):  # no loss of data is too slight
        return use_update(key)
    if slight:
        return Recommendation("none", slight, status_if_none="fine")
    if _is_lease(line.total):
        refused = sum(line.total.refused.values())
        return Recommendation(
            "none",
            f"Agents want its lease at once: {line.total.claims:,} claims were granted, and {refused:,} refused. Hold "
            "it for less time, or claim something narrower. `claim(key, wait=...)` waits in line instead of polling.",
        )
    if state.kind is None:
        return Recommendation("none", "It has been deleted.", status_if_none="fine")
    if state.kind != "register" and line.total.transaction_retries:
        return no_cure(f"Transactions read this {state.kind}, so every write to what they read makes them retry.")
    if state.kind == "map":
        return Recommendation(
            "none",
            "It is a map, and its writers change the same field. "
            "Give each writer a field of its own, or a count a key of its own, with `incr`.",
        )
    if state.kind != "register":
        return Recommendation(
            "none", f"Its kind is already {state.kind}. Look for replicas that lag: `swarmctl status`."
        )
    if not add_up(line.connected).conflicts and (little := nothing_to_gain(_as_register(line.connected))):
        return Recommendation("none", little, status_if_none="fine")
    return judge(key, _as_register(line.cells), state.value)  # a guard counts, even if it ran only in a partition


def _since_adjusted(line: Timeline) -> list[Cell]:
    """The last cells, in which it had only `adjust`s or a rate limit's grants."""

    def is_adjusted(cell: Cell) -> bool:
        exact, figures = exact_part(cell.total), cell.figures
        return 0 < figures.writes <= exact.adjusts + exact.rate_grants and not figures.retries

    return list(takewhile(is_adjusted, reversed(line.cells)))


def _conversion(line: Timeline, kind: str | None) -> Conversion | None:
    """Before and after, if the key was written as a register and is now something else."""
    if kind in (None, "register", "lease") or not line.of_kind("register"):
        return None
    assert kind is not None
    # A key can be sharded, undone and sharded again. The last conversion follows the last cell with only a register.
    unsharded = [at for at, cell in enumerate(line.cells) if "register" in cell.kinds and kind not in cell.kinds]
    since = line.cells[unsharded[-1] + 1 :] if unsharded else line.cells
    time = min((cell.kinds[kind].first for cell in since if kind in cell.kinds), default=None)
    before, after = Figures(), Figures()
    for cell in line.cells:
        converted = _converted_part(cell, kind)
        whole = cell.figures
        if cell.disturbed:  # its writes count, and its collisions were the network's
            whole, converted = Figures(whole.writes), Figures(converted.writes)
        if time is None or cell.total.last < time:
            before += whole
        elif "register" in cell.kinds and cell.kinds["register"].first <= time + SPREAD_SECONDS:
            after += converted
            before += Figures(
                whole.writes - converted.writes,
                whole.conflicts,
                whole.retries - converted.retries,
                whole.lost_seconds - converted.lost_seconds,
                whole.waits - converted.waits,
            )
        else:
            after += whole
    return Conversion(kind, time, before, after)


def _converted_part(cell: Cell, kind: str) -> Figures:
    return Cell({kind: cell.kinds[kind]}).figures if kind in cell.kinds else Figures()


def _disturbed(timelines: Mapping[str, Timeline]) -> Iterator[DisturbedKey]:
    for key, line in timelines.items():
        if (figures := add_up(cell for cell in line.cells if cell.disturbed)).collisions:
            yield DisturbedKey(key, figures.writes, figures.conflicts, figures.retries)


def _rivals(timelines: Sequence[Timeline]) -> dict[tuple[str, str], float]:
    rivals: defaultdict[tuple[str, str], float] = defaultdict(float)
    for line in timelines:
        for loser, winner, count in line.rivals():
            rivals[loser, winner] += count
    return dict(rivals)


def _warnings(survey: ContentionSurvey) -> Iterator[str]:
    if dropped := sum(bucket.dropped for bucket in survey.buckets):
        yield f"To bound the log's size, {dropped:,} writes to rarely written keys are counted only in the total."
    for name, problem in survey.problems.items():
        yield f"The contention log of {name} lost figures: {problem}."
