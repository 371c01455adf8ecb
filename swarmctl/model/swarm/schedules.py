"""A schedule from the inventory, and its times. All of them are whole seconds since the epoch."""

from __future__ import annotations

from base64 import b64decode
from dataclasses import field
from datetime import datetime, timezone, tzinfo
from functools import cached_property
from io import BytesIO

from swarmctl.model.encoding.frozen import frozen

OUTAGE = 5.0
"""Times are made up for while the first that was missed is no later than this, as after a failover."""
_NEVER = 2**40


@frozen
class Schedule:
    id: str
    """Follows from its queue and its times, so that it goes on where it was when its value changes."""
    queue: str
    value: str
    """As JSON."""
    every: int = 0
    cron: str = ""
    timezone: str = "UTC"
    zone_rules: str = field(default="", repr=False)
    """The zone's TZif file in base64, so that all servers go by the same rules, whichever they have installed."""
    priority: int = 0
    max_attempts: int = 5

    @cached_property
    def zone(self) -> tzinfo:
        from zoneinfo import ZoneInfo

        return ZoneInfo.from_file(BytesIO(b64decode(self.zone_rules))) if self.zone_rules else timezone.utc

    def after(self, time: float) -> int:
        """Its first time that is later."""
        if self.every:
            return (int(time) // self.every + 1) * self.every
        from cronsim import CronSim

        # In the hour that the end of summer time repeats, it begins with times from the first pass.
        times = (int(each.timestamp()) for each in CronSim(self.cron, datetime.fromtimestamp(time, self.zone)))
        return next((each for each in times if each > time), _NEVER)

    def due(self, last: float, now: float) -> list[int]:
        """Those of its times since `last` that get a task."""
        if (first := self.after(last)) > now:
            return []
        is_outage, span = now - first > OUTAGE, 1.0
        while is_outage and span < now - last:  # a year's times would be too many to go through
            if (recent := self.after(now - span)) <= now:
                first = recent
                break
            span *= 2
        times = [first]
        while (following := self.after(times[-1])) <= now:
            times.append(following)
        return times[-1:] if is_outage else times

    def task_id(self, time: int) -> str:
        return f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%dT%H:%M:%SZ}/{self.id}"
