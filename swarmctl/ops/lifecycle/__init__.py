"""The commands that start, change and stop a swarm."""
