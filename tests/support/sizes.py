"""How many agents the tests that are marked `sized` run: few in `make test`, and all in `make test-long`."""

import os

AGENTS = int(os.environ.get("TEST_AGENTS", "14"))
