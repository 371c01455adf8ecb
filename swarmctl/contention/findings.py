"""What a contention report says. The field names are those of its JSON."""

import math
from collections.abc import Sequence
from dataclasses import field
from typing import Literal

from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput

Advice = Literal[
    "counter",
    "log",
    "map",
    "per-agent",
    "shard",
    "update",
    "adjust",
    "append",
    "put",
    "set",
    "skip",
    "own-key",
    "queue",
    "rate-limit",
    "semaphore",
    "lock-order",
    "narrow-reads",
    "none",
]
Status = Literal["fixable", "unshardable", "fine", "unknown", "sharded"]
"""Whether there is advice; or else why there is none: no cure is known, none is needed, the log can't tell."""
Trend = Literal["rising", "steady", "falling", "unknown"]

WEEK = 7 * 86400
COLUMNS = 48
"""The most that a key's history has."""
_FEWEST_FOR_A_TREND = 4
SLIGHT = 0.05
"""Collisions per write that are not worth sharding for."""
ENOUGH = 10
"""Fewer collisions than this are chance, whatever their rate."""


@frozen
class Prediction:
    shards: int
    retries_per_write: float
    low: float
    high: float | None
    """None for a saturated key, whose true figure may be many times the expected one."""


@frozen
class Recommendation:
    advice: Advice
    reason: str
    assumes: tuple[str, ...] = ()
    status_if_none: Status = "unshardable"
    code: dict[str, str] = field(default_factory=dict)
    """The Python to write, by what it is for."""
    how: str = ""
    """What its names stand for, and how to switch to it."""

    @property
    def status(self) -> Status:
        return self.status_if_none if self.advice == "none" else "fixable"


@frozen
class Figures:
    writes: int = 0
    conflicts: int = 0
    retries: int = 0
    lost_seconds: float = 0.0
    waits: int = 0

    def __add__(self, other: "Figures") -> "Figures":
        return Figures(
            self.writes + other.writes,
            self.conflicts + other.conflicts,
            self.retries + other.retries,
            self.lost_seconds + other.lost_seconds,
            self.waits + other.waits,
        )

    @property
    def collisions(self) -> int:
        return self.conflicts + self.retries + self.waits


@frozen
class Exact:
    """Those of a key's writes and retries that can never be sharded."""

    adjusts: int = 0
    rate_grants: int = 0
    transaction_writes: int = 0
    transaction_retries: int = 0
    """Of transactions of several keys, which retried because this one had changed."""


@frozen
class Conversion:
    """A register that has become another kind of key."""

    kind: str
    time: float | None
    """Of the first write of the new kind."""
    before: Figures
    after: Figures


@frozen
class Gain:
    """What sharding a key of a swarm is worth, in writes a second. Pauses of a minute or more are left out."""

    rate: float
    waiting: float
    """The share of their time that its writers lost to it."""
    expected_rate: float
    measured_rate: float | None
    """Once it is sharded."""
    low_rate: float
    high_rate: float
    """The range that is predicted. `expected_rate` is its middle."""


@frozen
class ReplicaCost:
    """What all replicas use, and how much of that `replicas: per-server` would save."""

    replicas: int
    servers: int
    disk_bytes: int
    disk_bytes_saved: int
    cores: float
    """On average since each replica started."""
    cores_saved: float
    """At most."""
    cores_available: int
    matters: bool


@frozen
class ContendedKey:
    key: str
    writes: int
    writers: int | None
    conflicts: int
    retries: int
    collisions_per_write: float | None
    """Of every sort. Leaves out network trouble, and all that came before sharding."""
    lost_seconds: float | None
    """Spent waiting, and on attempts that failed."""
    trend: Trend
    history: tuple[float, ...]
    """Collisions in each of the report's `columns`."""
    waits: int = 0
    busy: int = 0
    deadlocks: int = 0
    lost_updates: int = 0
    """An estimate, from the conflicts in which a `put` followed a `get`. It includes those in a partition."""
    advice: Advice = "none"
    status: Status = "fine"
    reason: str = ""
    assumes: tuple[str, ...] = ()
    read_cost: str | None = None
    command: str | None = None
    sharded: Conversion | None = None
    gain: Gain | None = None
    shards: int | None = None
    """How many are recommended."""
    predictions: tuple[Prediction, ...] = ()
    predicted_by: Literal["replay", "counts"] | None = None
    saturated: bool = False
    """The predictions are then lower bounds."""
    caveats: tuple[str, ...] = ()
    sql: dict[str, str] | None = None
    code: dict[str, str] = field(default_factory=dict)
    how: str = ""
    exact: Exact = Exact()

    @property
    def is_losing_data(self) -> bool:
        return bool(self.lost_updates) and self.status != "sharded"


@frozen
class RecentContention:
    """One key, over the last `seconds`."""

    seconds: float
    writes: int
    writers: int
    conflicts: int
    retries: int
    waits: int
    lost_seconds: float
    fought_over: bool
    exact: Exact = Exact()


@frozen
class BusyKey:
    key: str
    writes: int
    writers: int | None
    contended: bool
    kind: str | None = None
    exact: Exact = Exact()


@frozen
class Family:
    """The contended keys that fit one pattern, added up."""

    pattern: str
    keys: int
    writes: int
    conflicts: int
    retries: int
    waits: int
    worst: str
    advice: Advice = "none"
    """Judged from all their writes together."""
    reason: str = ""
    assumes: tuple[str, ...] = ()
    rule: str | None = None
    """The line for the inventory's `shards:`."""
    code: dict[str, str] = field(default_factory=dict)
    """For the worst of them."""
    how: str = ""


@frozen
class DisturbedKey:
    """What a key suffered while a whole server was out of reach."""

    key: str
    writes: int
    conflicts: int
    retries: int


@frozen
class ClaimedKey:
    key: str
    granted: int
    refused: int


@frozen
class BadLine:
    file: str
    line: int
    problem: str


@frozen
class Period:
    """From the first attempt that was counted to the last."""

    start: float
    end: float


@frozen
class Columns:
    """The equal stretches of time that the keys' histories are counted in."""

    start: float
    seconds: float
    count: int

    def index_of(self, time: float) -> int:
        return min(max(0, int((time - self.start) / self.seconds)), self.count - 1)


@frozen
class ContentionReport:
    source: str
    period: Period | None
    writes: int
    contended: Sequence[ContendedKey]
    contended_count: int
    """Those beyond `--top` included."""
    busiest: Sequence[BusyKey]
    families: Sequence[Family]
    worst_key: str | None
    worst_collisions_per_write: float
    """Among all keys with enough collisions to judge: what `--fail-above` tests."""
    warnings: Sequence[str]
    doubts: Sequence[str] = ()
    """Why there may be more collisions per write than it shows."""
    rivals: dict[tuple[str, str], float] = field(default_factory=dict)
    """How often the first writer lost to the second. Worked out only for the page."""
    rivals_estimated: bool = False
    disturbed: Sequence[DisturbedKey] = ()
    claims: Sequence[ClaimedKey] = ()
    refused_claims: int = 0
    bad_lines: Sequence[BadLine] = ()
    """The first of them."""
    bad_line_count: int = 0
    skipped_lines: int = 0
    """Those of other programs, in PostgreSQL's log."""
    columns: Columns | None = None
    replica_cost: ReplicaCost | None = None
    unreachable: Sequence[str] = ()
    causes: dict[str, str] = field(default_factory=dict)

    @property
    def is_of_swarm(self) -> bool:
        """Another store's log has each attempt, so only a swarm's rivals are estimated."""
        return self.rivals_estimated

    def exceeds(self, limit: float) -> bool:
        """Whether a key has more collisions per write than that. A check that can't tell must not pass."""
        if self.worst_collisions_per_write <= limit and self.doubts:
            raise InvalidInput(f"--fail-above can't tell from this log. {' '.join(self.doubts)}")
        return self.worst_collisions_per_write > limit


def slightness(collisions: int, per_write: float | None) -> str | None:
    """Why a key's contention is too slight to act on, if it is."""
    if collisions < ENOUGH:
        return f"Too few collisions to act on: {collisions}."
    if per_write is not None and per_write < SLIGHT:
        return (
            f"Contention is slight ({per_write:.2g} collisions per write), and sharding would make every read dearer."
        )
    return None


def columns_for(period: Period, resolution: float) -> Columns:
    """Each is a whole number of the steps in which times were recorded, so that none shows more than is known."""
    if not resolution:
        return Columns(period.start, max(period.end - period.start, 1e-3) / COLUMNS, COLUMNS)
    first, last = int(period.start // resolution), int(period.end // resolution)
    steps = math.ceil((last - first + 1) / COLUMNS)
    return Columns(first * resolution, steps * resolution, (last - first) // steps + 1)


def trend_of(history: Sequence[float]) -> Trend:
    half = len(history) // 2
    early, late = sum(history[:half]), sum(history[len(history) - half :])
    if early + late < ENOUGH or len(history) < _FEWEST_FOR_A_TREND:
        return "unknown"
    return "rising" if late > 1.5 * early else "falling" if early > 1.5 * late else "steady"


def period_warnings(period: Period | None) -> list[str]:
    # A report of the last seven days starts and ends with a write, so it falls a little short of them.
    if period is None or period.end - period.start >= 0.95 * WEEK:
        return []
    return ["This covers less than a week, so it may miss daily and weekly peaks."]
