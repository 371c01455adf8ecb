"""The two processes that look after a server's agents: `supervise` on a local swarm, and `watch` beside systemd.

Units name this module and its arguments, and outlast a release. So those stay the same from one version to the next.
"""

import argparse
import sys
from pathlib import Path

from swarmctl.fleet.supervisor.folders import ServerFolders


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m swarmctl.fleet.supervisor")
    for folder in ("--config", "--data", "--runtime"):
        parser.add_argument(folder, type=Path, required=True)
    add = parser.add_subparsers(dest="command", required=True).add_parser
    add("supervise", help="run the agents of the launch file").add_argument("--detach", action="store_true")
    watcher = add("watch", help="report on the agents that systemd runs, and keep them from filling the disk")
    watcher.add_argument("slice")
    watcher.add_argument("units", help="the name of an agent's unit, with * for the agent's")
    options = parser.parse_args()
    folders = ServerFolders(options.config, options.data, options.runtime)
    if options.command == "supervise":
        from swarmctl.fleet.supervisor.supervisor import supervise

        supervise(folders, options.detach)
    else:
        from swarmctl.fleet.supervisor.confined.watch import watch

        watch(folders, options.slice, options.units)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(str(error))
