"""Labels are never guessed: logs that lag, stray times, and times of different precision."""

from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest

import ctrmill
from tests.support.events import save, written

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def at(minutes):
    return (datetime(2024, 3, 1, tzinfo=UTC) + timedelta(minutes=minutes)).isoformat()


def label(shown, clicks, within, zone="UTC", **flags):
    """Enrich events that have these times. `clicks` has pairs of an event's number and a time."""
    save(Path(), "shown", [{"request": number, "time": time} for number, time in enumerate(shown)])
    save(Path(), "clicks", [{"request": number, "time": time} for number, time in clicks], ["request", "time"])
    outcome = {"name": "y", "logs": "clicks.csv", "on": ["request"], "within": within}
    counts = [{"name": "n", "by": [], "over": "1d"}, {"name": "hits", "by": [], "sum": "y"}]
    spec = {"time": "time", "zone": zone, "outcomes": [outcome], "counts": counts}
    return ctrmill.enrich("shown.csv", spec=spec, out="out", overwrite=True, **flags)


def column(name):
    return [row[name] for row in written("out")]


def test_rows_wait_for_a_log_that_lags_unless_it_is_said_to_be_whole(caplog):
    shown, clicks = map(at, range(600)), [(n, at(n + 1)) for n in range(240)]
    done = label(shown := list(shown), clicks, "30m")
    assert (column("y"), done.held_back, done.held_by) == ([1] * 211, 389, "clicks.csv")
    assert "clicks.csv ends 6.0 hours before the events" in caplog.text
    assert label(shown, clicks, "30m", until=at(600)).rows == 571
    done = label(shown, [], "30m")
    assert (done.rows, done.held_back, done.next_since) == (0, 600, "2024-03-01T00:00:00Z")


@pytest.mark.parametrize("strays", [["2038-01-19T03:14:07Z"], [at(600), at(3000), "9999-12-31T00:00:00Z"]])
@pytest.mark.parametrize("stray_events", [0, 1])
def test_a_few_stray_times_move_nothing(strays, stray_events):
    shown, clicks = list(map(at, range(121))), [(n, at(n + 0.5)) for n in range(0, 120, 4)]
    expected = label(shown, clicks, "30m", latest="latest"), written("out"), written("latest/by-all")
    done = label(shown + strays * stray_events, clicks + [(1, time) for time in strays], "30m", latest="latest")
    assert (done.next_since, written("out"), written("latest/by-all")) == (expected[0].next_since, *expected[1:])
    assert (done.rows, expected[2]) == (87, [{"n": 121, "hits": 30}])


@pytest.mark.parametrize(
    ("shown", "clicked", "within", "expected"),
    [
        ("2024-03-01T09:00:00", "2024-03-01", "2d", 1),
        ("2024-03-01T09:00:00", "2024-03-03", "2d", 1),
        ("2024-03-01T23:00:00", "2024-03-04", "2d", 0),
        ("2024-03-01T00:30:00", "2024-02-29", "2d", 0),
        ("2024-10-27T15:00:00", "2024-10-27", "1d", 1),  # that day has 25 hours
        ("2024-03-01", "2024-03-03T23:59:00", "2d", 1),
        ("2024-03-01T00:00:01.200", "2024-03-01T00:00:01", "5s", 1),
        ("2024-03-01T00:00:01.200", "2024-03-01T00:00:01.100", "5s", 0),
        ("2024-03-01T10:00:30", "2024-03-01 10:00", "5m", 1),
        ("2024-03-01T10:00:30", "2024-03-01T10:00:00", "5m", 0),
    ],
)
def test_times_are_compared_at_the_coarser_precision(shown, clicked, within, expected):
    label([shown], [(0, clicked)], within, "Europe/Paris", until="2025-01-01")
    assert column("y") == [expected]


def test_an_outcome_with_a_date_is_known_when_that_day_ends_and_needs_a_window_of_days():
    shown, clicks = ["2024-03-01T01:00:00", "2024-03-01T23:00:00", "2024-03-02T00:00:00"], [(0, "2024-03-01")]
    label(shown, clicks, "1d", until="2025-01-01")
    assert column("hits") == [0, 0, 1]
    with pytest.raises(ctrmill.DataError, match=r"outcomes.0: the times of clicks.csv go in steps of 86400 s"):
        label(shown, clicks, "30m")


@pytest.mark.parametrize(
    ("days", "keys", "expected"),
    [
        (["2024-03-01", "2024-03-02"], {}, 1),
        ([date(2024, 3, 1), date(2024, 3, 2)], {}, 1),
        ([20240301, 20240302], {"time_format": "%Y%m%d"}, 1),
        ([datetime(2024, 3, 2) - timedelta(n) for n in reversed(range(100))], {}, 99),
        ([datetime(2024, 3, 1), datetime(2024, 3, 2)], {}, 2),
        (["2024-03-01", "2024-03-02"], {"delay": "0s"}, 2),
        (["2024-03-01", "2024-03-02"], {"delay": "26h"}, None),
    ],
)
def test_a_side_tables_date_is_known_when_that_day_ends(days, keys, expected):
    totals = pa.table({"day": days, "item": ["i"] * len(days), "total": range(1, len(days) + 1)})
    spec = {"time": "time", "joins": [{"logs": "totals", "on": ["item"], "time": "day", **keys}]}
    ctrmill.enrich(pa.table({"time": [at(25 * 60)], "item": ["i"]}), spec=spec, out="out", tables={"totals": totals})
    assert column("total") == [expected]


def test_where_writes_only_the_views_of_a_log_that_holds_their_outcomes_too():
    kinds = ["view", "cart", "view", "view", "cart", "view", "view"]
    rows = [{"user": "ann", "kind": kind, "time": at(10 * n)} for n, kind in enumerate(kinds)]
    outcome = {"name": "y", "logs": "days", "on": ["user"], "within": "15m", "where": "kind = 'cart'"}
    counts = [{"name": "carts", "by": ["user"], "where": "kind = 'cart'"}]
    spec, found = {"time": "time", "where": "kind = 'view'", "outcomes": [outcome], "counts": counts}, []
    Path("days").mkdir()
    for day, own in enumerate((rows[:3], rows[3:])):
        save(Path("days"), f"day_{day}", own)
        ctrmill.enrich("days", spec=spec, state="state", out="out", overwrite=True)
        found += [(row["kind"], row["y"], row["carts"]) for row in written("out")]
    assert found == [("view", 1, 0), ("view", 0, 1), ("view", 1, 1)]
    with pytest.raises(ctrmill.UsageError, match=r"spec\.where: .*'sort'"):
        ctrmill.enrich("days", spec=spec | {"where": "sort = 'view'"}, out="other")
