"""Reaching a server as the user's own `ssh` would."""
