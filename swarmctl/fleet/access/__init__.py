"""The way in, for commands and for clients that are given an inventory: from that file to a swarm's replicas."""

from swarmctl.fleet.access.swarm import SwarmAccess, open_swarm

__all__ = ["SwarmAccess", "open_swarm"]
