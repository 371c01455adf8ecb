"""A LangGraph checkpointer and store. They need the `langgraph` extra."""

from swarmctl.langgraph.saver import SwarmSaver
from swarmctl.langgraph.store import SwarmStore

__all__ = ["SwarmSaver", "SwarmStore"]
