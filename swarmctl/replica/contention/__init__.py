"""The replica's contention log: what it records of the writes that it coordinates."""
