"""Work queues. A task is one slot. A `put` is a plain write, and taking the task is getting a lease on it.

puts.py       at the agent's replica: new tasks, and repeats of known ones
replica.py    at the agent's replica: every other request
proposer.py   tasks as a kind of resource that can be leased; counting, listing, retrying and dropping
waiters.py    at the proposer: workers who wait for a task
backlog.py    the order of each queue, in memory. Only the slots count: this is an index of them
"""
