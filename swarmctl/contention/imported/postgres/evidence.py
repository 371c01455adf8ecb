"""What PostgreSQL's log says against shards, and which setting would make it say more."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from swarmctl.contention.findings import Recommendation, Status

Use = Literal["adds", "subtracts", "checks", "sets", "locks", "picks", "unnamed"]
"""It adds to numbers; takes from them; depends on the total too; stores other values; only locks; or takes any row."""
Cause = Use | Literal["serializable", "table", "advisory"]

SERIALIZABLE = "serializable transactions"
"""Stands for a key where no row is to blame."""

_FALLS_PER_RISE = 9
_FEWEST_GAPS, _GAPS_TOLERATED = 3, 0.1
"""A whole log has a few gaps too, where it starts and ends and where a session is cut off."""
_NAME_ROWS = (
    "Set log_parameter_max_length_on_error = 256, or log_min_duration_statement = 0 for a while, to log parameters."
)
_OBJECTIONS: dict[Cause, str] = {
    "table": "These are waits for a whole table or another object, not a row, so shards would not help. Look for "
    "ALTER TABLE, CREATE INDEX, TRUNCATE or LOCK at those times.",
    "advisory": "It is an advisory lock, so shards would not help. Hold it for less time, or lock something narrower.",
    "picks": "Every writer locks the first row that matches. If any such row will do, as in a queue of jobs, add SKIP "
    "LOCKED to FOR UPDATE, so that each takes another. Otherwise do no slow work while holding the lock.",
    "unnamed": f"The log does not name the row, so it may be one or many. {_NAME_ROWS} A statement inside a function, "
    "or one that picks rows by anything but `column = value`, stays unnamed.",
    "checks": "Its statements test or return the total, as a budget, a version or a sequence does, and shards can't "
    "keep that. Commit as soon as it is updated, or have each writer reserve a batch at a time.",
    "sets": "Its statements store values and don't add to them, so shards are not known to keep the result. If it is a "
    "count, write `SET n = n + 1`. Otherwise update it last in the transaction, or give each writer a row.",
    "locks": "It is locked and read before it is written, so the writers may depend on its value, and shards can't "
    "keep that. If it is a count, write only `SET n = n + 1`. Otherwise do no slow work while holding the lock.",
}


@dataclass
class Evidence:
    causes: Counter[tuple[str, Cause]] = field(default_factory=Counter)
    """What was seen to be done to each key."""
    deadlocked_with: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    events: Counter[str] = field(default_factory=Counter)
    failed_commits: int = 0
    logs_quick_writes: bool = False
    expected: Counter[str] = field(default_factory=Counter)
    """By sort, the statements that other entries show to have run. A whole log has each of them."""
    missing: Counter[str] = field(default_factory=Counter)
    writes_in_transactions: Counter[tuple[str, bool]] = field(default_factory=Counter)
    """By key, and by whether a logged BEGIN came before. So are the failures."""
    failures_in_transactions: Counter[tuple[str, bool]] = field(default_factory=Counter)
    versioned: bool = False
    time_problem: str | None = None

    def expect(self, sort: str, is_logged: bool) -> None:
        self.expected[sort] += 1
        self.missing[sort] += not is_logged

    @cached_property
    def is_complete(self) -> bool:
        """Whether every successful write was logged. Ask only once all logs are read."""
        writes, failures = self.writes_in_transactions, self.failures_in_transactions
        # Where a key's writes come after a BEGIN, so did its failures.
        keys = {key for key, _ in failures if writes[key, False] < _GAPS_TOLERATED * writes[key, True]}
        gaps = [(self.missing[sort], count) for sort, count in self.expected.items()]
        gaps += [(failures[key, False], failures[key, False] + failures[key, True]) for key in keys]
        is_sampled = any(missing >= max(_FEWEST_GAPS, _GAPS_TOLERATED * expected) for missing, expected in gaps)
        return self.logs_quick_writes and not is_sampled

    def names(self, key: str) -> bool:
        """An application's log may be read beside this one, with keys of its own."""
        return any(self.causes[key, cause] for cause in ("adds", "subtracts", "serializable", *_OBJECTIONS))

    def objection(self, key: str) -> Recommendation | None:
        """None for a row that is only ever added to."""
        if failures := self.causes[key, "serializable"]:
            return Recommendation(
                "narrow-reads",
                f"{failures:,} failed for read/write dependencies, {self.failed_commits:,} of them at commit. "
                "No row is hot, and shards would not help: each read rows that another wrote. Read fewer rows, through "
                "an index; declare transactions READ ONLY where they are; or use READ COMMITTED with updates that are "
                "one statement.",
            )
        why = next((why for cause, why in _OBJECTIONS.items() if self.causes[key, cause]), None)
        if why is None and self.causes[key, "subtracts"] > _FALLS_PER_RISE * self.causes[key, "adds"]:
            why = (
                "It almost only falls, as a budget or a stock does, and shards can't hold a floor, such as a CHECK's. "
                "Commit as soon as it is updated, or have each writer reserve a batch at a time."
            )
        status: Status = "unknown" if why == _OBJECTIONS["unnamed"] else "unshardable"
        return Recommendation("none", why, status_if_none=status) if why else None

    def doubts(self) -> Iterator[str]:
        """Why collisions per write can't be told."""
        if not self.is_complete:
            which = "only a sample of the" if self.logs_quick_writes else "only slow" if self.events["write"] else "no"
            yield (
                f"PostgreSQL logged {which} successful writes, so there is no rate per write and no prediction. "
                "Set log_min_duration_statement = 0 for a while."
            )
        if self.versioned:
            yield (
                "Some statements update a row only if a version or a status is unchanged. PostgreSQL logs no failure "
                "when they match nothing, so log those retries in the application, and give that log."
            )

    def warnings(self) -> Iterator[str]:
        if self.time_problem:
            yield f"{self.time_problem}. Such entries are counted without their time."
        if self.events["wait"]:
            yield "PostgreSQL logs only the lock waits that outlast deadlock_timeout, so there were probably more."
        elif not self.causes[SERIALIZABLE, "serializable"]:
            yield "No lock wait was logged. To see them, set log_lock_waits = on and deadlock_timeout = 10ms."
