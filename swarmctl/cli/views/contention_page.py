"""A contention report as one HTML page, with no script and nothing to fetch."""

import math
import re
from collections import Counter

import jinja2
from markupsafe import Markup

from swarmctl.cli.terminal.wording import duration, moment, names, natural, safe
from swarmctl.cli.views import contention_text as text
from swarmctl.contention.findings import ContentionReport

MAX_WRITERS = 50
"""In the matrix: those with the most collisions."""


def render_page(report: ContentionReport) -> str:
    involved: Counter[str] = Counter()
    for pair, amount in report.rivals.items():
        involved.update(dict.fromkeys(pair, math.ceil(amount)))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("swarmctl.cli", "views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        # Escaping leaves control characters and the marks that reorder text. A macro's output is Markup, not str.
        finalize=lambda value: safe(value) if type(value) is str else value,
    )
    templates.filters["prose"] = _prose
    writers = sorted((writer for writer, _ in involved.most_common(MAX_WRITERS)), key=natural)
    return templates.get_template("contention_page.html").render(
        report=report, writers=writers, involved=len(involved), text=text, duration=duration, moment=moment, names=names
    )


def _prose(sentence: str) -> Markup:
    """Sets what stands between backticks as code. All of it is escaped."""
    parts = re.split(r"`([^`]+)`", safe(sentence))
    return Markup().join(Markup("<code>{}</code>").format(it) if at % 2 else it for at, it in enumerate(parts))
