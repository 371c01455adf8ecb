"""Every command: its name, where it is defined, and its line in `--help`.

The function's docstring is the rest of its help, and ends with an `Examples:` block.
"""

from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    """One word, or a group's name and one word."""
    target: str
    """MODULE:FUNCTION, within this package."""
    summary: str


GROUPS = {
    "inspect": "Look inside the replicas, changing nothing.",
    "queue": "List, fill and mend the work queues.",
    "drill": "Rehearse a partition on a local swarm.",
    "backups": "List or fetch the backups that the servers take.",
    "mesh": "Show the WireGuard configs, or rotate their keys.",
}

SECTIONS = {
    "Run a swarm": (
        Entry("demo", "demo:demo", "Start a swarm, make agents contend, and show the cure."),
        Entry("init", "lifecycle:init", "Write an inventory to start from."),
        Entry("up", "lifecycle:up", "Make the swarm match the inventory."),
        Entry("down", "lifecycle:down", "Stop the swarm, keeping its data."),
        Entry("restart", "lifecycle:restart", "Restart the swarm, a server or an agent, in turn."),
    ),
    "See what it is doing": (
        Entry("status", "status:status", "Say whether the swarm is healthy, and what to do if not."),
        Entry("inspect key", "inspect_key:key", "Explain which replicas hold which version of a key."),
        Entry("inspect members", "inspect_swarm:members", "Show how the replicas see each other."),
        Entry("inspect clocks", "inspect_swarm:clocks", "Show how far each replica has caught up."),
        Entry("inspect pending", "inspect_swarm:pending", "List the writes that still lack their copies."),
        Entry("inspect claims", "claims:claims", "List who holds which lease, and for how long."),
        Entry("inspect mesh", "mesh:inspect_mesh", "Show the WireGuard links between the servers."),
        Entry("top", "top:top", "Watch members, write rate, lag and hot keys, live."),
        Entry("logs", "logs:logs", "Print the logs of replicas and agents."),
        Entry("audit", "logs:audit", "List the commands that changed the swarm."),
        Entry("metrics", "metrics:metrics", "Print Prometheus metrics for the whole swarm."),
        Entry("doctor", "doctor:doctor", "Check the servers and their links, and name the cures."),
    ),
    "Read and write keys": (
        Entry("get", "reads:get", "Print a key's value."),
        Entry("keys", "reads:keys", "List keys."),
        Entry("query", "query:query", "Ask about keys and log entries in SQL."),
        Entry("watch", "reads:watch", "Print current values, then changes as they come."),
        Entry("put", "writes:put", "Set a key."),
        Entry("incr", "writes:incr", "Add to a counter."),
        Entry("append", "writes:append", "Add an entry to a log."),
        Entry("delete", "writes:delete", "Delete a key, or all keys with a prefix."),
        Entry("resolve", "writes:resolve", "Replace a key's siblings with one value."),
        Entry("release", "claims:release", "Take a lease away from a hung agent."),
    ),
    "Work queues": (
        Entry("queue list", "queues:list_", "Count each queue's tasks."),
        Entry("queue show", "queues:show", "List a queue's tasks, with their holders and errors."),
        Entry("queue put", "queues:put", "Add a task, or one for each line of a file."),
        Entry("queue retry", "queues:retry", "Offer dead tasks again."),
        Entry("queue drop", "queues:drop", "Delete tasks that are waiting or dead."),
    ),
    "Find and fix hot keys": (
        Entry("contention-report", "contention:contention_report", "Rank the keys that writers fight over."),
        Entry("shard", "shard:shard", "Convert a contended key while agents run."),
    ),
    "Look after it": (
        Entry("sync", "sync:sync", "Bring every replica to the same content."),
        Entry("rollup", "rollup:rollup", "Summarise logs now, and print the summaries."),
        Entry("run", "playbook:run_playbook", "Run a playbook."),
        Entry("drill partition", "drill:partition", "Cut servers off from the rest."),
        Entry("drill heal", "drill:heal", "End the partition."),
        Entry("backup", "backup:backup", "Copy a live swarm into one verified file."),
        Entry("backups list", "backup:list_", "List the backups that the servers have taken."),
        Entry("backups fetch", "backup:fetch", "Copy one of them to this machine."),
        Entry("restore", "backup:restore", "Bring a backup into a new swarm."),
        Entry("export", "transfer:export", "Write keys as JSON Lines."),
        Entry("import", "transfer:import_", "Read keys from JSON Lines."),
        Entry("rotate-secret", "lifecycle:rotate_secret", "Replace the swarm's secret while it runs."),
        Entry("mesh render", "mesh:render", "Print each server's WireGuard config, without keys."),
        Entry("mesh rotate-keys", "mesh:rotate_keys", "Replace the servers' WireGuard keys."),
    ),
}

ENTRIES = {entry.name: entry for entries in SECTIONS.values() for entry in entries}
