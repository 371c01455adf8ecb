"""A contention report in the terminal."""

import math
import textwrap
from collections.abc import Sequence

from rich.padding import Padding
from rich.text import Text

from swarmctl.cli.terminal import output
from swarmctl.cli.terminal.wording import safe, safe_lines
from swarmctl.cli.views import contention_text as text
from swarmctl.contention.findings import ContendedKey, ContentionReport, Family

_BARS = "▁▂▃▄▅▆▇█"
_PLAIN_BARS = "_.:-=+*#"


def show_report(report: ContentionReport) -> None:
    output.say(f"Contention in {safe(report.source)}", "bold")
    output.say(text.summary(report))
    show_answer(report)
    for doubt in report.doubts:
        output.say(f"\n{doubt}", "yellow")
    if report.contended:
        show_section(text.contended_table(report))
    elif report.writes or report.doubts:
        output.say(f"\n{text.all_clear(report)}.", "yellow" if report.doubts else "green")
    for found in text.explained(report):
        show_finding(found)
    for family in report.families:
        if family.reason:
            _show_advice(family.pattern, text.advice_label(family), list(text.family_explanation(family)))
            _show_code(family)
            if family.rule:
                _verbatim(Text(f"  {safe(family.rule)}", "bold"))
    show_conditions(report)
    for section in text.other_tables(report):
        show_section(section)
    if report.warnings:
        output.say()
    for warning in report.warnings:
        output.say(warning, "yellow")
    if worst := next((found for found in report.contended if found.sql), None):
        _show_sql(worst)


def show_answer(report: ContentionReport) -> None:
    if lines := list(text.answer(report)):
        output.say()
        _show_labelled(lines, "bold", indent=0)
    if command := text.first_command(report):
        _verbatim(Text(f"  {safe(command)}", "bold"))


def show_conditions(report: ContentionReport) -> None:
    for keys, lines in text.conditions(report):
        output.say(f"\nBefore you change {safe(keys)}", "bold cyan")
        _show_labelled(lines)


def show_section(section: text.Section) -> None:
    output.say(f"\n{section.title}", "bold cyan")
    table = output.table(section.headers, section.rows)
    # A long key wraps; a figure never does.
    for column, header in zip(table.columns, section.headers, strict=True):
        column.no_wrap = header not in ("key", "pattern", "worst", "advice")
    output.show(table)
    if section.note:
        output.say(section.note, "dim")


def show_finding(found: ContendedKey) -> None:
    trend = [] if found.trend == "unknown" else [("Trend", f"{sparkline(found.history)} {found.trend}")]
    _show_advice(found.key, text.advice_label(found), [*trend, *text.explanation(found)])
    _show_code(found)
    if found.command:
        _verbatim(Text.assemble(("  Run      ", "dim"), (safe(found.command), "bold")))


def _show_code(advised: ContendedKey | Family) -> None:
    for purpose, lines in advised.code.items():
        for number, line in enumerate(lines.split("\n")):
            label = "" if number else purpose.capitalize()
            _verbatim(Text.assemble((f"  {label:9}", "dim"), (safe(line), "bold")))
    if advised.code:
        _show_labelled(text.how_to_switch(advised))


def _show_advice(name: str, advice: str, lines: Sequence[tuple[str, str]]) -> None:
    output.say()
    style = "green" if advice in ("fine", "sharded") else "bold yellow"
    output.show(Text.assemble((safe(name), "bold"), ": ", (advice, style)))
    _show_labelled(lines)


def _show_labelled(lines: Sequence[tuple[str, str]], style: str = "dim", indent: int = 2) -> None:
    table = output.table(["", ""], [[output.styled(label.ljust(7), style), line] for label, line in lines])
    table.columns[0].no_wrap = True
    output.show(Padding(table, (0, 0, 0, indent), expand=False))


def sparkline(values: Sequence[float], width: int = 24) -> str:
    """Only nothing at all gets the lowest bar."""
    step = max(1, math.ceil(len(values) / width))
    sums = [sum(values[at : at + step]) for at in range(0, len(values), step)]
    bars = _BARS if output.console().encoding.startswith("utf") else _PLAIN_BARS
    highest = max(sums, default=0) or 1
    return "".join(bars[math.ceil(each / highest * (len(bars) - 1))] for each in sums)


def _show_sql(found: ContendedKey) -> None:
    for dialect, sql in (found.sql or {}).items():
        output.say(f"\n-- For {text.DIALECTS[dialect]}, on {found.shards} shards", "bold cyan")
        if dialect == "sqlite":
            for line in textwrap.wrap(text.SQLITE_NOTE, 76):
                _verbatim(Text(f"-- {line}", "dim"))
        _verbatim(Text(safe_lines(sql.rstrip())))


def _verbatim(line: Text) -> None:
    """Left for the terminal to wrap, so that it can be copied whole."""
    output.console().print(line, soft_wrap=True)
