"""Delta and Iceberg tables as logs. What their own libraries read from them is the oracle."""

import json
import pickle
import shutil
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake
from pyiceberg.transforms import DayTransform
from pyiceberg.types import LongType, StringType

import ctrmill
from ctrmill.formats.core import errors
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.logs.applying.blocks import read_blocks
from ctrmill.formats.logs.applying.inspection import open_logs
from ctrmill.formats.logs.reading import pieces
from ctrmill.jobs.nightly import job
from tests.support import lakehouse
from tests.support.lakehouse import clicks
from tests.support.logs_rig import read, recipe_of

RECIPE = 'labels = ["click"]\nkeys = ["id"]\nmin_count = 1\ncategories = [{fields = ["user", "day"]}]\n'
MAP = pa.map_(pa.string(), pa.struct({"a": pa.int64()}))
VECTORS = {"delta.enableDeletionVectors": "true"}


def by_id(table):
    return sorted(pa.table(table).to_pylist(), key=lambda row: row["id"])


def rows_of(table):
    return by_id(ctrmill.read_batches(table).read_all())


def ids(table, **flags):
    """As `prepare` reads them, with a piece for each row group."""
    return list(map(int, read(table, recipe_of(RECIPE), 1, **flags).column("id")))


@pytest.fixture
def prepare(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)

    def run(table, **flags):
        own = {} if "parent" in flags else {"recipe": tmp_path / "recipe.toml"}
        return ctrmill.prepare(table, out=tmp_path / "store", **({"split": (1, 0, 0)} | own | flags))

    return run


def two_days(kind, folder):
    """Ids 0 to 199 in two partitions, less the multiples of 7. Returns the table's version."""
    rows = pa.concat_tables([clicks(range(100)), clicks(range(100, 200), "2024-01-02")])
    if kind == "Delta":
        write_deltalake(folder, rows, partition_by=["day"])
        DeltaTable(folder).delete("user = 'u0'")
        return 1
    table = lakehouse.new_iceberg(folder, rows.schema)
    table.update_spec().add_identity("day").commit()
    table.append(rows)
    table.delete("user == 'u0'")
    return table.current_snapshot().snapshot_id


LIVE = [each for each in range(200) if each % 7]


@pytest.mark.parametrize("kind", ["Delta", "Iceberg"])
def test_a_table_gives_its_live_rows_and_the_manifest_its_version(kind, tmp_path, prepare, cli):
    table = tmp_path / "env=prod" / "a table"
    table.parent.mkdir()
    version = two_days(kind, table)
    assert ids(table) == LIVE
    assert ids(table, where="day > '2024-01-01'") == [each for each in LIVE if each >= 100]
    assert cli("init", table, "--json").json["labels"] == ["click"]
    assert ctrmill.head(table, rows=1, where="day = 2024-01-02").rows == clicks([100], "2024-01-02").to_pylist()
    ctrmill.convert(table, tmp_path / "parts", format="parquet", parts=3)
    assert pq.read_table(tmp_path / "parts")["id"].to_pylist() == LIVE
    built = prepare(table)
    assert built.rows["train"] == len(LIVE)
    (shown,) = cli("versions", "show", built.path, "--json").json["tables"]
    assert (shown["format"], shown["path"], shown["version"]) == (kind, str(table), version)
    with pytest.raises(UsageError, match=r"'user' is not a partition column .* are: day\."):
        ids(table, where="user = 'u1'")


@pytest.mark.parametrize("kind", ["Delta", "Iceberg"])
@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_a_table_is_read_from_an_object_store(kind, store, tmp_path, request, prepare):
    two_days(kind, tmp_path / "t")
    uri = f"{request.getfixturevalue(store).uri}/warehouse/t"
    for path in (tmp_path / "t").rglob("*.*"):
        files.copy(str(path), f"{uri}/{path.relative_to(tmp_path / 't')}")
    shutil.rmtree(tmp_path / "t")
    assert prepare(uri).rows["train"] == len(LIVE)
    with pytest.raises(UsageError, match=f"{kind} table at {uri},"):
        ids(f"{uri}/**/*.parquet")


@pytest.mark.slow
def test_the_commands_that_score_and_enrich_read_a_table(tmp_path, prepare, caplog):
    two_days("Delta", table := tmp_path / "t")
    version = prepare(table, split=(0.8, 0.2, 0)).path
    run = ctrmill.fit(version, out=tmp_path / "run", model="lr", max_steps=1, tensorboard=False).path
    ctrmill.predict(run, table, out=tmp_path / "scores.parquet", keep=["id"])
    assert list(map(int, pq.read_table(tmp_path / "scores.parquet")["id"].to_pylist())) == LIVE
    assert ctrmill.evaluate(run, table).rows == ctrmill.compare(run, run, table).rows == len(LIVE)
    (tmp_path / "spec.toml").write_text('time = "day"\ncounts = [{name = "n", by = ["user"]}]\n')
    ctrmill.enrich(table, spec=tmp_path / "spec.toml", out=tmp_path / "enriched")
    earlier = [sum(other < 100 <= each and other % 7 == each % 7 for other in LIVE) for each in LIVE]
    assert [(row["id"], row["n"]) for row in rows_of(tmp_path / "enriched")] == list(zip(LIVE, earlier, strict=True))
    DeltaTable(table).delete("user = 'u1'")  # every file is new, and its rows are not
    caplog.clear()
    ctrmill.evaluate(run, table)
    assert "was trained or validated on" in caplog.text


def test_delta_deletion_vectors_apply_in_every_row_group(tmp_path):
    small = WriterProperties(max_row_group_size=13)
    options = {"partition_by": ["day"], "configuration": VECTORS, "writer_properties": small, "mode": "append"}
    for start, day in ((0, "a b%"), (100, "c"), (200, "d")):
        write_deltalake(tmp_path, clicks(range(start, start + 100), day), **options)
    before, adds = read(tmp_path, recipe_of(RECIPE)).digest, lakehouse.delta_actions(tmp_path, "add")
    lakehouse.delete_by_vector(tmp_path, adds[0], [0, *range(12, 27), 50])
    lakehouse.delete_by_vector(tmp_path, adds[1], range(100))
    lakehouse.delete_by_vector(tmp_path, adds[2], [7, 99], inline=True)
    DeltaTable(tmp_path).create_checkpoint()
    expected = by_id(DeltaTable(tmp_path).scan())
    (tmp_path / "_delta_log" / f"{0:020d}.json").unlink()
    assert len(expected) == 181
    assert rows_of(tmp_path) == expected
    assert ids(tmp_path) == [row["id"] for row in expected]
    assert read(tmp_path, recipe_of(RECIPE)).digest != before


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_columns_follow_renames_drops_and_additions(mode, tmp_path):
    nested = {"s": [{"a": 1}, None], "l": [[{"a": 2}], None], "m": pa.array([[("k", {"a": 3})], None], MAP)}
    rows = pa.table({"id": [1, 2], "old": ["x", "y"], "again": [5, 6], "p": ["q", "r"], **nested})
    write_deltalake(tmp_path, rows, partition_by=["p"], configuration={"delta.columnMapping.mode": mode})
    (metadata,) = lakehouse.delta_actions(tmp_path, "metaData")
    schema = json.loads(
        metadata["schemaString"].replace('"name":"old"', '"name":"new"').replace('"name":"a"', '"name":"b"')
    )
    schema["fields"][2]["metadata"] = {"delta.columnMapping.id": 99, "delta.columnMapping.physicalName": "col-99"}
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "99"
    lakehouse.commit_to_delta(tmp_path, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    assert rows_of(tmp_path) == [
        {"id": 1, "new": "x", "again": None, "p": "q", "s": {"b": 1}, "l": [{"b": 2}], "m": [("k", {"b": 3})]},
        {"id": 2, "new": "y", "again": None, "p": "r", "s": None, "l": None, "m": None},
    ]
    assert read(tmp_path, recipe_of('categories = [{fields = ["s.b"]}]')).column("s.b") == ["1", ""]


@pytest.mark.parametrize("kind", ["Delta", "Iceberg"])
def test_partition_values_keep_their_types_nulls_and_odd_characters(kind, tmp_path):
    table, nine = tmp_path / "t", datetime(2024, 1, 2, 9, tzinfo=UTC)
    values = {"day": ["a b/c%=é", "007", None], "d": [date(2024, 1, 2), None, None], "t": [nine, None, nine]}
    values |= {"flag": [True, False, None], "price": [Decimal("1.50"), Decimal("2.00"), None], "n": [9, 10, None]}
    rows = pa.table({"id": [1, 2, 3], "click": [0, 1, 0], "user": ["a"] * 3, **values})
    if kind == "Delta":
        write_deltalake(table, rows, partition_by=list(values))
    else:
        made = lakehouse.new_iceberg(table, rows.schema)
        for name in values:
            made.update_spec().add_identity(name).commit()
        made.append(rows)
    assert rows_of(table) == by_id(rows)
    assert ids(table, where="day is null") == [3]
    assert ids(table, where="n > 9") == [2]
    every = "day = 'a b/c%=é' and d = 2024-01-02 and t >= '2024-01-02 09' and flag = true and price = 1.5"
    assert ids(table, where=every) == [1]


def test_a_delta_feature_that_is_not_applied_is_refused(tmp_path):
    write_deltalake(tmp_path, clicks(range(5)))
    features = {"readerFeatures": ["fromTheFuture"], "writerFeatures": ["fromTheFuture"]}
    lakehouse.commit_to_delta(tmp_path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(DataError, match=f"Delta table at {tmp_path} .*fromTheFuture"):
        ids(tmp_path)


def test_a_delta_log_with_a_gap_is_refused(tmp_path):
    for start in range(3):
        write_deltalake(tmp_path, clicks([start]), mode="append")
    (tmp_path / "_delta_log" / f"{1:020d}.json").unlink()
    with pytest.raises(DataError, match=f"Delta table at {tmp_path} cannot be read"):
        ids(tmp_path)


def test_iceberg_position_deletes_apply_and_equality_deletes_are_refused(tmp_path):
    table = lakehouse.new_iceberg(folder := tmp_path / "t", clicks([0]).schema)
    table.append(clicks(range(50)))
    (first,) = (task.file for task in table.scan().plan_files())
    table.append(clicks(range(50, 100)))
    (second,) = {task.file for task in table.scan().plan_files()} - {first}
    lakehouse.delete_from_iceberg(table, first, [0, 9], "position")
    lakehouse.delete_from_iceberg(table, first, [9, 49], "position")
    lakehouse.delete_from_iceberg(table, second, [1, 2], "vector")
    assert rows_of(folder) == by_id(table.scan().to_arrow())
    assert ids(folder) == sorted(set(range(100)) - {0, 9, 49, 51, 52})
    lakehouse.delete_from_iceberg(table, first, [5], "equality")
    with pytest.raises(DataError, match=f"Iceberg table at {folder} .* equality deletes"):
        ids(folder)


def test_iceberg_columns_are_found_by_id_or_by_the_name_mapping(tmp_path):
    rows = pa.table({"id": pa.array([1], pa.int32()), "a": ["a"], "b": ["b"], "gone": ["old"], "s": [{"x": 1}]})
    table = lakehouse.new_iceberg(tmp_path / "t", rows.schema)
    table.append(rows)
    pq.write_table(rows.set_column(0, "id", pa.array([2], pa.int32())), tmp_path / "no-ids.parquet")
    table.add_files([f"file://{tmp_path}/no-ids.parquet"])
    table.update_schema().rename_column("a", "c").rename_column("s.x", "y").delete_column("gone").commit()
    table.update_schema().update_column("id", LongType()).add_column("new", StringType()).commit()
    expected = [{"id": each, "c": "a", "b": "b", "s": {"y": 1}, "new": None} for each in (1, 2)]
    assert rows_of(tmp_path / "t") == by_id(table.scan().to_arrow()) == expected
    table.update_schema().add_column("gone", StringType()).commit()
    assert rows_of(tmp_path / "t")[0]["gone"] is None


def test_icebergs_hidden_partitions_are_chosen_by_where_and_are_not_columns(tmp_path):
    rows = clicks(range(3)).append_column("at", pa.array([datetime(2024, 1, day, 23) for day in (10, 9, 11)]))
    table = lakehouse.new_iceberg(tmp_path / "t", rows.schema)
    table.update_spec().add_field("at", DayTransform()).commit()
    for at in range(3):
        pq.write_table(rows[at : at + 1], tmp_path / f"{at}.parquet")
    table.add_files([f"file://{tmp_path}/{at}.parquet" for at in range(3)])
    assert rows_of(tmp_path / "t") == by_id(rows)
    assert ids(tmp_path / "t", where="at_day <= '2024-01-10'") == [1, 0]


def test_iceberg_metadata_that_only_a_catalog_could_choose_among_is_refused(tmp_path):
    table = lakehouse.new_iceberg(folder := tmp_path / "t", clicks([0]).schema)
    with pytest.raises(DataError, match="has no rows in its current snapshot"):
        ids(folder)
    table.append(clicks([1]))
    shutil.copy(next(folder.glob("metadata/00000-*")), folder / "metadata" / "00001-lost-the-race.metadata.json")
    with pytest.raises(UsageError, match="metadata_location"):
        ids(folder)
    assert ids(table.metadata_location) == [1]
    table.append(clicks([2]))
    assert ids(folder) == [1, 2]
    lakehouse.new_iceberg(folder, clicks([0]).schema)  # dropped, and made again in the same place
    with pytest.raises(UsageError, match="metadata_location"):
        ids(folder)


def test_an_empty_delta_table_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    DeltaTable.create(tmp_path, clicks([0]).schema)
    with pytest.raises(DataError, match="has no rows in its current snapshot"):
        ids(tmp_path)
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"ctrmill\[delta\]"):
        ids(tmp_path)


@pytest.mark.slow
def test_a_task_reads_text_and_tables_with_no_library_of_the_driver(tmp_path):
    for kind in ("Delta", "Iceberg"):
        two_days(kind, tmp_path / kind)
    (tmp_path / "text").write_text("id,click,user,day\n1,0,u1,2024-01-01\n")
    logs = open_logs([str(tmp_path / name) for name in ("Delta", "Iceberg", "text")], recipe := recipe_of(RECIPE))
    task = (
        "import pickle, sys; sys.modules.update(dict.fromkeys(sys.argv[1:]))\n"
        "import ctrmill.formats.features.encoder, ctrmill.etl.sources\n"
        "read, work = pickle.load(sys.stdin.buffer); print(sum(len(block) for each in work for block in read(each)))"
    )
    command = [sys.executable, "-c", task, "deltalake", "pyiceberg", "arro3", "pydantic", "rich", "typer"]
    work = partial(read_blocks, recipe=recipe), list(map(pieces.Piece, logs))
    assert int(subprocess.check_output(command, input=pickle.dumps(work))) == 2 * len(LIVE) + 1


def test_a_nightly_job_notices_a_commit_to_a_side_table(tmp_path):
    two_days("Delta", tmp_path / "t")
    spec = '{time = "time", joins = [{logs = "t", on = ["id"]}]}'
    (tmp_path / "job.toml").write_text(f'logs = "days"\nout = "out"\nenrich.spec = {spec}\n')
    before = job.load(tmp_path / "job.toml").stamp()
    assert job.load(tmp_path / "job.toml").stamp() == before
    write_deltalake(tmp_path / "t", clicks([500]), mode="overwrite")
    assert job.load(tmp_path / "job.toml").stamp() != before


def test_a_commit_during_a_job_is_not_seen(tmp_path):
    two_days("Delta", tmp_path)
    logs = open_logs([str(tmp_path)], recipe := recipe_of(RECIPE))
    write_deltalake(tmp_path, clicks([500]), mode="overwrite")
    assert sum(len(block) for log in logs for block in read_blocks(pieces.Piece(log), recipe)) == len(LIVE)


def test_a_child_version_never_counts_a_tables_rows_again(tmp_path, prepare):
    table = tmp_path / "t"

    def append(numbers, day):
        write_deltalake(table, clicks(numbers, day), partition_by=["day"], mode="append", configuration=VECTORS)

    append(range(20), "1")
    append(range(20), "1")  # the table holds these twice, so they count twice
    assert prepare(table).rows["train"] == 40
    lakehouse.delete_by_vector(table, lakehouse.delta_actions(table, "add")[0], [3])
    append(range(20, 50), "1")
    assert prepare(table, parent=tmp_path / "store").rows["train"] == 30
    DeltaTable(table).optimize.compact()
    append(range(50, 60), "2")
    with pytest.raises(DataError, match=r"may hold rows that version .* counted"):
        prepare(table, parent=tmp_path / "store")
    assert prepare(table, parent=tmp_path / "store", where="day = 2").rows["train"] == 10
