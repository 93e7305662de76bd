"""The compiled kernels beside protobuf, on sound and damaged records. They also run with bounds checks on."""

import os
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given

import ctrmill
from ctrmill import DataError
from ctrmill.formats.core.compute.intrinsics import load64
from ctrmill.formats.core.compute.kernels import in_place_kernel
from tests.support import oracle, samples

RECORDS = ["tfrecord", "ofrecord"]
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "200"))


def read(path, **options):
    return ctrmill.read_batches(path, **options).read_all()


def mutated(content, draw):
    content = bytearray(content)
    for _ in range(draw.randint(1, 2)):
        at = draw.randrange(len(content) + 1)
        insert = draw.choice([draw.randbytes(1), bytes([draw.randrange(48)]), b"\xff" * draw.choice([1, 9, 12]), b""])
        content[at : at + draw.choice([0, 1, 1, 1, 1, 4])] = insert
    return bytes(content)


@pytest.mark.parametrize("format", RECORDS)
@pytest.mark.parametrize("shape", ["few", "many", "uniform"])
def test_fuzzed_records_give_a_clear_error_or_what_protobuf_gives(tmp_path, format, shape):
    draw, path, answers = random.Random(shape), tmp_path / "data", 0
    alike = [{"a": ("int64", [200 + row, 300, 400, 500, 600]), "b": ("float", [row])} for row in range(3)]
    rows = alike if shape == "uniform" else oracle.varied(format, 3 if shape == "few" else 30, seed=2)
    for _ in range(ROUNDS):
        payloads = [oracle.payload(format, row, shape == "uniform" or draw.random() < 0.7) for row in rows]
        target = draw.randrange(len(rows))
        payloads[target] = mutated(payloads[target], draw)
        if shape == "uniform" and draw.random() < 0.3:
            payloads = [payloads[target]] * 3
        content = b"".join(oracle.frame(format, payload) for payload in payloads)
        path.write_bytes(mutated(content, draw) if draw.random() < 0.2 else content)
        try:
            table = read(path)
        except DataError as error:
            assert str(path) in str(error)
        else:
            answers += 1
            assert oracle.values(table.to_pylist()) == oracle.values(oracle.read(path, format))
    assert 0.025 < answers / ROUNDS < 0.95


def test_fuzzed_sequences_give_a_clear_error_or_what_protobuf_gives(tmp_path):
    draw, path, answers = random.Random(0), tmp_path / "data", 0
    for _ in range(ROUNDS):
        payloads = [oracle.sequence_payload(row) for row in oracle.varied_sequences(3, draw.randrange(20))]
        target = draw.randrange(3)
        payloads[target] = mutated(payloads[target], draw)
        path.write_bytes(b"".join(oracle.frame("tfrecord", payload) for payload in payloads))
        try:
            table = read(path)
        except DataError as error:
            assert str(path) in str(error)
        else:
            answers += 1
            assert oracle.values(table.to_pylist()) == oracle.values(oracle.read(path, "tfrecord"))
    assert 0.025 < answers / ROUNDS < 0.95


@pytest.mark.parametrize("format", RECORDS)
@given(table=samples.tables().filter(lambda table: any(each.null_count < len(table) for each in table.columns)))
def test_protobuf_reads_any_table_that_we_write(tmp_path_factory, format, table):
    folder = tmp_path_factory.mktemp("written")
    ctrmill.write_batches(table, folder, format=format)
    assert oracle.values(oracle.read(next(folder.iterdir()), format)) == oracle.values(table.to_pylist())


@pytest.mark.parametrize("format", RECORDS)
@pytest.mark.parametrize("kind", [np.int32, np.int64])
def test_padded_integers_of_every_width_and_count_come_back(tmp_path, format, kind):
    draw = np.random.default_rng(0)
    columns = {
        f"{bits}-{count}": draw.integers(0, 2**bits, (5, count), kind).tolist()
        for bits in (1, 7, 8, 14, 15, 21, 22, 28)
        for count in range(1, 10)
    }
    schema = pa.schema(dict.fromkeys(columns, pa.list_(pa.from_numpy_dtype(kind))))
    ctrmill.write_batches(pa.table(columns, schema), tmp_path / "out", format=format)
    assert read(tmp_path / "out", schema=schema).to_pydict() == columns
    rows = oracle.read(next((tmp_path / "out").iterdir()), format)
    assert {name: [row[name][1] for row in rows] for name in columns} == columns


ENTRY = b"\n\x0c\n\x01i\x12\x07\x1a\x05\n\x03\x01\xac\x02"  # i: [1, 300]


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (b"\n\x0e" + ENTRY + b"\x12\x00", [1, 300]),
        (b"\x8a\x00\x0e" + ENTRY, [1, 300]),
        (b"\n\x8e\x80\x80\x80\x00" + ENTRY, [1, 300]),
        (b"\n\x0f\n\r\n\x01i\x12\x08\x1a\x06\n\x01\x01\n\x01\x02", [1, 2]),
    ],
    ids=["empty feature lists", "two-byte tag", "five-byte length", "two packed runs"],
)
def test_rare_spellings_are_read_as_protobuf_reads_them(tmp_path, payload, expected):
    (tmp_path / "data").write_bytes(oracle.frame("tfrecord", payload) * 2)
    assert oracle.parse("tfrecord", payload) == {"i": ("int64", expected)}
    assert read(tmp_path / "data").to_pydict() == {"i": [expected] * 2}


@pytest.mark.parametrize(
    "payload",
    [
        b"\n\x8e\x80\x80\x80\x80\x00" + ENTRY,
        b"\x8a\x80\x80\x80\x80\x00\x0e" + ENTRY,
        b"\n\x16\n\x14\n\x01i\x12\x0f\x1a\r\n\x0b" + b"\x80" * 10 + b"\x01",
        b"\n\x0e" + ENTRY.replace(b"i", b"\xff"),
    ],
    ids=["six-byte length", "six-byte tag", "eleven-byte integer", "name that is not UTF-8"],
)
def test_what_protobuf_refuses_is_refused(tmp_path, payload):
    (tmp_path / "data").write_bytes(oracle.frame("tfrecord", payload) * 2)
    with pytest.raises(DecodeError):
        oracle.parse("tfrecord", payload)
    with pytest.raises(DataError, match="data, offset 0: this TFRecord record cannot be read"):
        read(tmp_path / "data")


@pytest.mark.slow
def test_no_kernel_leaves_its_arrays():
    """It runs this file with bounds checks, and on a plain processor's code, which takes checksums from a table."""
    if os.environ.get("NUMBA_BOUNDSCHECK"):
        with pytest.raises(IndexError):
            in_place_kernel(lambda buffer: load64(buffer, 1))(np.zeros(8, np.uint8))
        return
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    outcome = subprocess.run(command, env=checked, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout
