"""Leases. One mechanism serves a claim on a key, a place of a semaphore, and the hold on a task.

    table.py         the rules: grant, renew, end, revoke, expire, and "is it held now?"
    proposer.py      runs the rules as jobs, and expires leases on time
    lines.py         those who wait for one, in order
    replica.py       at the holder's replica: asks the proposer, and fetches the last holder's writes
    claim_slots.py   claims at the proposer; semaphores.py has places, and claims.py has both at the replica

A kind of resource implements `table.Leasable`, which says where its leases are stored and what else changes when one
begins or ends. The holder's own side is `api/leases.py`.
"""
