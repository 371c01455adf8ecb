"""Backups: the file, copying a live store into one, and doing so on a schedule."""
