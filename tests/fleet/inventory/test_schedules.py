"""Schedules as they are written, and the times that they stand for."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from swarmctl.fleet.inventory.document import parse_document
from swarmctl.fleet.inventory.reader import inventory_from
from swarmctl.model.errors import InvalidInput

HEAD = "name: a\nservers: {s: local}\nagents: {count: 1}\nschedules:\n"


def read(*items):
    text = HEAD + "".join(f"- {{queue: q, {item}}}\n" for item in items)
    return inventory_from(parse_document(text, "swarm.yaml"), Path("swarm.yaml")).schedules


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def fired(schedule, start, hours):
    """In UTC, by a proposer that looks once a minute."""
    last, times = at(start), []
    for minute in range(1, 60 * hours):
        for last in schedule.due(last, at(start) + 60 * minute + 0.5):  # noqa: B020
            times.append(schedule.task_id(last)[8:16])
    return times


def test_a_time_that_summer_time_skips_or_repeats_fires_once():
    (nightly,) = read('cron: "30 1 * * *", timezone: europe/lisbon')
    assert fired(nightly, "2027-03-27T00:00", 72) == ["27T01:30", "28T01:00", "29T00:30"]
    assert fired(nightly, "2027-10-30T00:00", 72) == ["30T00:30", "31T00:30", "01T01:30"]
    assert nightly.after(at("2027-10-31T01:10")) == at("2027-11-01T01:30"), "added in the repeated hour"
    (hourly,) = read('cron: "30 * * * *", timezone: Europe/Lisbon')
    assert fired(hourly, "2027-10-31T00:00", 3) == ["31T00:30", "31T01:30", "31T02:30"]


@pytest.mark.parametrize("times", ['cron: "*/15 * * * *"', "every: 15m"])
def test_after_an_outage_only_the_latest_time_is_due(times):
    (schedule,) = read(times)
    assert schedule.due(at("2020-01-01T00:00"), at("2027-05-01T10:29")) == [at("2027-05-01T10:15")]
    assert schedule.due(at("2027-05-01T10:15"), at("2027-05-01T10:29")) == []


def test_a_value_is_read_as_json_would_and_changing_it_keeps_the_schedule():
    (schedule,) = read('every: 1m, value: {n: 1, f: -1.5, t: true, x: ~, texts: [no, 010, "1", 1:30, é]}')
    assert json.loads(schedule.value) == {
        "n": 1,
        "f": -1.5,
        "t": True,
        "x": None,
        "texts": ["no", "010", "1", "1:30", "é"],
    }
    assert len({each.id for each in read("every: 60s", "every: 1m, value: 2")} - {schedule.id}) == 1


@pytest.mark.parametrize(
    ("item", "problem"),
    [
        ("value: 1", "either `cron`"),
        ('every: 1m, cron: "* * * * *"', "either `cron`"),
        ("every: 1m, timezone: UTC", "does nothing without cron"),
        ("every: 1500ms", "whole number of seconds"),
        ('cron: "0 0 3 * * *"', "Give the minute, hour"),
        ('cron: "0 25 * * *"', "bad hour"),
        ('cron: "0 0 30 2 *"', "bad day-of-month"),
        ('cron: "0 0 */20 * 1#2"', "never comes"),
        ('cron: "0 3 * * *", timezone: Lisbon', "Did you mean Europe/Lisbon"),
        ('cron: "0 3 * * *", timezone: ../../etc/passwd', "such as Europe/Lisbon"),
        ("every: 1m, value: &v [*v]", "holds itself"),
        ("every: 1m, value: 99999999999999999999999", r"schedules\[0\].value"),
        (f"every: 1m, value: [&v {'x' * 9000}, *v]", "takes over"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_schedule_is_refused_with_its_line(item, problem):
    with pytest.raises(InvalidInput, match=f"line 5: .*{problem}"):
        read(item)
