"""`enrich` against brute force, on random events with ties, missing keys, late clicks and one very large key."""

from pathlib import Path
from unittest import mock

import pytest

import ctrmill
from ctrmill.etl.enrich import timeline
from tests.support import events
from tests.support.events import SPEC, START, WITHIN, save, written

pytestmark = pytest.mark.slow


def enrich(spark, folder, tables, logs=None, **flags):
    folder.mkdir(exist_ok=True)
    sides = {name: save(folder, name, rows) for name, rows in tables.items()}
    own = sides.pop("events")
    return ctrmill.enrich(logs or own, spec=SPEC, out=folder / "out", tables=sides, spark=spark, **flags)


@pytest.fixture(scope="module")
def whole(spark, tmp_path_factory):
    folder, tables = tmp_path_factory.mktemp("whole"), events.draw(0)
    return tables, enrich(spark, folder, tables, latest=folder / "latest")


def test_every_value_is_the_oracles(whole):
    tables, done = whole
    rows = events.expected(tables)
    assert written(done.path) == rows
    assert done.columns[:7] == ["id", "time", "user", "item", "shelf", "price", "click"]
    assert (done.rows, done.held_back) == (len(rows), 400 - len(rows)) and done.held_back > 10
    assert done.positives == {"click": sum(row["click"] for row in rows)}
    assert done.unmatched["joins.0"] == sum(row["item"] in (None, "007") for row in rows) / len(rows)
    assert done.labels == ["click", "gain"]


def test_latest_values_are_those_just_after_the_logs_end(whole):
    tables, done = whole
    folders = {Path(path).name: written(path) for path in done.latest}
    assert [row["user"] for row in folders["by-user"]] == ["a", "b", "big", "c", "d", "e", "f"]
    for row in folders["by-user"]:
        assert row | {"spent": 0} == events.latest(tables, row["user"]) | {"user": row["user"]}
    assert len(folders["by-shelf-user"]) >= 7
    for row in folders["by-shelf-user"]:
        assert row["spent"] == events.latest(tables, row["user"], row["shelf"])["spent"]


def test_cutting_large_keys_into_slices_changes_no_byte(spark, whole, tmp_path):
    tables, before = whole
    cuts, find = [], timeline.Slices.of

    def noting(rows, count):
        with mock.patch.object(timeline, "SLICE_ROWS", 12):
            cuts.append(len((slices := find(rows, count)).cuts))
        return slices

    with mock.patch.object(timeline.Slices, "of", noting), mock.patch.object(timeline, "CHUNK_FACTS", 4):
        done = enrich(spark, tmp_path, tables)
    assert len(cuts) == 4 and min(cuts) > 5
    assert written(done.path) == written(before.path)
    assert [Path(file).read_bytes() for file in done.files] == [Path(file).read_bytes() for file in before.files]


def test_a_new_day_with_another_future_changes_no_earlier_feature(spark, whole, tmp_path):
    """From `now` on, all tables hold other rows. Only the new day is written, and it equals a whole run's."""
    (tables, before), other, midnight, now = whole, events.draw(1), START + 30, START + 60
    mixed = dict(tables)
    for name, time in (("events", "time"), ("clicks", "time"), ("prices", "changed")):
        edge = now + (name == "events")  # the rows at `now` stay, and what else happens at that instant changes
        mixed[name] = [row for row in tables[name] if row[time] < edge] + [r for r in other[name] if r[time] >= edge]
    old = [row for row in mixed["events"] if row["time"] < midnight]
    new = [row for row in mixed["events"] if row["time"] >= midnight]
    done = enrich(spark, tmp_path, mixed, save(tmp_path, "new", new), earlier=save(tmp_path, "old", old))

    rows = written(done.path)
    assert rows == [row for row in events.expected(mixed) if int(row["time"]) >= midnight]
    assert done.held_back == sum(row["time"] + WITHIN > events.end_of(mixed) for row in new)

    def features(rows):
        return [row | dict.fromkeys(done.labels) for row in rows if midnight <= int(row["time"]) <= now]

    assert len(features(rows)) > 100
    assert features(rows) == features(written(before.path))
