"""The words and tables of a contention report, which the terminal and the page both show."""

from collections.abc import Iterator, Sequence

from swarmctl.cli.terminal.wording import count, duration, grouped, moment, size, some
from swarmctl.contention.findings import (
    ENOUGH,
    BusyKey,
    ContendedKey,
    ContentionReport,
    Conversion,
    Exact,
    Family,
    Figures,
    Gain,
    Prediction,
    RecentContention,
    ReplicaCost,
)
from swarmctl.model.encoding.frozen import frozen

DIALECTS = {"sqlite": "SQLite and D1", "postgresql": "PostgreSQL"}
SQLITE_NOTE = (
    "In one SQLite file the write lock covers every row. There it is the single atomic statement that ends the "
    "retries; shards help only a read and a conditional write made outside a transaction."
)
BAD_LINES_SHOWN = 10

_SORTS = ("conflicts", "retries", "waits")
_ADVICE = {
    "counter": "shard as counter",
    "log": "shard as log",
    "map": "shard as map",
    "per-agent": "shard per agent",
    "update": "use update",
    "adjust": "use adjust",
    "append": "use a log",
    "put": "use put",
    "set": "use a set",
    "skip": "look first",
    "rate-limit": "use rate_limit",
    "semaphore": "use a semaphore",
    "own-key": "split the key",
    "queue": "use a queue",
    "lock-order": "order the locks",
    "narrow-reads": "read fewer rows",
}
_WITHOUT_ADVICE = {"unshardable": "don't shard", "fine": "fine", "unknown": "can't tell", "sharded": "sharded"}
_MEANINGS = {
    "conflicts": "a conflict is a write that missed another",
    "retries": "a retry is a write that was refused and tried again",
    "waits": "a wait is an attempt that stood in line",
}


@frozen
class Section:
    title: str
    headers: Sequence[str]
    """A leading ">" aligns a column right."""
    rows: Sequence[Sequence[object]]
    note: str = ""


def summary(report: ContentionReport) -> str:
    if report.period is None:
        return f"{count(report.writes, 'write')}." if report.writes or report.contended else "No writes in this period."
    start, end = report.period.start, report.period.end
    writes = count(report.writes, "write") if report.writes else "No successful write"
    return f"{writes} in {duration(end - start)}, from {moment(start)} to {moment(end)}."


def answer(report: ContentionReport) -> Iterator[tuple[str, str]]:
    """The lines that open the report. `first_command` goes with the last."""
    current = [each for each in report.contended if each.status not in ("sharded", "fine")]
    if losing := [each for each in current if each.is_losing_data]:
        yield "Loses data", some([f"{each.key} ({_lost(each)})" for each in losing], 3) + "."
    elif current and report.is_of_swarm:  # another store's log can't show lost updates
        yield "Loses data", "No key, as far as the record shows."
    if slowest := max((each for each in current if _time_lost(each) >= 0.001), key=_time_lost, default=None):
        share = (
            f", or {slowest.gain.waiting:.0%} of their time" if slowest.gain and slowest.gain.waiting >= 0.01 else ""
        )
        yield "Loses most time", f"{slowest.key}: its writers lost {duration(_time_lost(slowest))} in all{share}."
    if report.replica_cost and report.replica_cost.matters:
        yield "Replicas", _replica_cost(report.replica_cost)
    if first := _first_to_fix(report):
        yield "Do first", f"{first.key}: {advice_label(first)}." + ("" if first.command else f" {first.reason}")
    elif family := next((each for each in report.families if each.advice != "none"), None):
        yield "Do first", f"{family.pattern}: {_ADVICE[family.advice]}. See its advice below."
    elif current:
        yield "Do first", f"{current[0].key}: {current[0].reason}"
    elif report.contended and not report.doubts:
        yield "Do first", "Nothing: no key is contended enough to need a change."


def first_command(report: ContentionReport) -> str | None:
    return first.command if (first := _first_to_fix(report)) else None


def _first_to_fix(report: ContentionReport) -> ContendedKey | None:
    return next((each for each in report.contended if each.status == "fixable"), None)


def _time_lost(found: ContendedKey) -> float:
    return found.lost_seconds or 0.0


def _lost(found: ContendedKey) -> str:
    return f"an estimated {count(_roughly(found.lost_updates), 'update')}"


def _roughly(number: float) -> int:
    return round(float(f"{number:.2g}"))


def _replica_cost(cost: ReplicaCost) -> str:
    return (
        f"A replica for each agent is costly here. The {cost.replicas} take {size(cost.disk_bytes)} of disk, and have "
        f"averaged {cost.cores:.2f} of {count(cost.cores_available, 'core')}. `replicas: per-server` under `agents:` "
        f"would keep {cost.servers}, and save {size(cost.disk_bytes_saved)} and up to {cost.cores_saved:.2f} cores."
    )


def contended_table(report: ContentionReport) -> Section:
    keys = report.contended
    sorts = [name for name in (*_SORTS, "busy", "deadlocks") if any(getattr(each, name) for each in keys)]
    rows = [
        [
            each.key,
            each.writes,
            each.writers,
            *(getattr(each, name) for name in sorts),
            "data" if each.is_losing_data else duration(_time_lost(each)) if _time_lost(each) >= 0.001 else None,
            advice_label(each),
        ]
        for each in keys
    ]
    headers = ["key", ">writes", ">writers", *(f">{name}" for name in sorts), ">lost", "advice"]
    more = report.contended_count - len(rows)
    meanings = "; ".join(_MEANINGS[name] for name in sorts if name in _MEANINGS)
    note = f"And {more:,} more: see --top. " * bool(more) + f"{meanings.capitalize()}." * bool(meanings)
    return Section("Contended keys", headers, rows, note.strip())


def explained(report: ContentionReport) -> list[ContendedKey]:
    """A key that is fine has only its row in the table, unless `adjust` or a transaction has a part in it."""
    return [each for each in report.contended if each.status != "fine" or each.caveats or each.exact != Exact()]


def conditions(report: ContentionReport) -> list[tuple[str, list[tuple[str, str]]]]:
    """What sharding assumes and costs, under the names of the keys that it goes for, so that it is said once."""
    advised = [(each.key, each.assumes, each.read_cost) for each in report.contended if each.assumes and not each.code]
    costs = {assumes: cost for _, assumes, cost in advised}
    advised += [
        (each.pattern, each.assumes, costs.get(each.assumes))
        for each in report.families
        if each.assumes and not each.code
    ]
    return [
        (
            some([name for name, *_ in its], 6),
            [
                *(("" if at else "Only if", line) for at, line in enumerate(assumes)),
                *([("Reads", cost)] if cost else []),
            ],
        )
        for (assumes, cost), its in grouped(advised, lambda each: each[1:]).items()
    ]


def how_to_switch(advised: ContendedKey | Family) -> list[tuple[str, str]]:
    """What goes under its code. The conditions stand here, where whoever copies the code sees them."""
    return [("How", advised.how), *(("Only if", line) for line in advised.assumes)] if advised.code else []


def all_clear(report: ContentionReport) -> str:
    return "This log can't tell whether there is contention" if report.doubts else "No contention was recorded"


def advice_label(found: ContendedKey | Family) -> str:
    if isinstance(found, Family):
        return _ADVICE.get(found.advice) or ("don't shard" if found.reason else "")
    if found.advice == "shard":
        return f"{found.shards} shards"
    return _ADVICE.get(found.advice) or _WITHOUT_ADVICE[found.status]


def other_tables(report: ContentionReport) -> list[Section]:
    shown = {found.key for found in report.contended}
    busy = [each for each in report.busiest if each.key not in shown and each.writes >= ENOUGH]
    with_kinds = any(each.kind for each in busy)
    sections = [
        _families(report),
        Section(
            "While a server was out of reach",
            ["key", ">writes", ">conflicts", ">retries"],
            [[each.key, each.writes, each.conflicts, each.retries] for each in report.disturbed],
            "The network caused these, so they play no part in the advice. See `swarmctl doctor`.",
        ),
        Section(
            "Also busy" if any(each.contended for each in busy) else "Busy, and not contended" if shown else "Busiest",
            ["key", ">writes", ">writers", *(["kind"] if with_kinds else [])],
            [[each.key, each.writes, each.writers, *([_written_as(each)] if with_kinds else [])] for each in busy],
        ),
    ]
    return [section for section in sections if section.rows]


def _written_as(busy: BusyKey) -> str | None:
    return f"{busy.kind}: {parts}" if (parts := _exact_writes(busy.exact)) else busy.kind


def _exact_writes(exact: Exact) -> str:
    parts = [
        (exact.adjusts, count(exact.adjusts, "adjust")),
        (exact.rate_grants, f"{count(exact.rate_grants, 'grant')} of a rate limit"),
        (exact.transaction_writes, f"{exact.transaction_writes:,} in transactions"),
    ]
    return ", ".join(words for number, words in parts if number)


def explanation(found: ContendedKey) -> Iterator[tuple[str, str]]:
    """Labelled lines; the trend and the command are left to each view."""
    if found.status != "sharded":
        yield "Why", found.reason
    if parts := _exact_writes(found.exact):
        yield "Counts", f"{count(found.writes, 'write')} ({parts})."
    if retried := found.exact.transaction_retries:
        yield "Retries", f"It made {count(retried, 'transaction')} retry."
    if found.lost_updates:
        yield "Lost", f"{_lost(found).capitalize()}{', before it was sharded' * (not found.is_losing_data)}."
    if found.gain:
        yield from _gain(found.gain)
    if found.sharded:
        yield from _before_and_after(found.sharded)
    if found.predicted_by:
        steps = ", ".join(
            f"{_range(each)} with {each.shards}"
            + (" shards" if each is found.predictions[0] else "")
            + (" (one per writer)" if each.shards == found.writers else "")
            for each in found.predictions
        )
        yield "Expect", f"Retries per write, by {found.predicted_by}: {steps}."
    for caveat in found.caveats:
        yield "Caution", caveat


def recent_line(seen: RecentContention) -> str:
    written = f"{count(seen.writes, 'write')} by {count(seen.writers, 'agent')} in the last {duration(seen.seconds)}"
    if parts := _exact_writes(seen.exact):
        written += f" ({parts})"
    retried = seen.exact.transaction_retries
    blamed = f" It made {count(retried, 'transaction')} retry." * bool(retried)
    if not seen.fought_over:
        return f"Not contended: {written}.{blamed}"
    sorts = [f"{getattr(seen, name):,} {name}" for name in _SORTS if getattr(seen, name)]
    lost = f", and {duration(seen.lost_seconds)} lost to them" if seen.lost_seconds else ""
    return f"Contended: {written}, with {', '.join(sorts)}{lost}.{blamed} See `swarmctl contention-report`."


def bad_line_lines(report: ContentionReport) -> Iterator[str]:
    yield f"Could not read {count(report.bad_line_count, 'line')}:"
    for bad in report.bad_lines[:BAD_LINES_SHOWN]:
        yield f"  {bad.file}, line {bad.line}: {bad.problem}"
    if (more := report.bad_line_count - BAD_LINES_SHOWN) > 0:
        yield f"  and {more:,} more (--json names the first {len(report.bad_lines)})"


def _range(prediction: Prediction) -> str:
    if prediction.high is None:
        return f"at least {prediction.low:.2g}"
    return f"{prediction.low:.2g} to {prediction.high:.2g}" if prediction.high else "0"


def family_explanation(family: Family) -> Iterator[tuple[str, str]]:
    yield "Why", family.reason
    if family.rule:
        yield "Add", "This line under `shards:` in the inventory, and run `swarmctl up`:"


def _families(report: ContentionReport) -> Section:
    sorts = [name for name in _SORTS if any(getattr(each, name) for each in report.families)]
    advised = any(map(advice_label, report.families))
    return Section(
        "Families of contended keys",
        ["pattern", ">keys", ">writes", *(f">{name}" for name in sorts), "advice" if advised else "worst"],
        [
            [
                each.pattern,
                each.keys,
                each.writes,
                *(getattr(each, name) for name in sorts),
                advice_label(each) if advised else each.worst,
            ]
            for each in report.families
        ],
    )


def _gain(gain: Gain) -> Iterator[tuple[str, str]]:
    def spelt(rate: float) -> str:
        return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"

    low, high = (spelt(float(f"{rate:.2g}")) for rate in (gain.low_rate, gain.high_rate))
    if gain.measured_rate is None:
        yield "Gain", f"From {spelt(gain.rate)} writes a second to between {low} and {high}, by estimate."
    else:
        measured = f"{spelt(gain.measured_rate)}, or {gain.measured_rate / gain.rate:.1f} times as many"
        yield "Gain", f"From {spelt(gain.rate)} writes a second to {measured}. The estimate was {low} to {high}."


def _before_and_after(conversion: Conversion) -> Iterator[tuple[str, str]]:
    def spelt(figures: Figures) -> str:
        collisions = f"{count(figures.conflicts, 'conflict')}, {count(figures.retries, 'retry', 'retries')}"
        return f"{collisions} and {count(figures.waits, 'wait')} in {count(figures.writes, 'write')}"

    yield "Before", f"{spelt(conversion.before)}."
    if conversion.time is None:
        yield "After", "No writes yet."
    else:
        yield "After", f"{spelt(conversion.after)}, since {moment(conversion.time)}."
