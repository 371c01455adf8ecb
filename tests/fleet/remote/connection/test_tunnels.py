import subprocess
import sys

A_HUNDRED_PORTS = """
import asyncio, resource
from swarmctl.fleet.remote.connection.tunnels import Tunnels

async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1024))
    tunnels = Tunnels(helper=None)
    print(len({await tunnels.port_to("10.77.0.1", 7700 + number) for number in range(100)}))
    await tunnels.close()

asyncio.run(main())
"""


def test_a_program_with_many_clients_is_not_held_to_a_low_soft_limit_on_descriptors():
    assert subprocess.run([sys.executable, "-c", A_HUNDRED_PORTS], capture_output=True, text=True).stdout == "100\n"
