"""The process that acts for the operator on one server, as root, for the length of one command.

It is sent over SSH each time and never written to disk, so it always matches the swarmctl that drives it, and works
on a bare server. It needs only Python 3.10's standard library, and the modules that `helper_start.py` packs with it.
"""
