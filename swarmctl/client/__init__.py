"""What agents use to read and write, with and without asyncio.

The operations are in `api/`. `blocking.py` and `asynchronous.py` only run them over their kind of connection. A client
reconnects to its own replica, and never fails over to another.
"""
