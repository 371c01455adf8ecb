import json

import pytest

from swarmctl.contention.imported.report import report_on_files
from tests.contention.postgres_server import running_postgres


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture
def report_on(tmp_path):
    """The report on one log, given as records, text or bytes."""

    def report(content, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / "log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return report_on_files([str(path)], **options)

    return report
