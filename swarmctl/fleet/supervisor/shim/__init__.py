"""The folder on an agent's PYTHONPATH."""
