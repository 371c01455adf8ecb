"""A real PostgreSQL of our own, on a Unix socket, which writes its log in every format at once."""

import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from glob import glob
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

USER = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
PREFIX = "%m [%p] "


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self.folder = programs, Path(folder)
        self._environment = {"PGDATA": f"{folder}/data", "PGHOST": folder, "PGUSER": "test", "PGDATABASE": "postgres"}
        self.formats = {"stderr": "log", "csvlog": "csv", "jsonlog": "json"}
        self._read = dict.fromkeys(self.formats, 0)

    def start(self, program, *arguments, **settings):
        options = " ".join(f"-c {name}={value}" for name, value in settings.items())
        return subprocess.Popen(
            [self._programs / program, *arguments],
            user=USER,
            cwd=self.folder,
            env={**self._environment, "PGOPTIONS": options, "PGCLIENTENCODING": "UTF8"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )

    def run(self, program, *arguments, script=""):
        with self.start(program, *arguments) as process:
            printed = process.communicate(script)[0]
        assert process.returncode == 0, printed
        return printed

    def psql(self, script):
        return self.run(
            "psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-c", "SET client_min_messages = error", "-f-", script=script
        ).split()

    def use_prefix(self, prefix):
        self.psql(f"ALTER SYSTEM SET log_line_prefix = '{prefix}'; SELECT pg_reload_conf();")
        wait_for(lambda: self.psql("SHOW log_line_prefix") == prefix.split(), "the new prefix")

    def unread(self, form):
        path = self.folder / "data" / "log" / f"server.{self.formats[form]}"
        return path.read_bytes()[self._read[form] :] if path.exists() else b""

    def take_logs(self):
        """What was logged since the last call, by format."""
        mark = uuid.uuid4().hex
        self.psql(f"SET log_error_verbosity = terse; DO $$BEGIN RAISE LOG '{mark}'; END$$")
        logs = {}
        for form in self.formats:
            wait_for(lambda form=form: mark.encode() in (text := self.unread(form)) and text.endswith(b"\n"), "the log")
            logs[form] = self.unread(form)
            self._read[form] += len(logs[form])
        return logs


@contextmanager
def running_postgres():
    found = sorted(glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
    if not found[-1]:
        pytest.skip("PostgreSQL is not installed")
    with tempfile.TemporaryDirectory() as folder:
        if USER:
            shutil.chown(folder, USER)
        server = Postgres(Path(found[-1]).resolve().parent, folder)
        server.run("initdb", "--no-sync", "--auth=trust", "--username=test", "--encoding=UTF8", "--no-locale")
        if int((server.folder / "data" / "PG_VERSION").read_text()) < 15:
            del server.formats["jsonlog"]
        logging = f"-c logging_collector=on -c log_filename=server.log -c log_destination={','.join(server.formats)}"
        server.run("pg_ctl", "start", "--wait", "--log=log", f"--options=-k {folder} -c listen_addresses= -F {logging}")
        try:
            yield server
        finally:
            server.run("pg_ctl", "stop", "--wait", "--mode=immediate")
