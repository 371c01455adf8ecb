"""Work queues. A `put` is a plain write. Taking, renewing and ending a task are decided, as a lease is.

Only the slots count. The order of a queue is kept in memory, and built again by each proposer.
"""
