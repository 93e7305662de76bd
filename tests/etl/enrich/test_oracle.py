"""`enrich` against brute force, on random events with ties, missing keys, late clicks and one very large key."""

import hashlib
import json
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctrmill
from ctrmill.etl.enrich import blocks, lookups
from tests.support import events
from tests.support.events import SPEC, START, WITHIN, in_small_pieces, save, written


def enrich(folder, tables, logs=None, spec=SPEC, **flags):
    folder.mkdir(exist_ok=True)
    sides = {name: save(folder, name, rows) for name, rows in tables.items()}
    own = sides.pop("events")
    return ctrmill.enrich(logs or own, spec=spec, out=folder / "out", tables=sides, **flags)


def content(done):
    return [path.read_bytes() for folder in (done.path, *done.latest) for path in sorted(Path(folder).iterdir())]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder, tables = tmp_path_factory.mktemp("whole"), events.draw(0)
    return tables, enrich(folder, tables, latest=folder / "latest")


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
        expected = events.latest(tables, row["user"]) | {"user": row["user"]}
        assert row == {name: value for name, value in expected.items() if name not in ("spent", "regulars")}
    assert folders["by-all"] == [{"regulars": events.latest(tables, None)["regulars"]}]
    assert len(folders["by-shelf-user"]) >= 7
    for row in folders["by-shelf-user"]:
        assert row["spent"] == events.latest(tables, row["user"], row["shelf"])["spent"]


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.integers(30, 150), st.sampled_from([15, 40, 300]), st.booleans())
def test_any_events_give_the_oracles_values(tmp_path_factory, seed, rows, seconds, small):
    tables = events.draw(seed, rows, seconds)
    with in_small_pieces() if small else nullcontext():
        done = enrich(tmp_path_factory.mktemp("any"), tables)
    assert written(done.path) == events.expected(tables)


def test_cutting_large_keys_into_slices_changes_no_byte(whole, tmp_path):
    (tables, before), found, choose = whole, [], lookups._Shares.of

    def noting(*arguments):
        found.append(choose(*arguments))
        return found[-1]

    rows = blocks.BLOCK_ROWS
    with (
        in_small_pieces(),
        mock.patch.object(blocks, "BLOCK_ROWS", rows),
        mock.patch.object(lookups._Shares, "of", noting),
    ):
        done = enrich(tmp_path, tables, latest=tmp_path / "latest")
    assert min(shares.count for shares in found) > 1 and max(shares.slices for shares in found) > 5
    assert [Path(file).read_bytes() for file in done.files] == [Path(file).read_bytes() for file in before.files]
    for now, then in zip(done.latest, before.latest, strict=True):
        assert sorted(written(now), key=str) == sorted(written(then), key=str)


def test_spark_goes_on_from_a_state_to_the_same_bytes(spark, tmp_path):
    tables, found = events.draw(2, 120), []
    spec = SPEC | {"joins": SPEC["joins"][1:], "histories": SPEC["histories"][2:4], "counts": SPEC["counts"][1:3]}
    del tables["items"]
    days = [[row for row in tables["events"] if (row["time"] - START) // 30 == day] for day in range(3)]
    for name, session in (("local", None), ("spark", spark)):
        for day, rows in enumerate(days):
            folder = tmp_path / f"{name}-{day}"
            flags = {"state": tmp_path / name, "latest": folder / "latest", "spark": session if day == 1 else None}
            with in_small_pieces() if day == 1 else nullcontext():
                found.append(content(enrich(folder, tables | {"events": rows}, spec=spec, **flags)))
    assert found[:3] == found[3:] and len(found[1]) > 3


def test_generated_events_give_what_spark_sql_gave_in_0_2_0(tmp_path):
    ctrmill.synth(rows=1500, days=2, kind="events", out=tmp_path / "in")
    flags = {"spec": tmp_path / "in/spec.toml", "until": "2024-01-03", "latest": tmp_path / "latest"}
    done = ctrmill.enrich(tmp_path / "in/impressions", out=tmp_path / "out", **flags)
    tables = map(pq.read_table, (done.path, *sorted(done.latest)))
    text = json.dumps([(list(map(str, table.schema.types)), table.to_pydict()) for table in tables])
    assert hashlib.sha256(text.encode()).hexdigest()[:32] == "9c8005c464c6cab61fe7bf1ce10ad0a0"


def test_a_new_day_with_another_future_changes_no_earlier_feature(whole, tmp_path):
    """From `now` on, all tables hold other rows. Only the new day is written, and it equals a whole run's."""
    (tables, before), other, midnight, now = whole, events.draw(1), START + 30, START + 60
    mixed = dict(tables)
    for name, time in (("events", "time"), ("clicks", "time"), ("prices", "changed")):
        edge = now + (name == "events")  # the rows at `now` stay, and what else happens at that instant changes
        mixed[name] = [row for row in tables[name] if row[time] < edge] + [r for r in other[name] if r[time] >= edge]
    old = [row for row in mixed["events"] if row["time"] < midnight]
    new = [row for row in mixed["events"] if row["time"] >= midnight]
    done = enrich(tmp_path, mixed, save(tmp_path, "new", new), earlier=save(tmp_path, "old", old))

    rows = written(done.path)
    assert rows == [row for row in events.expected(mixed) if int(row["time"]) >= midnight]
    assert done.held_back == sum(row["time"] + WITHIN > events.end_of(mixed) for row in new)

    def features(rows):
        return [row | dict.fromkeys(done.labels) for row in rows if midnight <= int(row["time"]) <= now]

    assert len(features(rows)) > 100
    assert features(rows) == features(written(before.path))
