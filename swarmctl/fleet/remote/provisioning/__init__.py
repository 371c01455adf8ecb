"""What a server needs before replicas can run on it, and what it lacks. Pure."""
