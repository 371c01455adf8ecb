"""Times in logs, as seconds since the epoch. One that could be read in two ways is refused, and never guessed."""

import re
from collections import defaultdict
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from dateutil import parser

from swarmctl.contention.imported.values import MISSING, Unreadable, text_of
from swarmctl.model.errors import InvalidInput

_LAST = datetime(2200, 1, 1, tzinfo=UTC).timestamp()
_COMPACT = re.compile(r"((?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d)([0-2]\d[0-5]\d(?:[0-5]\d)?)(?:(?<=\d{14})\.?(\d{3}))?")
_DAY_OR_MONTH_FIRST = re.compile(r"(?<![\d/-])(0?[1-9]|1[0-2])[/-](0?[1-9]|1[0-2])[/-]\d\d")
_ZONE_NAME = re.compile(r"(.*\d) ?([A-Z]{3,5})")
_CURE = "give its form with --time-format, or do without times with --column time="


class Times:
    """A time with no zone is in `zone`, or else UTC, so that a file reads the same on every machine."""

    def __init__(self, form: str | None = None, zone: str | None = None) -> None:
        self._form = form
        try:
            self._zone: tzinfo = ZoneInfo(zone) if zone else UTC
        except (KeyError, ValueError, OSError):
            raise InvalidInput(f"--timezone {zone} is no zone. Name one like Europe/Berlin or UTC.") from None

    def read(self, cell: object) -> float:
        if type(cell) is float and 0 <= cell < _LAST:
            return cell
        if type(cell) is str and cell[4:5] == "-" and not self._form:
            try:
                moment = datetime.fromisoformat(cell)
                if 0 <= (seconds := moment.timestamp() if moment.tzinfo else self._seconds(moment)) < _LAST:
                    return seconds
            except ValueError:
                pass
        if not (text := text_of(cell).upper()):
            return MISSING
        try:
            seconds = self._read_slowly(text)
        except (ValueError, OverflowError, re.error):
            raise Unreadable(f"can't be read ({_CURE})") from None
        if not 0 <= seconds < _LAST:
            raise Unreadable(f"is not between the years 1970 and 2200 ({_CURE})")
        return seconds

    def _read_slowly(self, text: str) -> float:
        if self._form:
            return self._seconds(datetime.strptime(text, self._form))
        if compact := _COMPACT.fullmatch(text):
            return self._seconds(datetime.fromisoformat(f"{compact[1]}T{compact[2]}")) + int(compact[3] or 0) / 1000
        if re.fullmatch(r"[-+]?\d+([.,]\d*)?(E[-+]?\d+)?", text):
            number = float(text.replace(",", "."))
            return number / next((unit for unit in (1, 10**3, 10**6) if number < 1e11 * unit), 10**9)
        if (either := _DAY_OR_MONTH_FIRST.search(text)) and int(either[1]) != int(either[2]):
            raise Unreadable("may have the day or the month first (say which, as in --time-format '%d/%m/%Y %H:%M:%S')")
        named = _ZONE_NAME.fullmatch(text)
        try:
            moment, name = datetime.fromisoformat(named[1] if named else text), named and named[2]
        except ValueError:
            moment, name = _parse(text)
        return self._seconds(moment.replace(tzinfo=self._named(name, moment)) if name else moment)

    def _seconds(self, moment: datetime) -> float:
        return (moment if moment.tzinfo else moment.replace(tzinfo=self._zone)).timestamp()

    def _named(self, name: str, moment: datetime) -> tzinfo:
        """By its offset, which also tells apart the two hours that are alike when the clocks go back."""
        ours = [moment.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1)]
        offsets = {each.utcoffset() for each in ours if each.tzname() == name} or _offsets_by_name()[name]
        if len(offsets) != 1:
            raise Unreadable(f"is in {name}, which names no single zone (name it, as in --timezone America/Chicago)")
        return timezone(next(iter(offsets)) or timedelta())


def _parse(text: str) -> tuple[datetime, str | None]:
    """Also returns the name of its zone, if that is all that it gives."""
    names: list[str] = []

    def zone(name: str | None, offset: int | None) -> tzinfo | None:
        if offset is None:
            names.append(name or "")
        return None if offset is None else timezone(timedelta(seconds=offset))

    # As people mean it, GMT+3 is ahead; dateutil follows POSIX, where it is behind.
    text = re.sub(r"(?:GMT|UTC)(?=[-+]\d)", "", text[:100])
    dotted = re.match(r"\d\d?\.\d\d?\.", text) is not None
    moment = parser.parse(text, default=datetime(1900, 1, 1), dayfirst=dotted, tzinfos=zone)  # no year: out of range
    return moment, names[0] if names else None


@cache
def _offsets_by_name() -> defaultdict[str | None, set[timedelta | None]]:
    offsets: defaultdict[str | None, set[timedelta | None]] = defaultdict(set)
    for zone in map(ZoneInfo, available_timezones()):
        for month in (1, 7):
            moment = datetime(2025, month, 1, tzinfo=zone)
            offsets[moment.tzname()].add(moment.utcoffset())
    return offsets
