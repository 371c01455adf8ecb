"""Applications' logs, in the envelopes that carry them."""

import json
import re
import shlex

import pytest

from swarmctl.model.errors import InvalidInput

ATTEMPTS = [
    {"key": 'say "hi"', "writer": f"agent-{n % 4}", "outcome": "retry" if n % 3 else "write", "timestamp": 1.8e9 + n}
    for n in range(30)
]
MESSAGES = [{"event": "worker started"}, *({**each, "event": "db attempt"} for each in ATTEMPTS)]


def logfmt(record):
    return " ".join(f"{name}={json.dumps(value)}" for name, value in record.items())


def request(attempts):
    logs = [{"message": ["started"], "level": "log"}, *({"message": ["attempt", each]} for each in attempts)]
    return json.dumps({"outcome": "ok", "logs": logs, "event": {"request": {"method": "POST"}}}, indent=2)


LOGS = {
    "structlog": map(json.dumps, MESSAGES),
    "logfmt": map(logfmt, MESSAGES),
    "journald": [*(json.dumps({"MESSAGE": json.dumps(each)}) for each in MESSAGES), '{"MESSAGE": [27, 91]}'],
    "docker": (json.dumps({"log": logfmt(each) + "\n", "stream": "stdout"}) for each in MESSAGES),
    "wrangler": (request(ATTEMPTS[at : at + 3]) for at in range(0, 33, 3)),
}
LOGS = {name: "\n".join(lines) for name, lines in LOGS.items()}


@pytest.mark.parametrize("form", LOGS)
def test_the_refusal_suggests_columns_that_read_the_log(report_on, form):
    with pytest.raises(InvalidInput) as refusal:
        report_on(LOGS[form])
    report = report_on(LOGS[form], columns=shlex.split(re.search("Try `(.*)`", str(refusal.value))[1])[1::2])
    [found] = report.contended
    assert (found.key, found.writes, found.retries, found.writers) == ('say "hi"', 10, 20, 4)
    assert (report.period.end - report.period.start, report.bad_line_count, report.doubts) == (29, 0, [])


def test_the_commonest_problem_is_named_and_not_the_first(report_on):
    with pytest.raises(InvalidInput, match="Line 3 and 29 more: the event 'db attempt'"):
        report_on("{oops\n" + LOGS["structlog"])


@pytest.mark.parametrize(
    ("item", "attempts"), [("logs[].message[]", 30), ("logs.*.message.1", 30), ("logs[1].message[-1]", 10)]
)
def test_a_path_may_name_one_item_of_an_array_or_all(report_on, item, attempts):
    report = report_on(LOGS["wrangler"], columns=[f"key={item}.key", f"event={item}.outcome"])
    assert report.writes + sum(found.retries for found in report.contended) == attempts


def test_a_name_with_dots_is_still_one_name(report_on):
    records = [{"db.row": "a", "span": {"db.result": "retry"}}]
    [found] = report_on(records, columns=["key=db.row", "event=span.db.result"]).contended
    assert (found.key, found.retries) == ("a", 1)
