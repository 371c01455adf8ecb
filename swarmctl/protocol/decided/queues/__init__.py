"""Work queues. A task is one slot. A `put` is a plain write, and taking the task is getting a lease on it.

puts.py       at the agent's replica: new tasks, and repeats of known ones
replica.py    at the agent's replica: every other request
proposer.py   tasks as a kind of resource that can be leased, and the commands about them
slots.py      at the proposer: reading and writing a task, and when a finished one may expire
mending.py    at the proposer: cancel, retry, drop, release and pause
upkeep.py     at the proposer: `after`, timeouts, and letting go of what has finished; cycles.py searches for it
waiters.py    at the proposer: workers who wait for a task, and those who wait for one to end
links.py      which tasks wait for which, in memory
backlog.py    the order of each queue, in memory. Only the slots count: this is an index of them
"""
