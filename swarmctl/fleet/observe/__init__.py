"""What the servers say of themselves and of the swarm. Nothing here changes anything."""
