"""Stands in for the package of the same name, and loads it from the release that this file is in.

PYTHONPATH comes before a virtual environment. With the release itself there, our msgpack and h11 would shadow the
agent's own; with only this module there, ours are the last resort.
"""

import importlib.util
import os
import sys

_release = os.path.normpath(f"{__file__}/../../../../..")
sys.path.append(_release)
_spec = importlib.util.spec_from_file_location("swarmctl", f"{_release}/swarmctl/__init__.py")
assert _spec and _spec.loader
sys.modules["swarmctl"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["swarmctl"])
