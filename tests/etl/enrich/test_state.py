"""`enrich --state`: a day at a time gives the rows of one run, and nothing that goes wrong spoils the state."""

import errno
import json
import os
import shutil
import signal
import subprocess
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest

import ctrmill
from ctrmill.etl.enrich import state, writing
from ctrmill.formats.core.storage import files, locks
from tests.support import events
from tests.support.events import SPEC, START, in_small_pieces, save, written
from tests.support.processes import python

DAY = 86_400
SHOP = {
    "time": "time",
    "outcomes": [{"name": "click", "logs": "clicks", "on": ["request"], "within": "2h"}],
    "histories": [{"name": "clicked", "by": ["user"], "of": "request", "where": "click = 1", "max_items": 2}],
    "counts": [{"name": "ever", "by": ["user"]}, {"name": "lately", "by": ["request"], "over": "1d"}],
}


@pytest.mark.parametrize(
    ("seed", "cuts", "lag", "small"),
    [(1, (1, 20, 41), 25, False), (2, (31,), 4, True), (3, (29, 30, 59), 0, False), (4, (10, 45), 12, True)],
)
def test_day_by_day_gives_the_rows_of_one_run_each_once(tmp_path, seed, cuts, lag, small):
    """The clicks come `lag` seconds behind. Each side log has only its new rows, so the others are in the state."""
    folder, tables, rows = tmp_path, events.draw(seed, 150, 60), []
    edges = [0, *(START + cut for cut in cuts), 2 * START]
    tables["events"].sort(key=lambda row: sum(row["time"] >= edge for edge in edges))
    for day, (low, high) in enumerate(zip(edges, edges[1:], strict=False)):  # noqa: RUF007
        logs = {"items": save(folder, "items", tables["items"])}
        for name, time, behind in (("events", "time", 0), ("clicks", "time", lag), ("prices", "changed", 0)):
            own = [row for row in tables[name] if low <= row[time] + behind < high]
            logs[name] = save(folder, f"{name}-{day}", own, tables[name][0])
        flags = {"state": folder / "state", "out": folder / f"out-{day}", "latest": folder / f"latest-{day}"}
        with in_small_pieces() if small else nullcontext():
            done = ctrmill.enrich(logs.pop("events"), spec=SPEC, tables=logs, **flags)
        rows += written(done.path)
    assert sorted(rows, key=lambda row: int(row["id"])) == sorted(
        events.expected(tables), key=lambda row: int(row["id"])
    )
    assert done.held_back == 150 - len(rows)
    for row in written(folder / f"latest-{day}" / "by-user"):
        expected = events.latest(tables, row.pop("user"))
        assert row == {name: expected[name] for name in row}


def add_day(day):
    """Write a day of hourly events, of which every third is clicked."""
    shown = [{"request": f"r{day}-{n}", "time": START + DAY * day + 3600 * n, "user": f"u{n % 2}"} for n in range(24)]
    for name, rows in (("shown", shown), ("clicks", [row | {"time": row["time"] + 60} for row in shown[2::3]])):
        Path(name).mkdir(exist_ok=True)
        save(Path(name), f"day_{day:02d}", rows)
    return f"shown/day_{day:02d}.csv"


def night(logs, **flags):
    return ctrmill.enrich(logs, **{"spec": SHOP, "state": "state", "out": "out", "overwrite": True} | flags)


def stored():
    return {path: path.read_bytes() for name in ("state", "out") for path in Path(name).rglob("*") if path.is_file()}


@pytest.fixture
def two_nights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [night(add_day(day)).rows for day in range(2)] == [22, 24]
    return stored()


def test_a_later_night_reads_and_keeps_no_more_than_an_early_one(two_nights):
    sizes = []
    for day in range(2, 9):
        add_day(day)
        for path in (Path(name, f"day_{day - 1:02d}.csv") for name in ("shown", "clicks")):
            info = path.stat()
            path.write_bytes(b"\0" * info.st_size)  # so it must not be read again
            os.utime(path, ns=(info.st_atime_ns, info.st_mtime_ns))
        done = night("shown")
        tables = json.loads(Path("state/state.json").read_text())["tables"]
        sizes.append({name: sum(part["rows"] for part in parts) for name, parts in tables.items()})
    assert sizes[0] == sizes[-1] and sorted(os.listdir("state")) == [".lock", "run-9", "state.json"]
    assert (done.rows, done.held_back, done.held_by, written("out")[-1]["ever"]) == (24, 2, "clicks", 8 * 12 + 10)


def test_the_same_day_again_changes_nothing(two_nights, caplog):
    shutil.copy("shown/day_01.csv", "copy.csv")
    for logs in ("shown/day_01.csv", "shown", "copy.csv"):
        assert (night(logs).rows, stored()) == (0, two_nights)
    assert "no event is new" in caplog.text
    assert (night("copy.csv", out="other").rows, written("other"), stored()) == (0, [], two_nights)
    assert night("copy.csv", out="rest", until=START + 9 * DAY).rows == 2


def test_an_earlier_day_a_changed_log_or_a_changed_spec_is_refused(two_nights):
    with pytest.raises(ctrmill.DataError, match=r"24 new rows .* where the state ends.*To rebuild"):
        night(add_day(-1))
    with pytest.raises(ctrmill.UsageError, match=r"The spec has changed.*To rebuild"):
        night(add_day(2), spec=SHOP | {"columns": {"one": "1"}})
    with open("shown/day_01.csv", "a") as log:
        log.write(f"late,{START + 2 * DAY - 1},u0\n")
    with pytest.raises(ctrmill.DataError, match=r"To rebuild"):
        night("shown/day_01.csv")
    with pytest.raises(ctrmill.UsageError, match="for a state's first run"):
        night("shown/day_02.csv", earlier="shown")
    with pytest.raises(ctrmill.UsageError, match="is not empty"):
        night("shown/day_02.csv", state="shown")
    assert stored() == two_nights


def test_a_log_that_has_grown_is_refused_though_all_its_rows_were_held_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log, spec = add_day(0), SHOP | {"outcomes": [SHOP["outcomes"][0] | {"within": "7d"}]}
    assert night(log, spec=spec).held_back == 24
    with open(log, "a") as file:
        file.write(f"late,{START + DAY - 1},u0\n")
    with pytest.raises(ctrmill.DataError, match="its rows would repeat"):
        night(log, spec=spec)


def test_a_held_day_is_refused_in_another_file_and_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log, spec = add_day(0), SHOP | {"outcomes": [SHOP["outcomes"][0] | {"within": "7d"}]}
    night(log, spec=spec)
    header, *rows = (tmp_path / log).read_text().splitlines(keepends=True)
    (tmp_path / "again.csv").write_text("".join([header, *reversed(rows)]))
    with pytest.raises(ctrmill.DataError, match=r"24 of the 24 rows .* holds back a row with the same time"):
        night("again.csv", spec=spec)


def test_rows_of_an_overlapping_file_that_are_held_back_already_do_not_repeat(two_nights):
    held = [{"request": f"r1-{n}", "time": START + DAY + 3600 * n, "user": f"u{n % 2}"} for n in (22, 23)]
    with open(log := add_day(2), "a") as file:
        file.writelines(",".join(map(str, row.values())) + "\n" for row in (*held, held[0] | {"user": "other"}))
    with pytest.raises(ctrmill.DataError, match=r"2 of the 27 rows .* holds back .*day_02.csv, line 26"):
        night(log)
    assert night(log, max_rejected=0.1).rejected == 2
    found = [(row["request"], row["user"]) for row in written("out") if row["request"].startswith("r1-")]
    assert found == [("r1-22", "u0"), ("r1-23", "u1"), ("r1-22", "other")]


def test_the_parts_of_a_day_with_dates_may_have_equal_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for users in ("ab", "abc"):
        done = night(
            pa.table({"time": ["2024-03-02"] * len(users), "user": [*users]}), spec={"time": "time"}, until=START
        )
    assert (done.held_back, done.rejected) == (5, 0)


def test_a_late_row_among_the_held_ones_takes_its_place_and_an_older_one_is_left_out(two_nights):
    with open(log := add_day(2), "a") as file:
        file.write(f"late,{START + 2 * DAY - 9000},u0\nlater,{START + DAY},u0\n")
    assert night(log, max_rejected=0.1).rejected == 1
    found = {row["request"]: row["ever"] for row in written("out")}
    assert (found["late"], found["r1-22"], "later" in found) == (23, 24, False)


def test_columns_may_come_and_change_type_from_day_to_day(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = {"time": "time", "histories": [{"name": "seen", "by": ["user.id"], "of": "item"}]}
    night(pa.table({"time": [START, START + 9], "user": [{"id": 7}] * 2, "item": [1, 2]}), spec=spec, until=START)
    night(pa.table({"time": [START + 10], "user": [{"id": 7, "age": 3}], "item": ["x"], "new": [True]}), spec=spec)
    assert written("out") == [
        {"time": START + 9, "user": {"id": 7, "age": None}, "item": "2", "new": None, "seen": ["1"]},
        {"time": START + 10, "user": {"id": 7, "age": 3}, "item": "x", "new": True, "seen": ["1", "2"]},
    ]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(state.NextState, "_summaries"), (state.EnrichState, "prepare"), (writing.OutputFolder, "publish")],
)
def test_a_full_disk_leaves_the_state_and_the_output(two_nights, owner, name):
    with (
        mock.patch.object(owner, name, side_effect=OSError(errno.ENOSPC, "full")),
        pytest.raises(OSError, match="full"),
    ):
        night(add_day(2))
    assert stored() == two_nights


def test_a_state_may_be_in_an_object_store(two_nights, gcs):
    for day in range(2):
        night(f"shown/day_{day:02d}.csv", state=f"{gcs.uri}/state", out="other")
    assert written("other")[-22:] == written("out")[-22:] and files.exists(f"{gcs.uri}/state/run-2")
    assert not files.exists(f"{gcs.uri}/state/run-1")


KILLED = """
import json, os, signal, sys, ctrmill
from ctrmill.etl.enrich import writing
writing.OutputFolder.publish = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
ctrmill.enrich(sys.argv[1], spec=json.loads(sys.argv[2]), state="state", out="out", overwrite=True)
"""


@pytest.mark.slow
def test_a_killed_run_leaves_both_and_the_next_ends_as_an_unbroken_one(two_nights):
    log = add_day(2)
    assert subprocess.run(python(KILLED, log, json.dumps(SHOP))).returncode == -signal.SIGKILL
    assert two_nights.items() < stored().items()
    night(log)
    assert written("out") == written(ctrmill.enrich("shown", spec=SHOP, out="whole").path)[-24:]
    assert sorted(os.listdir("state")) == [".lock", "run-3", "state.json"]


def test_a_damaged_a_newer_or_a_busy_state_is_refused(two_nights):
    log, record = add_day(2), Path("state/state.json")
    with locks.lock("state", ""), pytest.raises(ctrmill.UsageError, match="Another `enrich`"):
        night(log)
    next(Path("state").glob("*/counts.0-*")).write_bytes(b"PAR1")
    with pytest.raises(ctrmill.DataError, match=r"counts.0-.* has 4 bytes.*To rebuild"):
        night(log)
    record.write_text(record.read_text().replace('"layout": 1', '"layout": 2'))
    with pytest.raises(ctrmill.DataError, match="has layout 2"):
        night(log)
