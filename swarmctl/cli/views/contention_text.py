"""The words and tables of a contention report, which the terminal and the page both show."""

from collections.abc import Iterator, Sequence

from swarmctl.cli.terminal.wording import count, duration, moment
from swarmctl.contention.findings import (
    ContendedKey,
    Conversion,
    Family,
    Figures,
    Gain,
    Prediction,
    RecentContention,
    Report,
)
from swarmctl.model.frozen import frozen

DIALECTS = {"sqlite": "SQLite and D1", "postgresql": "PostgreSQL"}
SQLITE_NOTE = (
    "In one SQLite file the write lock covers every row. There it is the single atomic statement that ends the "
    "retries; shards help only a read and a conditional write made outside a transaction."
)
BAD_LINES_SHOWN = 10

_SORTS = ("conflicts", "retries", "waits")


@frozen
class Section:
    title: str
    headers: Sequence[str]
    """A leading ">" aligns a column right."""
    rows: Sequence[Sequence[object]]
    note: str = ""


def summary(report: Report) -> str:
    if report.period is None:
        return f"{count(report.writes, 'write')}." if report.writes or report.contended else "No writes in this period."
    start, end = report.period.start, report.period.end
    return f"{count(report.writes, 'write')} in {duration(end - start)}, from {moment(start)} to {moment(end)}."


def contended_table(report: Report) -> Section:
    keys = report.contended
    sorts = [name for name in (*_SORTS, "busy", "deadlocks") if any(getattr(each, name) for each in keys)]
    rows = [
        [
            each.key,
            each.writes,
            each.writers,
            *(getattr(each, name) for name in sorts),
            None if each.lost_seconds is None else duration(each.lost_seconds),
            advice_label(each),
        ]
        for each in keys
    ]
    headers = ["key", ">writes", ">writers", *(f">{name}" for name in sorts), ">time lost", "advice"]
    more = report.contended_count - len(rows)
    return Section("Contended", headers, rows, f"And {more:,} more: see --top." if more else "")


def all_clear(report: Report) -> str:
    return "This log can't tell whether there is contention" if report.doubts else "No contention was recorded"


def advice_label(found: ContendedKey) -> str:
    if found.advice == "shard":
        return f"{found.shards} shards"
    return "sharded" if found.sharded and found.advice == "none" else found.advice


def other_tables(report: Report) -> list[Section]:
    shown = {found.key for found in report.contended}
    busy = [each for each in report.busiest if each.key not in shown]
    busy = [each for each in busy if each.writes > 1] or busy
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
            "Also busy" if any(each.contended for each in busy) else "Merely busy" if shown else "Busiest",
            ["key", ">writes", ">writers", *(["kind"] if with_kinds else [])],
            [[each.key, each.writes, each.writers, *([each.kind] if with_kinds else [])] for each in busy],
        ),
    ]
    return [section for section in sections if section.rows]


def explanation(found: ContendedKey) -> Iterator[tuple[str, str]]:
    """Labelled lines; the trend and the command are left to each view."""
    yield "Why", found.reason
    if found.lost_updates:
        yield "Lost", f"{count(found.lost_updates, 'update')}."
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
    for at, assumption in enumerate(found.assumes):
        yield "" if at else "Assumes", assumption
    if found.read_cost:
        yield "Reads", found.read_cost


def recent_line(seen: RecentContention) -> str:
    written = f"{count(seen.writes, 'write')} by {count(seen.writers, 'agent')} in the last {duration(seen.seconds)}"
    if not seen.fought_over:
        return f"Not fought over: {written}."
    sorts = [f"{getattr(seen, name):,} {name}" for name in _SORTS if getattr(seen, name)]
    lost = f", and {duration(seen.lost_seconds)} lost to them" if seen.lost_seconds else ""
    return f"Fought over: {written}, with {', '.join(sorts)}{lost}. See `swarmctl contention-report`."


def bad_line_lines(report: Report) -> Iterator[str]:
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
    assumes = (
        (*family.assumes, "The same goes for every other key that fits the pattern.") if family.rule else family.assumes
    )
    for at, assumption in enumerate(assumes):
        yield "" if at else "Assumes", assumption
    if family.rule:
        yield "Add", "This line under `shards:` in the inventory, and run `swarmctl up`:"


def _families(report: Report) -> Section:
    sorts = [name for name in _SORTS if any(getattr(each, name) for each in report.families)]
    advised = any(each.advice != "none" for each in report.families)
    return Section(
        "Families of contended keys",
        ["pattern", ">keys", ">writes", *(f">{name}" for name in sorts), "advice" if advised else "worst"],
        [
            [
                each.pattern,
                each.keys,
                each.writes,
                *(getattr(each, name) for name in sorts),
                each.advice if advised else each.worst,
            ]
            for each in report.families
        ],
    )


def _gain(gain: Gain) -> Iterator[tuple[str, str]]:
    def spelt(rate: float) -> str:
        return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"

    now = f"{spelt(gain.rate)} writes a second, with its writers waiting {gain.waiting:.0%} of the time"
    expected = f"about {spelt(gain.expected_rate)} a second"
    if gain.measured_rate is None:
        yield "Gain", f"From {now}, to {expected}, if the servers have the CPU to spare."
    else:
        yield "Gain", f"From {now}, to a measured {spelt(gain.measured_rate)}; {expected} was expected."


def _before_and_after(conversion: Conversion) -> Iterator[tuple[str, str]]:
    def spelt(figures: Figures) -> str:
        collisions = f"{count(figures.conflicts, 'conflict')}, {count(figures.retries, 'retry', 'retries')}"
        return f"{collisions} and {count(figures.waits, 'wait')} in {count(figures.writes, 'write')}"

    yield "Before", f"{spelt(conversion.before)}."
    if conversion.time is None:
        yield "After", "No writes yet."
    else:
        yield "After", f"{spelt(conversion.after)}, since {moment(conversion.time)}."
