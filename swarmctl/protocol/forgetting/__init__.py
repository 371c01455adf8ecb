"""Making a store no larger than what it holds now, however much was written and deleted before.

A value that is to go first gets a tombstone: from a delete, from `expiry.py` or from `clearing.py`. Then:

1. `rounds.py` finds a clock that every replica has covered, the *collected point* (`keyspace/collected.py`).
2. `collection.py` drops the tombstones under the point, at each replica by itself.
3. `purge.py` deals with a store that comes back from before the point, and so will never get those tombstones.

The same rounds retire the actors that no longer write (`retirement.py`), which `shedding.py` takes out of clocks.
docs/architecture.md follows one tombstone through all this.
"""
