"""Calendar parts by the standard library, and times at which they are easy to get wrong."""

from datetime import UTC, datetime
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np

ZONES = ["UTC", "America/New_York", "Australia/Lord_Howe", "Pacific/Apia"]


def parts_of(second, zone):
    moment = datetime.fromtimestamp(second, ZoneInfo(zone))
    plain = {name: getattr(moment, name) for name in ("minute", "hour", "day", "month", "year")}
    return plain | {
        "weekday": moment.weekday(),
        "weekend": int(moment.weekday() >= 5),
        "day_of_year": moment.timetuple().tm_yday,
        "week": moment.isocalendar().week,
        "quarter": (moment.month - 1) // 3 + 1,
    }


@cache
def awkward_seconds(zone):
    """Around changes of the clocks, year ends and leap days, and at random from 1938 to 2096."""
    marks = [datetime(year, month, 1, tzinfo=UTC).timestamp() for year in (1970, 2021, 2024, 2100) for month in (1, 3)]
    for year in (2011, 2024, 2050):
        days = int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) + np.arange(367) * 86_400
        offsets = np.array([datetime.fromtimestamp(day, ZoneInfo(zone)).utcoffset() for day in days.tolist()])
        marks += days[1:][offsets[1:] != offsets[:-1]].tolist()
    near = np.array(marks, np.int64)[:, None, None] + np.arange(-50, 30)[:, None] * 1800 + [-1, 0]
    return np.concatenate([near.ravel(), np.random.default_rng(0).integers(-(10**9), 4 * 10**9, 500)])
