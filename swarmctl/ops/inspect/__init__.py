"""Looking at a swarm. Nothing here changes it."""
