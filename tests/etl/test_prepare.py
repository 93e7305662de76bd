"""`prepare` from end to end, on each engine."""

import gzip
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import ctrmill
from ctrmill.etl.stages import count as counting
from ctrmill.etl.stages import number, parse, scan, sorting, write
from ctrmill.etl.stages.encode import Encoding
from ctrmill.formats.store.manifest import SPLITS
from tests.support.prepare_rig import (
    RECIPE,
    counts,
    line,
    lines,
    numbers,
    prepare,
    read,
    save,
    stored,
    summary,
    vocabulary,
)

pytestmark = pytest.mark.usefixtures("engine")

LINES = lines(2000)
CELLS = [text.rstrip("\n").split("\t") for text in LINES]
CLIPS = [20, 600, 100, 50, 64000, 500, 100, 50, 500, 10, 10, 10, 50]


@pytest.fixture(scope="module")
def log(engine, tmp_path_factory):
    return save(tmp_path_factory.mktemp("log") / "log.tsv", LINES)


@pytest.fixture(scope="module")
def usual(log):
    return prepare(log.parent, log, parts=3)


@pytest.mark.spark_too
def test_splits_have_their_shares_and_every_row_once(usual):
    train, valid, test = (numbers(usual, split) for split in SPLITS)
    assert (len(train), len(valid), len(test)) == (1600, 200, 200)
    assert sorted(train + valid + test) == list(range(2000))
    assert [part.rows for part in usual.manifest.splits["train"].parts] == [534, 533, 533]
    assert abs(np.corrcoef(train, range(1600))[0, 1]) < 0.1
    assert usual.manifest.splits["valid"].positives == (sum(CELLS[row][1] == "1" for row in valid),)
    ctrmill.verify_version(usual.path)


@pytest.mark.parametrize(("field", "column"), [("c", 3), ("tags", 4)])
@pytest.mark.spark_too
def test_ids_follow_the_train_splits_counts_and_then_the_text(usual, field, column):
    cells = [CELLS[row][column] for row in numbers(usual, "train")]
    seen = Counter(item for cell in cells for item in cell.split("|") if item)
    kept = sorted((value for value in seen if seen[value] >= 3), key=lambda value: (-seen[value], value.encode()))
    about = summary(usual, field)
    assert counts(usual, field) == seen
    assert vocabulary(usual, field) == {value: (about.rare_id + 1 + at, seen[value]) for at, value in enumerate(kept)}
    assert (about.distinct, about.rare) == (len(seen), sum(count for count in seen.values() if count < 3))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.spark_too
def test_a_rows_cells_stay_together_through_the_shuffle(usual, split):
    batch, cells = read(usual, split), [CELLS[row] for row in numbers(usual, split)]
    known, about = {field: vocabulary(usual, field) for field in ("c", "tags")}, summary(usual)

    def id_of(field, value):
        return known[field].get(value, [summary(usual, field).rare_id])[0] if value else about.missing_id

    assert batch.labels[:, 0].tolist() == [int(row[1]) for row in cells]
    assert batch.sparse[:, 0].tolist() == [id_of("c", row[3]) for row in cells]
    assert batch.lists[0].to_pylist() == [[id_of("tags", tag) for tag in row[4].split("|") if tag] for row in cells]
    assert batch.weight.tolist() == [float(row[5]) for row in cells]


def test_the_same_request_again_does_no_work(usual, log, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(parse, "parse_logs", None)
    copy = save(tmp_path / "another name.tsv", LINES)
    flags = "--out", log.parent / "store", "--recipe", log.parent / "recipe.toml", "--parts", 3
    result = cli("prepare", copy, *flags, "--json").json
    assert (result["version"], result["built"]) == (usual.manifest.id, False)
    assert result["rows"] == {"train": 1600, "valid": 200, "test": 200}
    assert usual.path in cli("prepare", copy, *flags).out


@pytest.mark.spark_too
def test_small_tasks_chunks_and_a_joined_vocabulary_give_the_same_bytes(usual, log, tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "_PIECE_BYTES", (8000, 8000))
    monkeypatch.setattr(counting, "TASK_ENTRIES", 700)
    monkeypatch.setattr(write, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(number, "MEMORY_BYTES", 0)
    monkeypatch.setattr(sorting, "RUN_BYTES", 1000)
    monkeypatch.setattr(Encoding, "write_from_memory", None)
    version = prepare(tmp_path, log, parts=3)
    assert len(counting.stored(version)) > 1
    assert stored(version) == stored(usual)
    assert counts(version) == counts(usual)
    assert version.manifest.fields == usual.manifest.fields


def test_respelled_logs_give_the_same_rows_in_the_same_order(usual, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/day_2.gz").write_bytes(gzip.compress("".join(LINES[:700]).encode()))
    commas = (text.replace("\t", ",").replace("\n", "\r\n") for text in LINES[700:])
    save(tmp_path / "logs/day_10.csv", ["row,y,n,c,tags,w\r\n", *commas])
    save(tmp_path / "logs/_SUCCESS", "")
    save(tmp_path / "logs/.day_2.gz.crc", "crc")
    assert stored(prepare(tmp_path, tmp_path / "logs", parts=3)) == stored(usual)


def test_criteo_deepfm_agrees_with_plain_python_as_tensorflow_reads_it(tmp_path):
    import tensorflow as tf

    ctrmill.synth(rows=3000, out=tmp_path / "log.tsv")
    flags = {"recipe": "criteo-deepfm", "min_count": 5, "split_by": "last-rows", "shuffle": False, "parts": 2}
    version = prepare(tmp_path, tmp_path / "log.tsv", **flags)

    rows = [text.split("\t") for text in (tmp_path / "log.tsv").read_text().splitlines()]
    columns, dense, sparse, offset = list(zip(*rows, strict=True)), [], [], 0
    for cells, clip in zip(columns[1:14], CLIPS, strict=True):
        fitted = [min(int(cell), clip) for cell in cells[:2400] if cell]
        low, high = min(fitted), max(fitted)
        dense.append([(int(cell) - low) / (high - low) if cell else 0 for cell in cells])
    for cells in columns[14:]:
        ranked = sorted((-count, value) for value, count in Counter(cells[:2400]).items() if value and count >= 5)
        local = {value: at + 1 for at, (_, value) in enumerate(ranked)}
        sparse.append([offset + local.get(cell, 0) for cell in cells])
        offset += len(local) + 1

    paths = [path for split in SPLITS for path in sorted(map(str, Path(version.path, split).glob("part-*")))]
    shapes = {"label": (1, tf.int64), "dense": (13, tf.float32), "sparse": (26, tf.int64)}
    spec = {name: tf.io.FixedLenFeature([size], kind) for name, (size, kind) in shapes.items()}
    found = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(paths).batch(5000))), spec)
    assert version.manifest.ids == offset
    assert found["label"].numpy()[:, 0].tolist() == list(map(int, columns[0]))
    assert found["sparse"].numpy().T.tolist() == sparse
    np.testing.assert_allclose(found["dense"].numpy().T, dense, rtol=1e-6, atol=6e-7)


def test_a_value_seen_only_in_validation_stays_rare_and_twin_rows_are_both_kept(tmp_path, caplog):
    train = save(tmp_path / "train.tsv", [line(0), line(0), line(1, n=3)])
    valid = save(tmp_path / "valid.tsv", [line(row, 1, 1000, "new") for row in range(300)])
    version = prepare(tmp_path, train, valid=valid, parts=8, eval_parts=2, format="ofrecord")
    assert sorted(numbers(version, "train")) == [0, 0, 1]
    assert counts(version) == {"a": 3}
    assert set(read(version, "valid").sparse[:, 0]) == {summary(version).rare_id}
    assert read(version, "train").dense.mean() == pytest.approx(0, abs=1e-5)
    assert [len(version.manifest.splits[split].parts) for split in SPLITS] == [8, 2, 0]
    assert [each.split for each in version.manifest.inputs] == ["train", "valid"]
    assert "5 parts are empty" in caplog.text
    assert "one class: 'y' is 0" in caplog.text
    ctrmill.verify_version(version.path)


def test_only_the_train_splits_negatives_are_sampled_and_the_rate_is_stored(tmp_path):
    content = lines(10_000, click_rate=0.02)
    clicks = {row for row, text in enumerate(content) if text.split("\t")[1] == "1"}
    version = prepare(tmp_path, save(tmp_path / "log.tsv", content), negative_rate=0.1, split_by="last-rows")
    train = set(numbers(version, "train"))
    assert version.manifest.negative_rate == 0.1
    assert train & clicks == {row for row in clicks if row < 8000}
    assert len(train - clicks) / (8000 - len(train & clicks)) == pytest.approx(0.1, abs=0.012)
    assert summary(version).values == len(train)
    assert sorted(numbers(version, "valid")) == list(range(8000, 9000)) != numbers(version, "valid")
    assert sorted(numbers(version, "test")) == list(range(9000, 10_000))


def test_the_last_files_are_held_out_and_order_can_be_kept(tmp_path):
    for day in range(8, 12):
        save(tmp_path / f"day_{day}.tsv", lines(10, 10 * day))
    version = prepare(tmp_path, tmp_path / "day_*", split_by="last-files", shuffle=False, parts=3, format="parquet")
    assert [numbers(version, split) for split in SPLITS] == [[*range(80, 100)], [*range(100, 110)], [*range(110, 120)]]
    assert [each.split for each in version.manifest.inputs] == ["train", "train", "valid", "test"]


def test_a_hot_value_and_unique_values_stay_off_the_driver(tmp_path, monkeypatch, caplog):
    content = [line(row, row % 2, c="hot" if row % 10 else f"c{row}", tags=f"only{row}") for row in range(40_000)]
    monkeypatch.setattr(counting, "TASK_ENTRIES", 12_000)
    sort, fetched = sorting.sort, []
    monkeypatch.setattr(sorting, "sort", lambda tables, keys: fetched.extend(tables) or sort(fetched, keys))
    version = prepare(tmp_path, save(tmp_path / "log.tsv", content), split=(1, 0, 0))
    assert vocabulary(version) == {"hot": (2, 36_000)}
    assert summary(version, "tags").distinct == 40_000
    assert max(part.rows for part in counting.stored(version)) < 12_000
    assert pa.concat_tables(fetched)["value"].to_pylist() == ["hot"]
    assert "No value of tags is common enough" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        'lists = [{fields = ["tags"]}]',
        'categories = [{fields = ["c"], hash_buckets = 1000000}]',
    ],
)
def test_rows_with_no_label_or_no_vocabulary_flow_through(log, tmp_path, fields):
    version = prepare(tmp_path, log, recipe=save(tmp_path / "own.toml", [RECIPE.splitlines(True)[1], fields]))
    assert read(version, "train").labels.shape == (1600, 0)
    ctrmill.verify_version(version.path)


@pytest.mark.spark_too
def test_an_empty_train_split_is_warned_of(log, tmp_path, caplog):
    version = prepare(tmp_path, log, split="0,0,1")
    assert version.manifest.splits["test"].rows == 2000
    assert "The train split is empty" in caplog.text


def test_400_million_buckets_take_no_rows_in_the_vocabulary(log, tmp_path):
    hashed = RECIPE.replace('["c"]}', '["c"], hash_buckets = 400_000_000}')
    version = prepare(tmp_path, log, recipe=save(tmp_path / "own.toml", hashed), split="1,0,0", shuffle=False)
    assert summary(version).ranges == ((0, 400_000_001),)
    assert version.manifest.files[0].rows == version.manifest.ids - 400_000_000

    def bucket(value):
        return sum(byte * 950706376 ** (at + 1) for at, byte in enumerate(value.encode())) % (2**31 - 1) % 400_000_000

    assert read(version, "train").sparse[:, 0].tolist() == [1 + bucket(row[3]) if row[3] else 0 for row in CELLS]
    child = prepare(tmp_path, save(tmp_path / "next.tsv", lines(100, 5000)), parent=version.path)
    assert summary(child).ranges == summary(version).ranges
    ctrmill.verify_version(child.path)
