"""Leases. A claim is a lease on a key, and taking a task is getting a lease on it. One mechanism serves both.

    table.py         the rules: grant, renew, end, revoke, expire, and "is it held now?"
    proposer.py      runs the rules as jobs, keeps the line of those who wait, and expires leases on time
    replica.py       at the holder's replica: asks the proposer, and fetches the last holder's writes
    claim_slots.py   claims at the proposer; claims.py has them at the replica

A kind of resource implements `table.Leasable`, which says where its leases are stored and what else changes when one
begins or ends. The holder's own side is `api/leases.py`.
"""
