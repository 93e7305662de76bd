import datetime
import itertools
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from signal import SIGKILL, SIGTERM

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctrmill
from ctrmill import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.versions import VOCABULARY, open_version, version_ids
from tests.support import oracle, samples, stores
from tests.support.samples import FORMATS, PLAIN, RICH, tables


def read(path, **options):
    return ctrmill.read_batches(path, **options).read_all()


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


WITH_DOUBLES = [format for format in FORMATS if format != "tfrecord"]


@pytest.mark.parametrize(
    ("first", "others"),
    [("tfrecord", FORMATS), *itertools.product(WITH_DOUBLES, (["tfrecord"], WITH_DOUBLES))],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
@settings(max_examples=12)
@given(data=st.data(), count=st.integers(1, 3))
def test_round_trips_through_every_pair_of_formats(tmp_path_factory, first, others, data, count):
    table, folder = data.draw(tables(doubles="tfrecord" not in (first, *others))), tmp_path_factory.mktemp("pair")
    ctrmill.write_batches(table, folder / "first", format=first)
    if first.endswith("record") and len(table) and all(column.null_count == len(table) for column in table.columns):
        assert oracle.values(read(folder / "first").to_pylist()) == [{}] * len(table)
        return
    for format in others:
        assert ctrmill.convert(folder / "first", folder / format, format=format, parts=count).rows == len(table)
    expected = oracle.values(table.to_pylist())
    for name, format in {"first": first, **{format: format for format in others}}.items():
        assert oracle.values(read(folder / name, schema=table.schema).to_pylist()) == expected
        assert oracle.values(read(folder / name).to_pylist()) == expected
        if format.endswith("record"):
            rows = [row for path in sorted((folder / name).iterdir()) for row in oracle.read(path, format)]
            assert oracle.values(rows) == expected


@pytest.fixture(params=[1, 5])
def cores(request):
    before = pa.cpu_count()
    pa.set_cpu_count(request.param)
    yield
    pa.set_cpu_count(before)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_keep_their_order_in_any_number_of_even_parts(tmp_path, cores, format):
    ctrmill.write_batches(pa.table({"n": range(50_000)}), tmp_path / "1", format=format)
    for before, count in itertools.pairwise([1, 7, 2]):
        ctrmill.convert(tmp_path / str(before), tmp_path / str(count), format=format, parts=count)
        assert read(tmp_path / str(count))["n"].to_pylist() == [*range(50_000)]
        sizes = [len(read(path)) for path in (tmp_path / str(count)).glob("part-*")]
        assert len(sizes) == count and max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("format", FORMATS)
def test_more_parts_than_rows_warn_only_where_oneflow_would_fail(tmp_path, cli, format):
    ctrmill.write_batches(pa.table({"n": [1, 2, 3]}), tmp_path / "in", format="tfrecord")
    outcome = cli("convert", tmp_path / "in", tmp_path / "out", "--format", format, "--parts", 8, "--json")
    assert (outcome.json["rows"], outcome.json["parts"]) == (3, 8)
    assert ("OneFlow" in outcome.err) == (format == "ofrecord")
    assert read(tmp_path / "out")["n"].to_pylist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("column", "cause", "kept"),
    [
        (pa.array([0.5, 0.1]), "0.1 would become 0.100000001", [0.5, pytest.approx(0.1)]),
        (pa.array([2**63], pa.uint64()), "would become -9223", [-(2**63)]),
        (pa.array([[1, None, 2], None]), "null inside a list", [[1, 2], None]),
    ],
)
def test_a_loss_is_refused_unless_asked_for(tmp_path, cli, column, cause, kept):
    pq.write_table(pa.table({"x": column}), tmp_path / "in")
    command = ("convert", tmp_path / "in", tmp_path / "out", "--format", "tfrecord")
    outcome = cli(*command)
    assert outcome.code == 3 and cause in outcome.err and "--lossy" in outcome.err
    assert listing(tmp_path) == ["in"]
    assert cli(*command, "--lossy").code == 0
    assert read(tmp_path / "out")["x"].to_pylist() == kept


@pytest.mark.parametrize("format", ["tfrecord", "text"])
def test_other_arrow_types_are_widened_or_refused_by_name(tmp_path, format):
    columns = {
        "flag": [True, False],
        "half": pa.array([0.5, 2], pa.float16()),
        "tiny": pa.array([-1, None], pa.int8()),
        "coded": pa.array(["a", "a"]).dictionary_encode(),
        "large": pa.array([["b"], []], pa.large_list(pa.large_string())),
        "pair": pa.array([[1, 2], None], pa.list_(pa.uint16(), 2)),
    }
    ctrmill.write_batches(pa.table(columns), tmp_path / "plain", format=format)
    assert read(tmp_path / "plain").to_pydict() == pa.table(columns).to_pydict()
    for odd in ([{"a": 1}], [[[[1]]]], [datetime.date(2020, 1, 1)]):
        with pytest.raises(DataError, match=r"'odd' is .*holds only numbers"):
            ctrmill.write_batches(pa.table({"odd": odd}), tmp_path / "odd", format=format)
    with pytest.raises(DataError, match="2 columns are named 'a'"):
        ctrmill.write_batches(pa.table([[1], [2]], names=["a", "a"]), tmp_path / "odd", format=format)


def test_a_column_of_nulls_does_not_vanish_from_records_unannounced(tmp_path, cli):
    pq.write_table(pa.table({"n": [1, None], "nothing": pa.nulls(2, pa.int64())}), tmp_path / "in")
    outcome = cli("convert", tmp_path / "in", tmp_path / "out", "--format", "ofrecord", "--parts", 2)
    assert outcome.code == 0 and "'nothing' is null in every row" in outcome.err and "'n'" not in outcome.err


def test_rows_are_not_lost_where_a_parquet_footer_counts_none(tmp_path):
    pq.write_table(pa.table({"n": range(60)}), tmp_path / "in", row_group_size=30)
    content = (tmp_path / "in").read_bytes()
    (tmp_path / "in").write_bytes(content.replace(b"\x16\x78\x19", b"\x16\x00\x19"))  # the total, in Thrift
    assert pq.read_metadata(tmp_path / "in").num_rows == 0
    assert ctrmill.convert(tmp_path / "in", tmp_path / "out", format="tfrecord").rows == 60


def test_a_given_schema_sets_the_stored_types(tmp_path, cli):
    oracle.write(tmp_path / "in", "tfrecord", [{"n": ("int64", [1, 2**31 - 1])}])
    command = ("convert", tmp_path / "in", tmp_path / "out", "--format", "ofrecord", "--schema")
    assert "would become" in cli(*command, "n:float32[]").err
    assert "not a type" in cli(*command, "n:long").err
    assert cli(*command, "n:int32[2]").code == 0
    assert oracle.read(tmp_path / "out" / "part-00000", "ofrecord") == [{"n": ("int32", [1, 2**31 - 1])}]


def test_nothing_is_overwritten_unasked_or_by_a_failed_job(tmp_path):
    source, out = oracle.write(tmp_path / "in", "ofrecord", [{"n": ("int64", [1])}] * 4), tmp_path / "out"
    ctrmill.convert(source, out, format="text", parts=3)
    with pytest.raises(UsageError, match="--overwrite"):
        ctrmill.convert(source, out, format="parquet")

    def failing():
        yield pa.record_batch({"n": [2]})
        yield pa.record_batch({"n": [2], "late": [3]})

    with pytest.raises(DataError, match="'late' is not in the schema"):
        ctrmill.write_batches(failing(), out, format="tfrecord", overwrite=True)
    assert listing(tmp_path) == ["in", "out"] and len(read(out)) == 4
    ctrmill.convert(out, out, format="tfrecord", parts=1, compression="gzip", overwrite=True)
    assert listing(out) == ["part-00000.tfrecord.gz"] and len(read(out)) == 4
    with pytest.raises(UsageError, match="holds 'in', which is not a part"):
        ctrmill.convert(source, tmp_path, format="text", overwrite=True)
    with pytest.raises(UsageError, match="cannot have the compression"):
        ctrmill.convert(source, tmp_path / "new", format="ofrecord", compression="gzip")


def test_a_version_converts_to_a_version(tmp_path, cores):
    batch = samples.rows(RICH, 101, ids=6)
    first = last = samples.version(tmp_path / "store", RICH, batch, cuts=(10, 10))
    steps = [("ofrecord", None, None), ("text", 5, "gzip"), ("parquet", 2, "zstd"), ("tfrecord", 1, "zlib")]
    for format, count, compression in steps:
        result = ctrmill.convert(last.path, tmp_path / format, format=format, parts=count, compression=compression)
        assert (
            ctrmill.convert(last.path, tmp_path / format, format=format, parts=count, compression=compression) == result
        )
        source, last = last, open_version(tmp_path / format)
        new, train = last.manifest, last.manifest.splits["train"]
        assert (new.id, new.settings["converted_from"], len(train.parts)) == (
            result.version,
            source.manifest.id,
            count or 3,
        )
        samples.assert_same((rows for part in train.parts for rows in last.read(part)), batch)
        changed = {name: getattr(new, name) for name in ("id", "format", "compression", "settings", "splits")}
        assert new == replace(first.manifest, **changed)
        assert Path(last.path, VOCABULARY).read_bytes() == Path(first.path, VOCABULARY).read_bytes()
        assert read(last.path) == read(first.path)


@pytest.mark.parametrize("name", ["train/part-00000", VOCABULARY])
def test_a_damaged_version_does_not_convert(tmp_path, name):
    path = Path(samples.version(tmp_path / "store", PLAIN, samples.rows(PLAIN, 9, ids=6), "ofrecord").path, name)
    path.write_bytes(path.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(DataError, match=r"digest|checksum is not the one"):
        ctrmill.convert(tmp_path / "store@latest", tmp_path / "new", format="parquet")
    assert version_ids(str(tmp_path / "new")) == []


def test_a_damaged_result_is_converted_again(tmp_path, cli):
    samples.version(tmp_path / "store", PLAIN, samples.rows(PLAIN, 9, ids=6))
    command = ("convert", tmp_path / "store", tmp_path / "new", "--format", "text")
    folder = Path(cli(*command, "--json").json["path"])
    sound = stores.contents(folder)
    for name in ("train/part-00000.txt", VOCABULARY, "manifest.json"):
        (folder / name).write_bytes(sound[name].replace(b"1", b"2", 1))
        assert "is damaged, so it is converted again" in cli(*command).err
        assert stores.contents(folder) == sound


def test_a_killed_jobs_files_do_not_end_up_in_the_version(tmp_path):
    samples.version(tmp_path / "store", PLAIN, samples.rows(PLAIN, 9, ids=6))
    folder = Path(ctrmill.convert(tmp_path / "store", tmp_path / "new", format="text").path)
    sound = stores.contents(folder)
    (folder / "manifest.json").unlink()
    killed, running = (Path(files.hidden_sibling(str(folder / "train" / "part-00000.txt"))) for _ in range(2))
    for path, when in ((killed, time.time() - 1), (running, time.time() + 60)):
        path.touch()
        os.utime(path, (when, when))
    ctrmill.convert(tmp_path / "store", tmp_path / "new", format="text")
    assert stores.contents(folder) == sound | {f"train/{running.name}": b""}


STOPPED = """
import os, sys, time
from ctrmill.formats.records.codecs import base
from ctrmill.jobs.cli import main

def write_blocks(sink, *_):
    sink.write(b"half a part")
    os.kill(os.getpid(), int(sys.argv[1]))
    time.sleep(0.5)
    raise TimeoutError

base.write_blocks = write_blocks
main(["convert", sys.argv[2], "new", "--format", "text"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(("source", "number"), [("store", SIGTERM), ("store/*/train", SIGTERM), ("store", SIGKILL)])
def test_a_signal_leaves_no_unfinished_file(tmp_path, source, number):
    samples.version(tmp_path / "store", PLAIN, samples.rows(PLAIN, 9, ids=6), "parquet")
    before = stores.contents(tmp_path)
    code = subprocess.run([sys.executable, "-c", STOPPED, str(int(number)), source], cwd=tmp_path).returncode
    left = stores.contents(tmp_path).keys() - before.keys()
    if number == SIGTERM:
        assert (code, left) == (143, set())
    elif sys.platform == "linux":
        assert code == -SIGKILL and all(".leases/" in name for name in left)  # which expire


def test_a_text_split_converts_as_three_blocks(tmp_path):
    version = samples.version(tmp_path / "store", PLAIN, samples.rows(PLAIN, 9), "text")
    ctrmill.convert(Path(version.path, "train"), tmp_path / "records", format="tfrecord")
    ctrmill.convert(tmp_path / "records", tmp_path / "text", format="text")
    assert (tmp_path / "text/part-00000.txt").read_text() == Path(version.path, "train/part-00000.txt").read_text()


@pytest.mark.slow
def test_converting_loads_neither_engine(tmp_path):
    oracle.write(tmp_path / "in", "tfrecord", [{"n": ("int64", [1])}])
    program = (
        "import sys, ctrmill; ctrmill.convert('in', 'out', format='text'); ctrmill.head('out'); print(*sys.modules)"
    )
    loaded = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not {"tensorflow", "pyspark", "py4j"} & set(loaded.stdout.split())


@pytest.mark.parametrize("format", FORMATS)
def test_head_shows_a_version_with_ids_or_values(tmp_path, cli, format):
    batch = samples.rows(RICH, 40, ids=6)
    samples.version(tmp_path, RICH, batch, format, cuts=(2,))
    shown = cli("head", tmp_path, "--rows", 30, "--json").json
    assert (shown["format"], shown["schema"]["tags"], shown["schema"]["价格"]) == (format, "int64[]", "float32")
    assert [row["user"] for row in shown["rows"]] == batch.sparse[:30, 0].tolist()
    raw, decoded = ["", None, "v2", "v3", "v4", "v5"], cli("head", tmp_path, "--rows", 30, "--decode", "--json").json
    assert [row["user"] for row in decoded["rows"]] == [raw[id] for id in batch.sparse[:30, 0]]
    assert [row["tags"] for row in decoded["rows"]] == [[raw[id] for id in row] for row in batch.lists[0][:30].tolist()]
    assert cli("head", tmp_path, "--split", "valid", "--decode", "--json").json["rows"] == []


def test_head_shows_any_values_as_text(tmp_path, cli):
    row = {"[red]": ("bytes", [b"\x1b[2J"]), "raw": ("bytes", [b"\xff"]), "x": ("float", [0.1, float("nan")])}
    path = oracle.write(tmp_path / "data", "tfrecord", [row] * 9)
    assert cli("head", path, "--rows", 1, "--json").json["rows"] == [
        {"[red]": "\x1b[2J", "raw": "ff", "x": [0.1, "nan"]}
    ]
    assert cli("head", path, "--rows", 0, "--json").json["schema"] == {
        "[red]": "string",
        "raw": "bytes",
        "x": "float32[]",
    }
    shown = cli("head", path).out
    assert "[red]" in shown and "\x1b" not in shown
    assert cli("head", path, "--decode").code == cli("head", tmp_path / "absent").code == 2
