"""Keys as clients see them: reads, writes, contexts, sharding, rollups and tasks."""
