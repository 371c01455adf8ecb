"""The inventory's `schedules` section."""

from __future__ import annotations

import json
import re
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b

from swarmctl.fleet.inventory.document import Field
from swarmctl.fleet.inventory.durations import format_duration
from swarmctl.model.encoding.json_values import from_json
from swarmctl.model.encoding.values import encode
from swarmctl.model.errors import InvalidInput
from swarmctl.model.keys.tasks import check_name
from swarmctl.model.swarm.schedules import Schedule

MAX_SCHEDULES = 100
MAX_VALUE_CHARACTERS = 16 * 1024
_DEEPEST = 32
_YEAR = 365 * 86400
_JSON_SCALAR = r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?"


def read_schedules(section: Field) -> tuple[Schedule, ...]:
    if len(items := section.items()) > MAX_SCHEDULES:
        raise section.refuse(f"schedules may hold {MAX_SCHEDULES} at most. Have one task put the others.")
    schedules, alike = [], Counter[tuple[object, ...]]()
    for schedule in map(_schedule, items):
        alike[times := (schedule.queue, schedule.every, schedule.cron, schedule.timezone)] += 1
        name = blake2b(json.dumps([*times, alike[times]]).encode(), digest_size=4).hexdigest()
        schedules.append(replace(schedule, id=name))
    return tuple(sorted(schedules, key=lambda schedule: schedule.id))


def describe_times(schedule: Schedule) -> str:
    return f"{schedule.cron} in {schedule.timezone}" if schedule.cron else f"every {format_duration(schedule.every)}"


def _schedule(item: Field) -> Schedule:
    fields = item.fields("cron", "timezone", "every", "value", "priority", "max_attempts", required=("queue",))
    if ("cron" in fields) == ("every" in fields):
        raise item.refuse(f'{item.name} needs either `cron`, as in "0 3 * * *", or `every`, as in 15m.')
    if "timezone" in fields and "every" in fields:
        raise fields["timezone"].refuse("timezone does nothing without cron. Use that, or remove this.")
    queue = fields["queue"].text()
    try:
        check_name(queue)
    except InvalidInput as error:
        raise fields["queue"].refuse(str(error)) from None
    schedule = Schedule(
        "",
        queue,
        _value(fields["value"]) if "value" in fields else "null",
        priority=_priority(fields["priority"]) if "priority" in fields else Schedule.priority,
        max_attempts=fields["max_attempts"].integer(1, 10**6) if "max_attempts" in fields else Schedule.max_attempts,
    )
    if "every" in fields:
        if (every := fields["every"].duration(1, _YEAR)) % 1:
            raise fields["every"].refuse(f"{fields['every'].name} must be a whole number of seconds.")
        return replace(schedule, every=int(every))
    return _with_cron(_in_zone(schedule, fields["timezone"]) if "timezone" in fields else schedule, fields["cron"])


def _priority(field: Field) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,15}", text := field.text().strip()):
        raise field.refuse(f"{field.name} must be a whole number, not {text[:40]!r}. The highest goes first.")
    return int(text)


def _with_cron(schedule: Schedule, field: Field) -> Schedule:
    from cronsim import CronSimError

    schedule, now = replace(schedule, cron=" ".join(parts := field.text().split())), time.time()
    form = 'Give the minute, hour, day of the month, month and day of the week, as in "0 3 * * *".'
    if len(parts) != 5 or len(schedule.cron) > 500 or not schedule.cron.isascii():
        raise field.refuse(f"{field.name} can't be {schedule.cron[:40]!r}. {form}")
    try:
        first = schedule.after(now)
    except CronSimError as error:
        raise field.refuse(f"{field.name} has a {str(error).lower()}. {form}") from None
    if first > now + 50 * _YEAR:
        raise field.refuse(f"{field.name} names a day that never comes. {form}")
    return schedule


def _in_zone(schedule: Schedule, field: Field) -> Schedule:
    """From the package, and not the system, so that operators' machines agree."""
    from difflib import get_close_matches
    from importlib.resources import files

    known = {name.lower(): name for name in (files("tzdata") / "zones").read_text().split()}
    if (name := known.get((text := field.text().strip()).lower())) is None:
        cities = [each for each in known.values() if each.lower().endswith(f"/{text.lower()}")]
        close = cities or [known[each] for each in get_close_matches(text.lower()[:100], known, n=1, cutoff=0.8)]
        cure = f"Did you mean {close[0]}?" if close else "Give one such as Europe/Lisbon or UTC."
        raise field.refuse(f"{field.name} names no time zone: {text[:40]!r}. {cure}")
    rules = b"" if name == "UTC" else (files("tzdata") / "zoneinfo" / name).read_bytes()
    return replace(schedule, timezone=name, zone_rules=b64encode(rules).decode())


def _value(field: Field) -> str:
    """As JSON. It is measured as it is written out, since a few aliases can stand for a huge value, or hold itself."""
    text = ""
    for piece in _pieces(field, 0):
        if len(text := text + piece) > MAX_VALUE_CHARACTERS:
            raise field.refuse(
                f"{field.name} takes over {MAX_VALUE_CHARACTERS:,} characters. Put the data under a key."
            )
    try:
        encode(from_json(text))
    except InvalidInput as error:
        raise field.refuse(f"{field.name}: {error}") from None
    return text


def _pieces(field: Field, depth: int) -> Iterator[str]:
    """Only what JSON would read as a number, true, false or null is one. So `no`, `010` and `1:30` stay text."""
    if depth > _DEEPEST:
        raise field.refuse(f"this value is nested over {_DEEPEST} deep, or holds itself.")
    if field.is_empty:
        yield "null"
    elif field.is_text:
        is_literal = not field.is_quoted and re.fullmatch(_JSON_SCALAR, field.text(), re.IGNORECASE)
        yield field.text().lower() if is_literal else json.dumps(field.text(), ensure_ascii=False)
    elif field.is_list:
        yield "["
        for number, item in enumerate(field.items()):
            yield ", " * bool(number)
            yield from _pieces(item, depth + 1)
        yield "]"
    else:
        yield "{"
        for number, (name, item) in enumerate(field.entries().items()):
            yield f"{', ' * bool(number)}{json.dumps(name, ensure_ascii=False)}: "
            yield from _pieces(item, depth + 1)
        yield "}"
