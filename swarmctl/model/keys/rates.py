"""A rate limit: the times and amounts of its recent grants, and when another fits.

Grants are made in order of time. So if each one, with those of the `per` seconds before it, is within the limit, every
span of that length is: look back from the last grant in the span. To keep the list short, grants that are close
together are added up under the time of the latest. They then count for a little too long, and never too briefly.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from swarmctl.model.keys.write import Rate

_STEPS = 100
"""Grants within one such part of `per` are added up, which gives away at most that share of the rate."""
_MOST_GRANTS = 1000


class RateLog(NamedTuple):
    era: int
    """Names the deciders' clock, which the times are on."""
    longest_per: float
    """Of all who have used it. Grants are kept for so long."""
    grants: list[tuple[float, int | float]]

    def on_clock(self, era: int) -> RateLog:
        """Grants on another clock, such as a backup's, count from when this one started."""
        if era == self.era:
            return self
        return RateLog(era, self.longest_per, [(0.0, sum(amount for _, amount in self.grants))])

    def earliest(self, now: float, amount: float, rate: Rate) -> float:
        """When that much more fits. It is never before an earlier grant, so those who wait are served in order."""
        time = max(now, self.grants[-1][0]) if self.grants else now
        for granted_at, granted in reversed(self.grants):
            if (amount := amount + granted) > rate.limit:
                return max(time, math.nextafter(granted_at + rate.per, math.inf))
        return time

    def with_grant(self, now: float, time: float, amount: int | float, rate: Rate) -> RateLog:
        longest, step = max(self.longest_per, rate.per), rate.per / _STEPS
        grants = [each for each in self.grants if each[0] >= now - longest]
        if grants and grants[-1][0] // step == time // step:
            amount += grants.pop()[1]
        if len(grants) >= _MOST_GRANTS:
            grants[:2] = [(grants[1][0], grants[0][1] + grants[1][1])]
        return RateLog(self.era, longest, [*grants, (time, amount)])
