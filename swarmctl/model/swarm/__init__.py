"""A swarm itself: its configuration, its groups of agents, and what a replica says of its state."""
