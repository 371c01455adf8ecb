"""Doing as `status` says, on a local swarm or in the lab. `cli` runs a command there."""

import json
import shlex

from tests.support.waiting import wait_for


def troubles(cli, *, warnings=True):
    """What `status` prints now, by kind."""
    status = json.loads(cli("status", "--json", status=(0, 3)).stdout)
    return {each["kind"]: each for each in status["problems"] + status["warnings"] * warnings}


def _once(cli, condition, what, **options):
    def look():
        seen[:] = [troubles(cli, **options)]
        return condition(*seen)

    seen = []
    try:
        return wait_for(look, what, 90)
    finally:
        print(f"status, after waiting for {what}:", *seen)  # pytest shows this with a failure


def cure_for(cli, kind):
    """Once `status` prints it."""
    return _once(cli, lambda found: found.get(kind), kind)["cure"]


def follow(cli, kind, *more, status=0):
    program, *arguments = shlex.split(cure_for(cli, kind))
    assert program == "swarmctl"
    return cli(*arguments, *more, status=status)


def await_health(cli):
    _once(cli, lambda found: not found, "the cure to work", warnings=False)
