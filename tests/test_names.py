import re
from collections import defaultdict
from pathlib import Path

import swarmctl


def test_each_class_has_a_name_of_its_own():
    """So that a search for a name finds one thing."""
    root, homes = Path(swarmctl.__file__).parent, defaultdict(list)
    for path in root.rglob("*.py"):
        for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE):
            homes[name].append(str(path.relative_to(root)))
    assert "Swarm" in homes
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
