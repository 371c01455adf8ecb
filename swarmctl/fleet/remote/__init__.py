"""Servers reached by SSH: WireGuard between them, and systemd units on them.

A command opens one SSH connection to each server and starts one root process there, the helper, which does all the
work and ends with the connection. WireGuard's private keys are made and used by the helper, and never sent back.
"""

import warnings

# These libraries warn of their own use of old ciphers as they are imported. A user can do nothing about that.
warnings.filterwarnings("ignore", module=r"(asyncssh|paramiko)\b")
