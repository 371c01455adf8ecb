import asyncio
import os
import signal
import sys
from contextlib import contextmanager, suppress

from tests.examples.pipeline import run_pipeline


def test_a_pipeline_goes_through_deploys_kills_and_a_partition(make_swarm):
    swarm = make_swarm(6)

    async def kill_workers():
        async with swarm.open() as access:
            for agent in await access.agent_states():
                with suppress(ProcessLookupError):
                    if agent.server == "s2" and agent.pid:
                        os.kill(agent.pid, signal.SIGKILL)

    @contextmanager
    def cut_off():
        swarm.cut("s3")
        yield
        swarm.heal()

    run_pipeline(swarm.path.parent, sys.executable, swarm.edit, swarm.cli, lambda: asyncio.run(kill_workers()), cut_off)
