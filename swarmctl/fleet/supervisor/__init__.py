"""What runs on a server besides its replicas: the agents, their builds and logs, and the audit log.

On servers systemd runs each agent, with the hooks in `confined/`. On a local swarm our own supervisor does, and
confines nothing. Both follow the launch file and write the same report. Only Python 3.10's standard library is needed.
"""
