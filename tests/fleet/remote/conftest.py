import os
import shutil
import subprocess

import pytest


@pytest.fixture
def oldest_python():
    found = os.environ.get("OLDEST_PYTHON") or shutil.which("python3.10")
    if not found or subprocess.run([found, "-V"], capture_output=True).returncode:
        pytest.skip("needs python3.10 on PATH, or its path in OLDEST_PYTHON")
    return found
