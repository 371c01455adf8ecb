"""Every measure, by the name that chooses it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.measures import (
    bulk,
    commands,
    gossip,
    growth,
    history,
    interfaces,
    lab,
    langgraph,
    large_keys,
    queue_failover,
    queues,
    reads,
    refill,
    simulated,
    slow_disk,
    transactions,
    writes,
)
from benchmarks.results import Row
from benchmarks.session import Session


@dataclass(frozen=True)
class Measure:
    name: str
    group: str
    """Its table."""
    take: Callable[[Session], Awaitable[list[Row]]]
    summary: str


MEASURES = (
    Measure("counter", "peers", writes.hot_counter, "one hot counter, against PostgreSQL, Valkey and etcd"),
    Measure("update", "peers", writes.hot_update, "one hot `update`, against SELECT FOR UPDATE and etcd's swap"),
    Measure("adjust", "peers", transactions.hot_adjust, "one hot `adjust`, against a guarded UPDATE … RETURNING"),
    Measure("transfers", "peers", transactions.transfers, "transactions among 10 accounts, against SELECT FOR UPDATE"),
    Measure("alone", "peers", writes.lone_update, "an uncontended `update`, against PostgreSQL and a plain write"),
    Measure("get", "peers", reads.get, "reading a 200-byte value, against PostgreSQL"),
    Measure("fsync", "peers", slow_disk.slow_disk, "writes and reads with a 2 ms fsync, against PostgreSQL"),
    Measure("distinct", "peers", writes.distinct_values, "distinct 200-byte values, against PostgreSQL and etcd"),
    Measure("queue", "peers", queues.take_and_finish, "taking and finishing tasks, against SKIP LOCKED"),
    Measure("worker", "peers", queues.one_worker, "one agent taking and finishing a task, against SKIP LOCKED"),
    Measure("put_many", "peers", queues.put_many, "putting 100,000 tasks, against PostgreSQL's batched insert"),
    Measure("paced", "peers", writes.paced, "latency and CPU at 500 writes a second, against PostgreSQL"),
    Measure("spread", "peers", gossip.spread, "the time for a write to reach all 50, against Serf"),
    Measure("idle", "peers", gossip.idle, "CPU and memory at rest, against Serf"),
    Measure("up", "peers", lab.idle_up, "`up` with nothing to do, against SSH and pyinfra; needs root"),
    Measure("start", "peers", commands.start_up, "`--help` and `inspect key`, against importing typer and rich"),
    Measure("report", "peers", commands.outside_report, "`contention-report --from`, against only parsing"),
    Measure("pipelined", "pipelined", writes.pipelined, "32 writes to a request, against PostgreSQL and Valkey"),
    Measure("values", "bulk", bulk.bulk, "queries, searches and bulk reads of 100,000 values, against PostgreSQL"),
    Measure("vectors", "bulk", bulk.vectors, "`find` among 100,000 vectors, against pgvector's exact search"),
    Measure("http", "interfaces", interfaces.get, "a `get` over HTTP, against our own client"),
    Measure("ways", "interfaces", interfaces.interfaces, "each feature through each interface, small and large"),
    Measure("thread", "langgraph", langgraph.thread, "a LangGraph thread of 200 turns, against PostgresSaver"),
    Measure("images", "langgraph", langgraph.images, "a thread with 20 images of 1 MiB, against PostgresSaver"),
    Measure("items", "langgraph", langgraph.store, "a batch of puts and a filtered search, against PostgresStore"),
    Measure("keys", "growth", growth.keys, "100,000 keys and a million"),
    Measure("log", "growth", growth.log_entries, "100,000 log entries and a million"),
    Measure("join", "growth", queues.join, "joins on 100 parts, and one on 10,000"),
    Measure("days", "growth", growth.contention_days, "one day of contention events and ten"),
    Measure("replicas", "growth", simulated.replicas, "50 replicas and 500, in the simulator"),
    Measure("deleted", "history", history.deleted, "after 100,000 keys were put, claimed and deleted"),
    Measure("million", "history", partial(history.deleted, usual=1_000_000), "the same, after a million"),
    Measure("reboots", "history", history.reboots, "after 300 reboots, in the simulator"),
    Measure("watchers", "history", history.watchers, "200 watchers of a large value, and one of a long log"),
    Measure("large", "history", large_keys.large_keys, "a 4 s lease through a delete and an undo of 200,000 members"),
    Measure("failover", "history", queue_failover.failover, "4 s leases through a failover with a million tasks"),
    Measure("refill", "history", refill.refill, "a wiped replica of a million keys, against the last release"),
)
GROUPS = tuple(dict.fromkeys(measure.group for measure in MEASURES))


def choose(names: list[str]) -> list[Measure]:
    """By their own names, their groups' or `all`."""
    return [measure for measure in MEASURES if {measure.name, measure.group, "all"}.intersection(names)]
