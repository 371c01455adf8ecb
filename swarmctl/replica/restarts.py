"""Counting the times that a replica was started again without having stopped cleanly."""

from __future__ import annotations

import json
import logging
import time
from contextlib import suppress
from pathlib import Path

RECENT_SECONDS = 600.0
_REMEMBERED = 20

_logger = logging.getLogger(__name__)


class Restarts:
    """It is only for people to look at, so a full disk or a damaged file stops nothing."""

    def __init__(self, home: Path) -> None:
        self._running, record = home / "running", home / "restarts.json"
        self.count = 0
        self._times: list[float] = []
        with suppress(OSError, ValueError, TypeError):
            count, times = json.loads(record.read_bytes())
            self.count, self._times = int(count), list(map(float, times))
        with suppress(OSError):
            if self._running.exists():
                _logger.warning("its last run did not stop cleanly: it crashed, was killed, or lost power")
                self.count, self._times = self.count + 1, [*self._times[-_REMEMBERED:], time.time()]
                record.write_text(json.dumps([self.count, self._times]))
            self._running.touch()

    @property
    def recent(self) -> int:
        return sum(0 <= time.time() - moment < RECENT_SECONDS for moment in self._times)

    def stopped_cleanly(self) -> None:
        with suppress(OSError):
            self._running.unlink()
