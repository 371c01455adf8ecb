"""`contention-report --from`, with no swarm anywhere."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from html.parser import HTMLParser

import pytest

from tests.contention.workload import attempts

MARKUP = '<script>document.body.remove()</script><img src=x onerror="alert(1)">[red]\x1b[2J'


def as_text(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log.jsonl").write_text(as_text(attempts(seconds=3)))
    return "log.jsonl"


def test_files_and_stdin_are_read_together_and_bad_lines_are_named(cli, log):
    alone = cli("contention-report", "--from", log, "--json").json["contended"][0]
    assert {"key", "writes", "writers", "conflicts", "retries", "advice", "predictions"} <= alone.keys()
    assert alone["predictions"][0].keys() == {"shards", "retries_per_write", "low", "high"}
    extra = '{"key": "tasks/done", "event": "retry"}\noops\n'
    both = cli("contention-report", "--from", log, "-", "--json", input=extra)
    assert both.json["contended"][0]["retries"] == alone["retries"] + 1
    assert "stdin, line 2: it is not a JSON object" in both.stderr


def test_a_key_written_once_is_not_called_busy(cli):
    records = [{"key": key, "writer": "a", "event": "write"} for key in ["often"] * 10 + ["only-once"]]
    text = cli("contention-report", "--from", "-", input=as_text(records)).stdout
    assert "often" in text and "only-once" not in text
    assert "only-once" not in cli("contention-report", "--from", "-", input=as_text(records[-1:])).stdout


def test_the_sql_can_be_copied_from_a_narrow_terminal(cli, log):
    text = cli("contention-report", "--from", log, env={"COLUMNS": "60"}).stdout
    script = text[text.index("-- For SQLite") : text.index("-- For PostgreSQL")]
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(script)
        assert db.execute("SELECT name, value FROM counter_shards").fetchall() == [("tasks/done", 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--from", "absent.csv"], "Can't read absent.csv"),
        (["--from", "log.jsonl", "--column", "event=", "--fail-above", "0.2"], "can't tell"),
        (["log.jsonl"], "pass --from FILE"),
        (["--from", "log.jsonl", "--since", "7"], "no duration"),
        (["--from", "log.jsonl", "--fail-above", "lots"], "no rate"),
        (["--from", "log.jsonl", "--html", "log.jsonl"], "would overwrite"),
        (["--from", "log.jsonl", "--html", "absent/page.html"], "folder that exists"),
    ],
)
def test_mistakes_are_refused_with_the_cure(cli, log, arguments, message):
    assert message in cli("contention-report", *arguments, status=2).stderr


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_markup_in_keys_and_writers_stays_text_in_the_terminal_and_the_page(cli, tmp_path):
    records = [{**each, "writer": f'"><b>{each["writer"]}'} for each in attempts(key=MARKUP, seconds=3)]
    text = cli("contention-report", "--from", "-", "--html", "page.html", input=as_text(records)).stdout
    shown = MARKUP.replace("\x1b", "\\x1b")
    assert shown in text
    assert "\x1b" not in text

    page = Page(as_rendered(tmp_path / "page.html"))
    for expected in (shown, '"><b>agent-1', "Collisions over time", "Who collides with whom", "16 shards"):
        assert expected in page.text
    assert not page.tags & {"script", "img", "b", "link"}
    assert not page.attributes & {"src", "href", "onerror"}


def as_rendered(path):
    """What a browser makes of the page, where there is one to ask."""
    if not (browser := shutil.which("chromium")):
        return path.read_text()
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, *flags.split(), *as_root, f"--user-data-dir={path.parent}/profile", "--dump-dom", path.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
