"""A replica's memory follows the data that is live, and not what has passed through it."""

from concurrent.futures import ThreadPoolExecutor

from swarmctl.model.limits import MIB
from tests.faults.meddling import forget_peak, memory
from tests.support.http import Api


def test_agents_that_fight_over_a_large_value_leave_no_copies_of_it(trio):
    def work(agent):
        client = trio.connect(agent, timeout=120)
        for _ in range(10):
            client.update("large", lambda old: [old[0] + 1, bytes(4_000_000)], default=[0])

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, trio.agents))
    assert trio.connect().get("large", fresh=True).value[0] == 30
    assert max(memory(trio.pid(agent)) for agent in trio.agents) < 200 * MIB


def test_large_writes_that_http_refuses_leave_no_copies(trio):
    trio.connect().incr("a counter")
    before = forget_peak(pid := trio.pid("agent-1"))
    with Api(trio) as api:
        for _ in range(25):
            api("put", 409, key="a counter", value="x" * 2_000_000, if_absent=True)
            api("append", (400, 409), key="a counter", value="x" * 2_000_000)
    assert memory(pid) - before < 60 * MIB
