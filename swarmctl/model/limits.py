"""The stated limits. Past one, a request is refused at once."""

KIB = 1024
MIB = 1024 * KIB

KEY_BYTES = KIB
"""Also the limit for a map's field and for an `op_id`."""
VALUE_BYTES = 4 * MIB
NESTING = 100
SIBLINGS = 100
SIBLING_BYTES = 16 * MIB
"""All of one slot's siblings together. Like SIBLINGS, it refuses local writes and never a merge."""
BATCH_WRITES = 10_000
CHANGED_MEMBERS = 10_000
"""The fields or entries that one write to a sharded key may change, as it is made in one step."""
TRANSACTION_PARTS = 1000
"""Its reads, writes, tasks and leases together. It is made in one step, during which the proposer serves nobody."""
TRANSACTION_BYTES = 4 * MIB
TRANSACTION_MEMBERS = 5000
"""Of the sets and maps that it reads or deletes whole."""
TASK_BYTES = MIB
"""Each renewal writes the task again."""
TASKS_AT_ONCE = 1000
AWAITED_TASKS = 10_000
"""In one `after`. They are stored with the task, and count toward its bytes."""
LEASE_SECONDS = 3600.0
SEMAPHORE_SIZE = 1000
LONGEST_WAIT = 365 * 24 * 3600.0
"""What an infinite `wait` or `deadline` comes to."""
TTL_SECONDS = 3650 * 86400.0
ROLLUP_GROUPS = 10_000
"""Per rule, actor and window. Further groups are counted together in one overflow row."""

SQL_CHARACTERS = 100_000
QUERY_SECONDS = 3600
QUERY_MEMORY_BYTES = 256 * MIB
QUERY_DISK_BYTES = 4096 * MIB
"""For each file that it sorts in."""
ANSWER_BYTES = 32 * MIB
"""Of an agent's query or search. The operator's may be of any size."""
ROW_BYTES = 32 * MIB
OPEN_QUERIES = 256
"""Of one agent."""
FOUND_KEYS = 10_000
COMPARISONS = 50
VECTOR_NUMBERS = 65_536

GREETING_BYTES = 4 * KIB
"""A frame from someone who has not yet proved the secret."""
REQUEST_BYTES = 16 * MIB
FRAME_BYTES = 1024 * MIB
"""From a replica. A slot travels whole, and every replica may have added siblings to it."""

CONNECTIONS = 2000
ASSURED_CONNECTIONS = 8
STRANGERS = 256
"""Connections that have not yet proved the secret."""
REQUESTS_PER_CONNECTION = 256
QUEUED_WRITES = 20_000
"""Waiting for their quorum. Pending writes are on disk, and don't count."""

OP_ID_SECONDS = 24 * 3600.0
