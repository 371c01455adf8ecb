"""Each operation, written once, as a plan: a generator that does no IO. The clients and HTTP only run them."""
