"""Steps of the `refill` measure, each run with the package of either version. They use only what both have."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import swarmctl

_BATCH = 500
_LAST_KEY = "written-last"


def fill(inventory: str, count: int) -> None:
    def write(agent: int) -> None:
        with swarmctl.connect(f"agent-{agent}", inventory) as client:
            for _ in range(agent - 1, count // _BATCH, 3):
                batch = client.batch()
                for _ in range(_BATCH):
                    batch.put(f"values/{random.getrandbits(80):020x}", random.randbytes(200))
                assert batch.send()[-1].wait(300)
            assert client.put(_LAST_KEY, True).wait(300)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write, (1, 2, 3)))


def wait(inventory: str, _: int) -> None:
    """A store that is new answers no read until it has caught up."""
    with swarmctl.connect("agent-3", inventory) as client:
        while True:
            with suppress(swarmctl.Unavailable):
                assert client.get(_LAST_KEY, r=1).exists
                return


if __name__ == "__main__":
    {"fill": fill, "wait": wait}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
