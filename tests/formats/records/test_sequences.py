"""`SequenceExample`s: a feature list is a column of lists of lists."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill import DataError
from ctrmill.formats.records.codecs import records
from tests.support import oracle


def read(path, **options):
    return ctrmill.read_batches(path, **options).read_all()


def write(path, rows):
    path.write_bytes(b"".join(oracle.frame("tfrecord", oracle.sequence_payload(row)) for row in rows))
    return path


@pytest.mark.parametrize("chunk", [101, 1 << 20])
def test_sequences_go_to_parquet_and_back_unchanged(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(records, "CHUNK_BYTES", chunk)
    rows = oracle.varied_sequences(60, seed=1)
    ctrmill.convert(write(tmp_path / "in", rows), tmp_path / "table", format="parquet")
    assert oracle.values(pq.read_table(tmp_path / "table").to_pylist()) == oracle.values(rows)
    ctrmill.convert(tmp_path / "table", tmp_path / "out", format="tfrecord")
    assert oracle.read(tmp_path / "out" / "part-00000.tfrecord", "tfrecord") == rows


def test_a_list_of_single_values_stays_a_feature_list(tmp_path, cli):
    path = write(tmp_path / "in", [{"user": ("int64", [7]), "items": ("steps", [("float", [0.1]), ("float", [2])])}])
    shown = cli("head", path, "--json").json
    assert shown["schema"] == {"user": "int64", "items": "float32[][]"}
    assert shown["rows"] == [{"user": 7, "items": [[0.1], [2]]}]
    assert read(path, schema="user:int32,items:float64[1][]")["items"].type == pa.list_(pa.list_(pa.float64(), 1))


@pytest.mark.parametrize("format", ["ofrecord", "text"])
def test_formats_with_no_sequences_refuse_them(tmp_path, format):
    path = write(tmp_path / "in", [{"items": ("steps", [("int64", [1, 2])])}])
    with pytest.raises(DataError, match=r"'items' is int64\[\]\[\]"):
        ctrmill.convert(path, tmp_path / "out", format=format, lossy=True)


def test_steps_of_different_kinds_are_refused_with_their_offset(tmp_path):
    sound = {"a": ("steps", [("int64", [1])])}
    offset = write(tmp_path / "in", [sound]).stat().st_size
    with pytest.raises(DataError, match=f"offset {offset}: .*'a' are of different kinds"):
        read(write(tmp_path / "in", [sound, {"a": ("steps", [("int64", [1]), ("float", [1])])}]))


@pytest.mark.parametrize("order", [1, -1])
def test_a_feature_and_a_feature_list_may_share_a_name(tmp_path, order):
    context, steps = (oracle.sequence_payload({"a": each}) for each in (("int64", [2]), ("steps", [("int64", [1])])))
    payloads = [steps, context, context + steps][::order]
    (tmp_path / "in").mkdir()
    for index, payload in enumerate(payloads):
        (tmp_path / "in" / f"part-{index}").write_bytes(oracle.frame("tfrecord", payload))
    assert read(tmp_path / "in").to_pydict() == {"a": [None, 2, 2][::order], "a#steps": [[[1]], None, [[1]]][::order]}
    ctrmill.convert(tmp_path / "in", tmp_path / "table", format="parquet")
    ctrmill.convert(tmp_path / "table", tmp_path / "out", format="tfrecord", parts=1)
    written = oracle.read(tmp_path / "out" / "part-00000.tfrecord", "tfrecord")
    assert written == [oracle.parse("tfrecord", payload) for payload in payloads]
    with pytest.raises(DataError, match="'a#steps' is not in the schema"):
        read(tmp_path / "in", schema="a:int64[][]")


def test_a_null_within_a_step_is_a_loss(tmp_path):
    table = pa.table({"a": [[[1, None], None]]})
    with pytest.raises(DataError, match="null inside a list"):
        ctrmill.write_batches(table, tmp_path / "out", format="tfrecord")
    ctrmill.write_batches(table, tmp_path / "out", format="tfrecord", lossy=True)
    assert read(tmp_path / "out")["a"].to_pylist() == [[[1], None]]


def test_real_sequences_read_as_protobuf_reads_them(shared_data, tmp_path):
    path = shared_data / "tfrecord" / "tft_sequence_example.tfrecord.gz"
    (tmp_path / "plain").write_bytes(gzip.decompress(path.read_bytes()))
    rows = oracle.read(tmp_path / "plain", "tfrecord")
    assert len(rows) == 3 and any(kind == "steps" for kind, _ in rows[0].values())
    assert oracle.values(read(path).to_pylist()) == oracle.values(rows)
