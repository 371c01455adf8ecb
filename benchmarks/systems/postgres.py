"""PG3: PostgreSQL with two synchronous standbys, through asyncpg."""

import os
import pwd
import secrets
import shutil
import signal
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.failures import Missing
from benchmarks.load import WRITERS
from benchmarks.processes import Daemons, free_ports, library, run, timed, until
from benchmarks.session import Session
from benchmarks.usage import with_children

NODES = ("primary", "standby1", "standby2")
_SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "fsync": "on",
    "synchronous_commit": "on",
    "synchronous_standby_names": "FIRST 2 (standby1, standby2)",
}
_SCHEMA = f"""
CREATE TABLE counter (shard int PRIMARY KEY, total bigint NOT NULL);
INSERT INTO counter SELECT generate_series(0, {WRITERS - 1}), 0;
CREATE TABLE pairs (key text PRIMARY KEY, value bytea NOT NULL);
CREATE TABLE tasks (
    id bigserial PRIMARY KEY, value bytea NOT NULL, priority int NOT NULL DEFAULT 0, attempts int NOT NULL DEFAULT 0,
    held_until timestamptz
);
CREATE INDEX ready ON tasks (priority DESC, id) WHERE held_until IS NULL;
"""
_INCR = "UPDATE counter SET total = total + 1 WHERE shard = $1"
_PUT = "INSERT INTO pairs VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET value = excluded.value"
_TAKE = """
UPDATE tasks SET held_until = now() + interval '30 s', attempts = attempts + 1
WHERE id = (SELECT id FROM tasks WHERE held_until IS NULL ORDER BY priority DESC, id LIMIT 1 FOR UPDATE SKIP LOCKED)
RETURNING id, value
"""
_PASSWORD = secrets.token_hex()


def programs() -> Path:
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    if debian := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        return debian[-1].parent
    raise Missing("PostgreSQL's initdb is not on the PATH. On Debian: `apt install postgresql`.")


@asynccontextmanager
async def postgres(session: Session, shards: int = 1) -> AsyncIterator["Postgres"]:
    asyncpg, template = library("asyncpg"), _template(session)
    async with AsyncExitStack() as exits:
        folder = _hand_over(exits.enter_context(session.scratch()))
        daemons = exits.enter_context(Daemons(folder, stop=signal.SIGQUIT))
        ports = free_ports(folder, len(NODES))
        for node, port in zip(NODES, ports, strict=True):
            _start(daemons, template, folder / node, port, ports[0])

        async def connect(port: int) -> Any:
            dial = partial(asyncpg.connect, host="127.0.0.1", port=port, user="postgres", password=_PASSWORD, ssl=False)
            connection = await daemons.until(partial(dial, database="postgres"), "PostgreSQL", asyncpg.PostgresError)
            exits.callback(connection.terminate)
            return connection

        nodes = [await connect(port) for port in ports]
        in_step = "SELECT count(*) = 2 FROM pg_stat_replication WHERE sync_state = 'sync'"
        await daemons.until(partial(nodes[0].fetchval, in_step), "two synchronous standbys")
        await nodes[0].execute(_SCHEMA)
        yield Postgres(daemons, nodes, [await connect(ports[0]) for _ in range(WRITERS)], shards, ports[0])


class Postgres:
    """asyncpg prepares each statement once for a connection."""

    def __init__(self, daemons: Daemons, nodes: Sequence[Any], writers: Sequence[Any], shards: int, port: int) -> None:
        self.primary, self._port = nodes[0], port
        self._daemons, self._nodes, self._writers, self._shards = daemons, nodes, writers, shards

    @property
    def pids(self) -> list[int]:
        return with_children(self._daemons.pids)

    @property
    def address(self) -> str:
        """The primary's, for libpq."""
        return f"host=127.0.0.1 port={self._port} user=postgres password={_PASSWORD} sslmode=disable"

    def timed(self, program: str, *arguments: str) -> float:
        """One of PostgreSQL's own clients, from start to exit, in milliseconds."""
        login = {"PGHOST": "127.0.0.1", "PGPORT": str(self._port), "PGUSER": "postgres", "PGPASSWORD": _PASSWORD}
        return timed(programs() / program, *arguments, env=os.environ | login)[0]

    def incr(self, writer: int) -> Awaitable[object]:
        return self._writers[writer].execute(_INCR, writer % self._shards)

    async def update(self, writer: int, row: int = 0) -> None:
        async with (connection := self._writers[writer]).transaction():
            total = await connection.fetchval("SELECT total FROM counter WHERE shard = $1 FOR UPDATE", row)
            await connection.execute("UPDATE counter SET total = $1 WHERE shard = $2", total + 1, row)

    def update_own(self, writer: int) -> Awaitable[None]:
        return self.update(writer, writer)

    async def own_totals(self) -> dict[str, int]:
        return dict(await self._nodes[-1].fetch("SELECT shard::text, total FROM counter"))

    def adjust(self, writer: int, bound: int) -> Awaitable[int]:
        guarded = "UPDATE counter SET total = total + 1 WHERE shard = 0 AND total < $1 RETURNING total"
        return self._writers[writer].fetchval(guarded, bound)

    async def transfer(self, writer: int, source: int, target: int) -> None:
        """The counter's rows are the accounts. Both are locked in one statement, in order, so there is no deadlock."""
        lock = "SELECT shard, total FROM counter WHERE shard IN ($1, $2) ORDER BY shard FOR UPDATE"
        async with (connection := self._writers[writer]).transaction():
            held = dict(await connection.fetch(lock, source, target))
            changes = [(held[source] - 1, source), (held[target] + 1, target)]
            await connection.executemany("UPDATE counter SET total = $1 WHERE shard = $2", changes)

    async def balances(self, accounts: int) -> list[int]:
        rows = await self._nodes[-1].fetch("SELECT total FROM counter WHERE shard < $1 ORDER BY shard", accounts)
        return [row["total"] for row in rows]

    def put(self, writer: int, key: str, value: bytes) -> Awaitable[object]:
        return self._writers[writer].execute(_PUT, key, value)

    def get(self, writer: int, key: str) -> Awaitable[bytes]:
        return self._writers[writer].fetchval("SELECT value FROM pairs WHERE key = $1", key)

    def incr_many(self, writer: int, count: int) -> Awaitable[object]:
        return self._writers[writer].executemany(_INCR, [(writer % self._shards,)] * count)

    def put_many(self, writer: int, pairs: Sequence[tuple[str, bytes]]) -> Awaitable[object]:
        return self._writers[writer].executemany(_PUT, pairs)

    async def fill_queue(self, values: Sequence[bytes]) -> None:
        await self._nodes[0].copy_records_to_table("tasks", records=[(each,) for each in values], columns=["value"])
        await self._nodes[0].execute("ANALYZE tasks")

    async def put_tasks(self, values: Sequence[bytes]) -> None:
        await self._nodes[0].executemany("INSERT INTO tasks (value) VALUES ($1)", [(each,) for each in values])

    async def take_and_finish(self, worker: int) -> object:
        """Two commits, so that the lease is durable before the work starts."""
        if task := await self._writers[worker].fetchrow(_TAKE):
            await self._writers[worker].execute("DELETE FROM tasks WHERE id = $1", task["id"])
        return task and task["id"]

    async def tasks_left(self) -> int:
        return max((await self._on_each("SELECT count(*) FROM tasks")).values())

    async def settle(self) -> None:
        written = await self._nodes[0].fetchval("SELECT pg_current_wal_flush_lsn()")
        for standby in self._nodes[1:]:
            await until(partial(standby.fetchval, "SELECT pg_last_wal_replay_lsn() >= $1", written), "a standby")

    async def counter_by_copy(self) -> dict[str, int]:
        return await self._on_each("SELECT sum(total) FROM counter")

    async def keys_by_copy(self) -> dict[str, int]:
        return await self._on_each("SELECT count(*) FROM pairs")

    async def _on_each(self, query: str) -> dict[str, int]:
        return {name: int(await node.fetchval(query)) for name, node in zip(NODES, self._nodes, strict=True)}


def _template(session: Session) -> Path:
    """A stopped cluster, made once. Copies of it can follow each other, which saves a base backup."""
    data = session.folder / "postgres" / "data"
    if not data.exists():
        initdb = programs() / "initdb"
        data.parent.mkdir(mode=0o700, exist_ok=True)
        password = _hand_over(data.parent) / "password"
        password.write_text(_PASSWORD)
        options = ("--username=postgres", "--auth=password", f"--pwfile={_hand_over(password)}", "--locale=C", "-EUTF8")
        run(initdb, *options, data, cwd=data.parent, **_account())
    return data


def _start(daemons: Daemons, template: Path, data: Path, port: int, primary_port: int) -> None:
    run("cp", "-a", template, data)
    settings = _SETTINGS | {"port": port, "cluster_name": data.name}
    if port != primary_port:
        (data / "standby.signal").touch()
        _hand_over(data / "standby.signal")
        settings["primary_conninfo"] = f"host=127.0.0.1 port={primary_port} user=postgres password={_PASSWORD}"
        settings["wal_retrieve_retry_interval"] = "100ms"
    with (data / "postgresql.conf").open("a") as file:
        file.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
    run("sync", "--file-system", data)  # or the copy would be written out during the sample
    daemons.start(programs() / "postgres", "-D", data, **_account())


def _account() -> dict[str, Any]:
    """PostgreSQL refuses to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _hand_over(path: Path) -> Path:
    if account := _account():
        os.chown(path, account["user"], account["group"])
    return path
