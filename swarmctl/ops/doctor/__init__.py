"""Checking a swarm's machines."""
