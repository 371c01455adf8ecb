"""Plain writes, which need only the agent's own replica: admission, taking effect once, and the edits."""
