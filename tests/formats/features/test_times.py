from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

from ctrmill.formats.features import times
from ctrmill.formats.features.times import MISSING, UNREADABLE, TimeFormat
from tests.support.calendars import ZONES, awkward_seconds, parts_of

EPOCH = datetime.fromtimestamp(0, UTC)


def micros(moment):
    return (moment - EPOCH) // timedelta(microseconds=1)


@pytest.mark.parametrize("zone", ZONES)
def test_parts_agree_with_zoneinfo(zone):
    seconds = awkward_seconds(zone)
    clock = times.local_clock(seconds * 10**6, zone)
    expected = [parts_of(second, zone) for second in seconds.tolist()]
    for name, part in times.PARTS.items():
        assert part(clock).tolist() == [each[name] for each in expected], name


@pytest.mark.parametrize("zone", ZONES)
def test_a_time_with_no_offset_is_on_the_zones_clock(zone):
    shift = ZoneInfo(zone).utcoffset(datetime(2024, 1, 1))
    clocks = [datetime(1970, 1, 1) + shift + timedelta(seconds=second) for second in awkward_seconds(zone).tolist()]
    expected = [micros(clock.replace(tzinfo=ZoneInfo(zone))) for clock in clocks]
    assert TimeFormat(zone=zone).parse(pa.array(map(str, clocks))).tolist() == expected
    assert TimeFormat(zone=zone).parse(pa.array(clocks)).tolist() == expected


@pytest.mark.parametrize(
    "format",
    ["%y%m%d%H", "%Y%m%d", "%d/%m/%Y %H:%M", "%d/%b/%Y:%H:%M:%S %z", "%A, %B %d %Y %I:%M %p", "%Y.%m.%d %H%M%S.%f"],
)
def test_formats_agree_with_strptime(format):
    random = np.random.default_rng(0)
    zones = [timezone(timedelta(minutes=minutes)) for minutes in (0, -210, 345, -30)]
    moments = [datetime.fromtimestamp(t, zones[at % 4]) for at, t in enumerate(random.uniform(1e6, 3e9, 300))]
    texts = [moment.strftime(format) for moment in moments]
    parsed = (datetime.strptime(text, format) for text in texts)
    expected = [micros(each if each.tzinfo else each.replace(tzinfo=UTC)) for each in parsed]
    assert TimeFormat(format).parse(pa.array(texts)).tolist() == expected


def test_spellings_of_one_instant():
    instant = micros(datetime(2024, 2, 29, 9, 30, 0, 250000, UTC))
    texts = ["2024-02-29T09:30:00.25Z", " 2024-02-29 09:30:00.250000999 UTC", "2024-02-29T06:00:00,25-03:30"]
    columns = [
        (None, pa.array([*texts, "2024-02-29 10:30:00.25+01"])),
        (None, pa.array([instant * 1000], pa.timestamp("ns", "Asia/Tokyo"))),
        ("seconds", pa.array([instant / 1e6])),
        ("milliseconds", pa.array([str(instant // 1000)])),
        ("microseconds", pa.array([instant])),
    ]
    for format, column in columns:
        assert set(TimeFormat(format, "Europe/Paris").parse(column).tolist()) == {instant}
    assert TimeFormat().parse(pa.array([date(1969, 12, 31), None])).tolist() == [-86_400 * 10**6, MISSING]
    assert TimeFormat("%y%m%d%H").parse(pa.array([14102105])).tolist() == [
        micros(datetime(2014, 10, 21, 5, tzinfo=UTC))
    ]


def test_with_no_format_a_number_counts_from_1970_in_the_unit_that_its_size_tells():
    spelled = ["2024-03-01 11:00", "1709287200.0", *(f"1709287200{'000' * count}" for count in range(4)), "0", "-1"]
    expected = [1709287200 * 10**6] * 6 + [MISSING] * 2
    assert TimeFormat(zone="Europe/Paris").parse(pa.array(spelled)).tolist() == expected
    assert TimeFormat().parse(pa.array(map(int, spelled[2:]))).tolist() == expected[2:]
    assert TimeFormat("seconds").parse(pa.array([0])).tolist() == [0]


def test_missing_and_unreadable_times_are_told_apart():
    bad = ["2023-02-29", "2024-13-01", "2024-01-01 24:00", "2024-01-01 10:61", "0000-00-00", "soon", "1e30"]
    found = TimeFormat().parse(pa.array(["", None, "NaT", "?", *bad]), ["?"])
    assert found.tolist() == [MISSING] * 4 + [UNREADABLE] * len(bad)
    assert TimeFormat("seconds").parse(pa.array(["", "1700000000000", "x"])).tolist() == [MISSING, *[UNREADABLE] * 2]
    assert TimeFormat("%y%m%d%H").parse(pa.array(["1410210"])).tolist() == [UNREADABLE]


@pytest.mark.parametrize(
    ("format", "zone", "message"),
    [
        ("%Y-%m-%d %Q", "UTC", "'%Q'"),
        ("yyyy-MM-dd", "UTC", "a year, a month and a day"),
        ("%F %I", "UTC", "%I with %p"),
        (None, "Mars/Olympus", "unknown"),
        (None, "../UTC", "unknown"),
    ],
)
def test_bad_settings_are_refused(format, zone, message):
    with pytest.raises(ValueError, match=message):
        TimeFormat(format, zone)
