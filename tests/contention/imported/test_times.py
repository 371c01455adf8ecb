from datetime import datetime

import pytest

from swarmctl.contention.imported.times import Times
from swarmctl.contention.imported.values import Unreadable
from swarmctl.model.errors import InvalidInput

NOON = datetime.fromisoformat("2024-01-23T12:00:00Z").timestamp()


@pytest.mark.parametrize(
    "cell",
    [
        "2024-01-23 12:00:00",
        "2024-01-23 12:00:00.000 UTC",
        "2024-01-23 13:00:00 CET",
        "2024-01-23 14:00:00 CEST",
        "2024-01-23 15:00:00.000 +03",
        "2024-01-23 15:00:00 GMT+3",
        "2024/01/23 12:00",
        "20240123120000",
        20240123120000,
        20240123120000000,
        "202401231200",
        "20240123T120000Z",
        "23.01.2024 12:00:00",
        "23/01/2024 12:00:00",
        "1/23/2024 7:00:00 AM EST",
        "Tue, 23 Jan 2024 12:00:00 GMT",
        NOON,
        f"{NOON * 1000:.0f}",
        int(NOON) * 10**9,
    ],
)
def test_ways_to_write_one_moment(cell):
    assert Times().read(cell) == NOON


@pytest.mark.parametrize(
    ("cell", "cure", "options"),
    [
        ("01/02/2024 12:00", "--time-format", {"form": "%d/%m/%Y %H:%M"}),
        ("2024-02-01 06:00:00 CST", "--timezone", {"zone": "America/Chicago"}),
        ("2024-02-01 17:30:00 IST", "--timezone", {"zone": "Asia/Kolkata"}),
    ],
)
def test_a_time_with_two_readings_is_refused_with_the_flag_that_settles_it(cell, cure, options):
    with pytest.raises(Unreadable, match=cure):
        Times().read(cell)
    assert Times(**options).read(cell) == NOON + 9 * 86400


@pytest.mark.parametrize("cell", ["12:00:01", "Jan 23 12:00:00", "20241323120000", -1, "1e999", "2024-01-23 12:00 XYZ"])
def test_what_is_no_whole_time_is_refused(cell):
    with pytest.raises(Unreadable):
        Times().read(cell)


def test_a_zone_applies_only_to_times_that_give_none():
    berlin = Times(zone="Europe/Berlin")
    assert berlin.read("2024-01-23 13:00:00") == berlin.read("2024-01-23T12:00:00Z") == NOON
    with pytest.raises(InvalidInput, match="Europe/Berlin"):
        Times(zone="Berlin")
