"""From an inventory to running processes: observe facts, plan with a pure function, apply.

`host.py` is the line between the two halves. Above it, scaling, rolling changes and rollback are written once.
Below it, `local/` runs processes on this machine and `remote/` drives SSH, WireGuard and systemd.

This file and `supervisor/` are shipped to the servers, so they import nothing of the operator's.
"""
