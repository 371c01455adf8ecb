"""`python -m tests.lab up` leaves a lab running to try swarmctl against; `down` removes it."""

import argparse
import shlex
import sys
from pathlib import Path

from tests.lab.hosts import Lab, why_no_lab

INVENTORY = """\
name: lab
servers:
  node-1: node-1
  node-2: node-2
  node-3: deploy@node-3
agents:
  count: 12
"""

WELCOME = """\
Three bare servers are running, with no route out. Enter the operator's machine, and try:

    {enter}
    swarmctl up --accept-host-keys
    swarmctl status
    swarmctl doctor
    ssh node-1 systemctl list-units 'swarmctl*'

The swarm.yaml there names them: node-1, node-2 and node-3. Edit it to run agents of your own. A second swarm on
the same servers needs a `mesh` with another `network` and `port`.

Remove it all with `make lab-down`."""


def up(lab):
    lab.destroy()
    lab.start()
    (lab.home / "swarm.yaml").write_text(INVENTORY)
    tools = lab.home / "bin"
    tools.mkdir()
    # ssh finds its configuration through the password file, so a different HOME does not move it.
    write_script(tools / "ssh", f'PATH=${{PATH#*:}} exec ssh -F {lab.ssh}/config "$@"')
    enter = shlex.join(lab.as_operator())
    path = f'{tools}:{shlex.quote(str(Path(sys.executable).parent))}:"$PATH"'
    write_script(lab.folder / "enter", f'cd {lab.home}\n[ $# -gt 0 ] || set -- bash\nexec {enter} PATH={path} "$@"')
    print(WELCOME.format(enter=lab.folder / "enter"))


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.lab", description=__doc__)
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("id", nargs="?", default="manual", help="tells several labs apart")
    arguments = parser.parse_args()
    if reason := why_no_lab():
        sys.exit(f"Sorry, {reason}.")
    {"up": up, "down": Lab.destroy}[arguments.action](Lab(arguments.id))
