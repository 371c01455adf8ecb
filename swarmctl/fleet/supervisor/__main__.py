"""The commands that the operator's swarmctl runs on a server. Most are brief, so each imports only its own needs."""

import argparse
import base64
import json
import os
import select
import sys
from pathlib import Path

from swarmctl.fleet.supervisor.folders import ServerFolders
from swarmctl.fleet.supervisor.tail import Tail
from swarmctl.replica.backup.folder import FOLDER, stored_backups
from swarmctl.replica.fsync import full_fsync


def main() -> None:
    options = _parser().parse_args()
    folders = ServerFolders(options.config, options.data, options.runtime)
    if options.command == "supervise":
        from swarmctl.fleet.supervisor.supervisor import supervise

        supervise(folders, options.detach)
    elif options.command == "watch":
        from swarmctl.fleet.supervisor.confined.watch import watch

        watch(folders, options.slice, options.units)
    elif options.command == "logs":
        _print_logs(folders, options.agents, options.lines, options.follow)
    elif options.command == "record":
        _record(folders.audit_log, sys.stdin.buffer.read())
    elif options.command == "audit":
        for line in Tail(folders.audit_log).last(options.lines):
            print(line)
    elif options.command == "backups":
        for backup in stored_backups(folders.data / FOLDER):
            print(json.dumps(vars(backup)))
    elif options.command == "send-backup":
        with (folders.data / FOLDER / Path(options.name).name).open("rb") as file:
            while piece := file.read(48 * 1024):
                print(base64.b64encode(piece).decode())
    else:
        from swarmctl.fleet.supervisor.build import build, is_whole, prune_builds

        if options.command == "build":
            build(folders, sys.stdin.buffer.read())
        elif options.command == "prune":
            prune_builds(folders, options.keep)
        else:
            sys.stdout.writelines(f"{name}\n" for name in options.builds if is_whole(folders, name))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m swarmctl.fleet.supervisor")
    for folder in ("--config", "--data", "--runtime"):
        parser.add_argument(folder, type=Path, required=True)
    add = parser.add_subparsers(dest="command", required=True).add_parser
    add("supervise", help="run the agents of the launch file").add_argument("--detach", action="store_true")
    add("build", help="unpack and set up the source on standard input")
    watch = add("watch", help="report on the agents that systemd runs, and keep them from filling the disk")
    watch.add_argument("slice")
    watch.add_argument("units", help="the name of an agent's unit, with * for the agent's")
    add("find", help="print the names of those builds that are whole").add_argument("builds", nargs="*")
    add("prune", help="delete all builds but these").add_argument("keep", nargs="*")
    add("record", help="add standard input to the audit log")
    add("audit", help="print the end of the audit log").add_argument("lines", type=int)
    add("backups", help="list the scheduled backups, each as a line of JSON")
    add("send-backup", help="print one, in lines of base64").add_argument("name")
    logs = add("logs", help="print agents' logs, each line as a JSON [agent, line]")
    logs.add_argument("--follow", action="store_true")
    logs.add_argument("lines", type=int)
    logs.add_argument("agents", nargs="+")
    return parser


def _print_logs(folders: ServerFolders, agents: list[str], lines: int, follow: bool) -> None:
    tails = {agent: Tail(folders.agent_log(agent)) for agent in agents}
    for agent, tail in tails.items():
        sys.stdout.writelines(json.dumps([agent, line]) + "\n" for line in tail.last(lines))
    sys.stdout.flush()
    # With no events asked for, poll reports only that the reader has gone: a dropped SSH session sends no signal.
    reader_gone = select.poll()
    reader_gone.register(sys.stdout, 0)
    while follow and not reader_gone.poll(100):
        for agent, tail in tails.items():
            sys.stdout.writelines(json.dumps([agent, line]) + "\n" for line in tail.new())
        sys.stdout.flush()


def _record(path: Path, lines: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb", buffering=0) as log:
        log.write(lines)
        full_fsync(log.fileno())


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(str(error))
