"""Logs as people really save them read alike, and whatever can't be read is named."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
from collections import Counter
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from swarmctl.contention.imported import counting, records, source
from swarmctl.contention.imported.report import report_on_files
from swarmctl.model.errors import InvalidInput, LimitExceeded
from tests.contention.workload import START, attempts

RECORDS = attempts(key="tâches/done", writers=8, rate=30, seconds=1)
HEADER = "time,key,writer,event,duration_ms\n"
FUZZ = settings(max_examples=120, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))


def as_csv(records=RECORDS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_json(records=RECORDS):
    return "".join(json.dumps(record) + "\n" for record in records)


def changed(name, change):
    return [{**record, name: change(record[name])} for record in RECORDS]


def times(change):
    return changed("time", lambda text: change(datetime.fromisoformat(text)))


def with_decimal_commas(**dialect):
    return as_csv(changed("duration_ms", lambda ms: str(ms).replace(".", ",")), **dialect)


SAME = {
    "csv": as_csv(),
    "bom and crlf": "\ufeff" + as_csv().replace("\n", "\r\n"),
    "old mac line ends": as_json().replace("\n", "\r"),
    "utf-16 with tabs": as_csv(delimiter="\t").encode("utf-16"),
    "gzip": gzip.compress(as_json().encode()),
    "bzip2": bz2.compress(as_json().encode()),
    "xz": lzma.compress(as_csv().encode()),
    "json over several lines": "".join(json.dumps(record, indent=2) + "\n" for record in RECORDS),
    "two gzip members, two headers": b"".join(gzip.compress(as_csv(p).encode()) for p in (RECORDS[:9], RECORDS[9:])),
    "semicolons and decimal commas": "sep=;\n" + with_decimal_commas(delimiter=";"),
    "quoted decimal commas": with_decimal_commas(),
    "title rows": "Attempts, by key\nExported:,today\n,,,,\n" + as_csv() + ",,,,\n\n",
    "header in words": as_csv().replace(HEADER, "Timestamp, KEY ,Writer,Event,Duration (ms)\n"),
    "all quoted, no last line end": as_csv(quoting=csv.QUOTE_ALL).rstrip(),
    "spaces after commas": as_csv().replace(",", ", "),
    "a note of several lines": as_csv([{"note": 'said "no",\nthen left', **record} for record in RECORDS]),
    "a note that quotes postgresql": as_csv([{**record, "note": "ERROR:  deadlock detected"} for record in RECORDS]),
    "events in capitals": as_csv(changed("event", str.upper)),
    "units beside durations": as_csv(changed("duration_ms", "{} ms".format)),
    "epoch seconds": as_json(times(datetime.timestamp)),
    "epoch milliseconds": as_csv(times(lambda time: time.timestamp() * 1000)),
    "epoch nanoseconds": as_json(times(lambda time: round(time.timestamp() * 1e6) * 1000)),
    "another zone": as_csv(times(lambda time: time.astimezone(timezone(timedelta(hours=5.5))))),
    "no zone": as_csv(times(lambda time: time.replace(tzinfo=None))),
    "json names in capitals": as_json([{name.upper(): value for name, value in each.items()} for each in RECORDS]),
    "logfmt": "".join(" ".join(f'{name}="{value}"' for name, value in each.items()) + "\n" for each in RECORDS),
    "json array": json.dumps(RECORDS, indent=1),
    "json with blank lines": as_json().replace("\n", "\n\n"),
}


def essence(report):
    [found] = report.contended
    period = (round(report.period.start, 5), round(report.period.end, 5))
    return (found.key, found.writes, found.retries, found.writers, found.lost_seconds, found.predictions, period)


@pytest.mark.parametrize("block", [1000, 7])
@pytest.mark.parametrize("form", SAME)
def test_ordinary_files_read_the_same(report_on, monkeypatch, form, block):
    clean = report_on(RECORDS)
    monkeypatch.setattr(counting, "BLOCK", block)
    monkeypatch.setattr(records, "LINES_AT_ONCE", block)
    report = report_on(SAME[form])
    assert essence(report) == essence(clean)
    assert (report.bad_line_count, report.warnings) == (0, clean.warnings)


def test_counts_are_exact_across_files_in_any_order(tmp_path):
    records = RECORDS + attempts(key="cursor", writers=1, rate=2000, seconds=2)
    (tmp_path / "a.csv").write_text(as_csv(records[1::2]), encoding="utf-8")
    (tmp_path / "b.jsonl").write_text(as_json(records[::2][::-1]))
    report = report_on_files([str(tmp_path / "a.csv"), str(tmp_path / "b.jsonl")])
    counts = Counter((record["key"], record["event"]) for record in records)
    [found] = report.contended
    assert (found.writes, found.retries) == (counts[found.key, "write"], counts[found.key, "retry"])
    assert found.predicted_by == "replay"
    assert [(each.key, each.writes, each.writers, each.contended) for each in report.busiest] == [
        ("cursor", counts["cursor", "write"], 1, False),
        (found.key, found.writes, 8, True),
    ]


def test_bad_csv_lines_are_named_and_cost_no_others(report_on):
    good = f"{START},k,w,write,1\n"
    bad = {
        3: (f'{START},"k,w,write,1\n', "quotes"),
        5: ("yesterday,k,w,write,1\n", "'yesterday'"),
        7: (f"{START},,w,write,1\n", "no key"),
        9: (f"{START},k,w,wrote,1\n", "'wrote'"),
        11: (f"{START},k,w,write,-4\n", "'-4'"),
        13: (f"{START},k\n", "5 columns"),
        15: (f"{START},k,w,write,1,5\n", "5 columns"),
        17: (f'{START},k,w,write,"1,234"\n', "'1,234'"),
    }
    report = report_on(HEADER + good + "".join(line + good for line, _ in bad.values()))
    assert (report.writes, report.bad_line_count) == (len(bad) + 1, len(bad))
    assert [each.line for each in report.bad_lines] == list(bad)
    assert all(bad[each.line][1] in each.problem for each in report.bad_lines)


def test_bad_json_lines_are_named_and_cost_no_others(report_on):
    bad = ['{"key": "k"', "[1]", '{"key": ["k"]}', '{"event": "retry"}', "[" * 100_000, '{"key": "k", "time": {}}']
    report = report_on("".join(f'{{"key": "k"}}\n{line}\n' for line in bad))
    assert report.writes == len(bad)
    assert [each.line for each in report.bad_lines] == [2, 4, 6, 8, 10, 12]


def test_all_bad_lines_are_counted_though_only_the_first_are_named(report_on):
    report = report_on('{"key": "k"}\n' + "oops\n" * 50_000)
    assert (report.bad_line_count, len(report.bad_lines)) == (50_000, 100)


def test_a_gzip_file_that_is_cut_short_keeps_what_it_holds(report_on):
    report = report_on(gzip.compress(as_json().encode())[:-200])
    assert report.writes > 100
    assert any("cut short" in doubt for doubt in report.doubts)


def test_with_only_keys_it_ranks_and_says_what_it_cannot_tell(report_on):
    report = report_on("key\na\nb\na\n")
    assert [(each.key, each.writes, each.writers) for each in report.busiest] == [("a", 2, None), ("b", 1, None)]
    assert (report.contended, report.period) == ([], None)
    assert [re.search(r"no (\w+)", each)[1] for each in (*report.doubts, *report.warnings)] == [
        "event",
        "time",
        "writer",
        "duration_ms",
    ]


def test_other_names_and_words_can_be_mapped(report_on):
    records = [{"row": {"id": 7}, "op": op, "time": "junk"} for op in ("2a", "2a", "28", "409")]
    report = report_on(
        records, columns=["key=row.id", "event=op", "time="], events=["2a=write", "28=ignore", "409=retry"]
    )
    assert [(each.key, each.writes, each.retries) for each in report.contended] == [("7", 2, 1)]
    assert any("--event: 1 " in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("content", "doubt"),
    [
        (as_json().replace('"retry"', '"retried"'), "the event 'retried' is unknown"),
        (as_json().replace('"event"', '"status"'), "no event column.*--column event=status"),
        (as_json(changed("event", lambda _: "")), "event column is empty"),
        (as_json([each for each in RECORDS if each["event"] == "retry"]), "no successful write"),
        (gzip.compress(as_json().encode())[:-200], "cut short"),
        ("", "no attempt"),
        (HEADER, "no attempt"),
    ],
    ids=["misspelt", "no column", "empty column", "only failures", "cut short", "empty", "only a header"],
)
def test_a_check_that_cannot_tell_does_not_pass(report_on, content, doubt):
    with pytest.raises(InvalidInput, match=doubt):
        report_on(content).exceeds(100)


def test_a_torn_last_line_does_not_fail_a_check(report_on):
    report = report_on(as_json()[:-20])
    assert (report.bad_line_count, report.exceeds(100), report.exceeds(0.01)) == (1, False, True)


def test_since_leaves_out_older_lines_and_says_so(report_on):
    report = report_on([{"key": "k", "time": START + second} for second in range(10)], since=START + 7)
    assert (report.writes, report.period.start) == (3, START + 7)
    assert any("--since: 7 " in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("time,lbn\n1,2\n", {}, "no column 'key'.*'lbn'.*--column key=NAME"),
        ('{"id": 1}\n', {}, "no column 'key'.*'id'"),
        ('10.0.0.1 - - [02/Mar/2026:09:22:01 +0000] "PUT /k HTTP/1.1" 409 5\n', {}, "no format.*logfmt"),
        ("2026-03-02 09:22:01,679 WARNING retrying k\n", {}, "no format.*logfmt"),
        (bytes(range(256)), {}, "no format"),
        ("key\nk\n", {"columns": ["writer=who"]}, "no column 'who'"),
        ("key\nk\n", {"columns": ["kye=k"]}, "one of time, key"),
        ("key\nk\n", {"columns": ["key"]}, "has no '='"),
        ("key\nk\n", {"events": ["ok=fine"]}, "one of write, retry"),
        ("key,time\nk,01/02/2024\n", {}, "Line 2: the time '01/02/2024'.*--time-format"),
        (b"PK\x03\x04" + bytes(40), {}, "save it as CSV"),
        ('[{"key": "k"},', {}, "JSON array"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cure(report_on, content, options, message):
    with pytest.raises(InvalidInput, match=message):
        report_on(content, **options)


def test_an_endless_line_is_refused(report_on):
    with pytest.raises(LimitExceeded, match="one record a line"):
        report_on(b"x" * (source.MAX_LINE + 1))


@FUZZ
@given(st.sampled_from([as_csv(RECORDS[:60]), as_json(RECORDS[:60])]), st.data())
def test_no_damage_to_a_file_causes_a_crash(report_on, text, data):
    content = bytearray(text.encode())
    splinters = st.binary(max_size=6) | st.sampled_from([b'"', b"\n", b",", b"\0", b"e999", b"-", b"[", b"\\ud800"])
    for _ in range(data.draw(st.integers(1, 6))):
        at = data.draw(st.integers(0, len(content)))
        content[at : at + data.draw(st.integers(0, 30))] = data.draw(splinters)
    try:
        report = report_on(bytes(content), with_rivals=True)
    except InvalidInput:
        return
    json.dumps([vars(found) for found in report.contended], default=vars, allow_nan=False)
    assert report.writes <= 66


ANYTHING = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.lists(st.none())
RECORD = st.fixed_dictionaries(
    {"key": st.just("k") | ANYTHING},
    optional={
        "time": st.floats(START, START + 1) | ANYTHING,
        "writer": st.sampled_from("abc") | ANYTHING,
        "event": st.sampled_from(["write", "retry", "conflict", "busy"]),
        "duration_ms": st.floats(0, 500) | ANYTHING,
    },
)


@FUZZ
@given(st.lists(RECORD, max_size=30))
def test_every_line_is_either_counted_or_named(report_on, records):
    report = report_on([{"key": "k"}, *records], top=100, with_rivals=True)
    collisions = sum(found.retries + found.conflicts + found.busy for found in report.contended)
    others = sum(record["key"] is None and "event" not in record for record in records)
    assert report.writes + collisions + report.bad_line_count + others == len(records) + 1
