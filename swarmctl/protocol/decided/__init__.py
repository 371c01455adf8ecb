"""What the deciders decide. Each feature has a side at the agent's replica, and a side at the proposer."""
