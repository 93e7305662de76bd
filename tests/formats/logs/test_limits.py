"""Odd times, keys and nesting that the source settles, and the limits past which it refuses a log."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.etl.stages import reader
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.logs.decoding import common_types, verdicts
from ctrmill.formats.logs.opening import lines
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.logs.source import open_columns
from ctrmill.formats.store.versions import open_version
from tests.support import clicks
from tests.support.logs_rig import SMALL, read, recipe_of, save

TIMED = recipe_of("time = 't'\ncategories = [{fields = ['c']}]")


def timed(folder, *times):
    return read(save(folder / "log", "t,c\n" + "".join(f"{time},a\n" for time in times)), TIMED)


def test_zero_is_no_time_among_recent_ones_and_is_one_among_small_numbers(tmp_path):
    recent = timed(tmp_path, 0, 1_709_251_200, -1)
    assert (recent.column("instant"), [bad["line"] for bad in recent.rejected]) == ([1_709_251_200 * 10**6], [2, 4])
    assert timed(tmp_path, 0, 5).column("instant") == [0, 5_000_000]


@pytest.mark.parametrize(
    ("times", "doubt"), [((45352.5, 45354), "spreadsheet's days"), ((20240131, 20240201), "dates")]
)
def test_numbers_that_may_not_count_from_1970_need_a_format(times, doubt, tmp_path, caplog):
    with pytest.raises(DataError, match=f"'t' runs from {times[0]} to {times[1]}, which may be .*{doubt}"):
        timed(tmp_path, *times)
    with pytest.raises(DataError, match=f"{doubt}.* `format` of its"):
        ctrmill.prepare(tmp_path / "log", recipe={"times": [{"fields": ["t"]}]}, out=tmp_path / "store")
    read(tmp_path / "log", recipe_of("times = [{fields = ['t']}]"))  # a trained run's recipe can no longer be changed
    assert doubt in caplog.text


def test_timestamps_with_no_zone_beside_others_are_in_the_given_zone():
    naive, kind = pa.array([9 * 3600], pa.timestamp("s")), pa.timestamp("ms", "Europe/Paris")
    assert common_types.conformed(naive, common_types.common_type(naive.type, kind), "Asia/Tokyo")[0].value == 0


def test_keys_and_members_that_first_appear_late_are_columns(tmp_path):
    rows = [{"a": 1, "user": {"id": 1}}] * 5000 + [{"a": 1.5, "user": {"app": "x"}, "hist": [{"item": 3}]}]
    (log,) = open_columns([str(path := save(tmp_path / "log", clicks.json_lines(rows)))], Reading())
    user, hist = pa.struct({"id": pa.int64(), "app": pa.string()}), pa.list_(pa.struct({"item": pa.int64()}))
    assert log.schema == pa.schema({"a": pa.float64(), "user": user, "hist": hist})
    recipe = recipe_of("categories = [{fields = ['user.id', 'user.app']}]\nlists = [{fields = ['hist.item']}]")
    assert read(path, recipe).rows[-2:] == [
        {"user.id": "1", "user.app": "", "hist.item": [], "row": 4999},
        {"user.id": "", "user.app": "x", "hist.item": ["3"], "row": 5000},
    ]


def test_convert_joins_structs_that_differ_and_loses_no_bad_line(tmp_path):
    (tmp_path / "in").mkdir()
    for name, device in (("a", {"os": "x"}), ("b", {"app": 2, "os": "y"})):
        pq.write_table(pa.table({"device": [device]}), tmp_path / "in" / name)
    found = ctrmill.read_batches(tmp_path / "in").read_all()["device"].to_pylist()
    assert found == [{"os": "x", "app": None}, {"os": "y", "app": 2}]
    with pytest.raises(DataError, match="line 3: 1 fields, not 2"):
        ctrmill.convert(save(tmp_path / "log", "y,c\n1,a\n0\n1,b\n"), tmp_path / "out", format="parquet")


def test_a_lineage_from_before_respelling_keeps_its_values_and_a_new_one_gets_another_id(tmp_path):
    def values(path):
        return set(pq.read_table(f"{path}/vocabulary.parquet")["value"].to_pylist()) - {None, ""}

    recipe = {"labels": ["y"], "min_count": 1, "categories": [{"fields": ["c"]}]}
    request = {"recipe": recipe, "out": tmp_path / "store", "split": (1, 0, 0)}
    log = save(tmp_path / "log", "y,c\n1,7\n0,7.0\n1,\\N\n")
    old = ctrmill.prepare(log, **request | {"recipe": recipe | {"as_written": True}}).path
    manifest = json.loads((stored := tmp_path / old / "manifest.json").read_text())
    del manifest["recipe"]["as_written"], manifest["checksum"]
    stored.write_text(json.dumps(manifest | {"layout": 2}))
    child = ctrmill.prepare(save(tmp_path / "next", "y,c\n1,8.0\n0,7.0\n"), parent=old, **request).path
    assert (values(child), open_version(child).recipe.as_written) == ({"7", "7.0", "8.0", "\\N"}, True)
    new = ctrmill.prepare(log, **request)
    assert values(new.path) == {"7"} and not ctrmill.prepare(log, **request).built


@pytest.mark.parametrize("log", ["y\ttags\n1\t1|2|3\n0\t1|2\n", '{"y":1,"tags":[1,2,3]}\n{"y":0,"tags":[1,2]}\n'])
def test_a_list_over_the_limit_rejects_its_row(log, tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "MAX_ITEMS", 2)
    found = read(save(tmp_path / "log", log), recipe_of("labels = ['y']\nlists = [{fields = ['tags']}]"))
    assert (found.column("tags"), found.rejected[0]["reason"]) == ([["1", "2"]], "'tags' holds over 2 items, the limit")


@pytest.mark.parametrize(
    ("good", "bad"), [("1,2,a\n", "x\n"), ("1,2,a\n", "7,2,a\n"), ('{"y":1,"n":2,"c":3}\n', "{\n")]
)
def test_a_flood_of_bad_lines_is_refused_where_it_starts(good, bad, tmp_path, monkeypatch):
    monkeypatch.setattr(verdicts, "MAX_BAD_ROWS", 500)
    with pytest.raises(DataError, match=r"line 301: .* Most rows near it are bad"):
        read(save(tmp_path / "log", gzip.compress((good * 300 + bad * 600).encode())), SMALL)
    assert len(read(save(tmp_path / "log", good * 700 + bad * 600), SMALL).rejected) == 600


def test_prepare_stops_reading_a_piece_that_is_far_over_the_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_BLOCK_LINES", 300)
    monkeypatch.setattr(reader, "_REJECTED_BYTES", 0)
    log = save(tmp_path / "log", "1,2,a\n1,2,b\n1,2,c,d\n" * 1000)
    assert read(log, SMALL).count == 3000
    with pytest.raises(DataError, match=r"(?s)^100 of 3,000 rows .*Reading stopped there"):
        ctrmill.prepare(log, recipe={"columns": ["y", "_", "c"], "categories": [{"fields": ["c"]}]}, out=tmp_path / "s")


def test_a_quote_that_stays_open_for_a_whole_block_spoils_only_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_BLOCK_LINES", 300)
    found = read(save(tmp_path / "log", "1,2,a\n" * 300 + '1,2,"open\n' + "1,2,a\n" * 700), SMALL)
    assert (len(found.rows), [bad["line"] for bad in found.rejected]) == (1000, [301])


def test_a_zip_that_has_lost_bytes_is_called_damaged(tmp_path):
    whole = clicks.zipped(a=clicks.text())
    with pytest.raises(DataError, match="is damaged"):
        read(save(tmp_path / "log", whole[:200] + whole[205:]), SMALL)
