"""How replicas agree: quorum writes and reads, gossip, membership, consensus, forgetting and rollups.

Nothing here does IO. Time, randomness, messages and the store come in through `Node`, so the replica process and the
simulator run the same code. Three rules hold everything else up:

- Nothing leaves a node until what it depends on is on the disk (`runtime/outbox.py`).
- `progress[actor] = n` means that the store holds every write of that actor up to n, or what replaced it.
- Any message may be lost, late or repeated.
"""
