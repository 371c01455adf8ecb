"""The exit statuses that scripts rely on. 0 is fine; a signal gives 128 plus its number."""

FAILED = 1
BAD_INPUT = 2
UNSETTLED = 3
"""Done, but something is pending, stuck or unreachable."""
