"""What a replica records about contention, and how that is asked for."""
