"""Adding a day to a version, and encoding with its vocabulary."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

import ctrmill
from ctrmill.etl.stages import count as counting
from ctrmill.etl.stages import number
from ctrmill.formats.store.versions import open_version
from tests.support.prepare_rig import RECIPE, counts, digests, line, numbers, prepare, read, save, summary, vocabulary

pytestmark = pytest.mark.usefixtures("engine")

DAYS = [
    Counter({"first": 400, "second": 200, "slow": 120, "gone": 250, **{f"once{n}": 1 for n in range(300)}}),
    Counter({"first": 1, "second": 900, "slow": 120, "new": 300, **{f"once{n}": 1 for n in range(200, 900)}}),
]


def day(folder, index):
    rows = (line(row, row % 2, row * 10**index, value) for row, value in enumerate(DAYS[index].elements()))
    return save(folder / f"day{index}.tsv", rows)


@pytest.fixture(scope="module")
def folder(engine, tmp_path_factory):
    return tmp_path_factory.mktemp("days")


@pytest.fixture(scope="module")
def first(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counting, "TASK_ENTRIES", 300)
        return prepare(folder, day(folder, 0), min_count=200, split="1,0,0", format="parquet", shuffle=False)


@pytest.fixture(scope="module")
def second(folder, first):
    (folder / "day0.tsv").unlink()  # a child reads only the new logs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counting, "TASK_ENTRIES", 300)
        return prepare(folder, day(folder, 1), parent=first.path, split="1,0,0", shuffle=False)


@pytest.mark.spark_too
def test_old_ids_and_scaling_stay_when_a_new_day_reorders_the_counts(first, second):
    assert vocabulary(first) == {"first": (2, 400), "gone": (3, 250), "second": (4, 200)}
    old = {value: vocabulary(second)[value] for value in vocabulary(first)}
    assert old == {"first": (2, 401), "gone": (3, 250), "second": (4, 1100)}
    assert second.manifest.statistics == first.manifest.statistics
    assert read(second, "train").dense[1] == read(first, "train").dense[10]
    assert (second.manifest.parent, second.manifest.format) == (first.manifest.id, "parquet")
    assert first.manifest.encoding in second.manifest.encodings


@pytest.mark.spark_too
def test_counts_accumulate_and_values_that_cross_the_threshold_are_appended(first, second):
    end = first.manifest.ids
    assert (vocabulary(second)["new"], vocabulary(second)["slow"]) == ((end, 300), (end + 1, 240))
    assert 1 < len(counting.stored(first)) < len(counting.stored(second))
    assert counts(second) == DAYS[0] + DAYS[1]
    assert (summary(second).rare, summary(second).distinct) == (700, 905)
    assert Counter(read(second, "train").sparse[:, 0]) == {1: 700, 2: 1, 4: 900, end: 300, end + 1: 120}
    ctrmill.verify_version(second.path)


def test_a_day_given_twice_is_noticed_and_not_counted(first, second, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(counting, "TASK_ENTRIES", 300)
    monkeypatch.setattr(number, "MEMORY_BYTES", 0)  # and a child's join gives what memory does
    logs = [day(tmp_path, 0), day(tmp_path, 1), shutil.copy(tmp_path / "day1.tsv", tmp_path / "copy.tsv")]
    again = prepare(tmp_path, logs, parent=first.path, split="1,0,0", shuffle=False)
    assert f"day0.tsv, which version {first.manifest.id} counted" in caplog.text
    assert "copy.tsv is left out" in caplog.text
    assert again.manifest.id == second.manifest.id
    assert digests(again.path) | {"manifest.json": ""} == digests(second.path) | {"manifest.json": ""}


def test_a_nightly_job_that_runs_twice_adds_nothing(folder, second, tmp_path, cli):
    outcome = cli("prepare", day(tmp_path, 0), "--out", folder / "store", "--parent", second.path, "--json")
    assert (outcome.json["version"], outcome.json["built"]) == (second.manifest.id, False)
    assert "No log is new" in outcome.err


def test_unlabelled_logs_are_encoded_in_order_with_nothing_added(folder, second, tmp_path, cli):
    values = ["slow", "", *["unseen"] * 300, "gone"]
    log = save(tmp_path / "test.tsv", [f"{row}\t10\t{value}\t\n" for row, value in enumerate(values)])
    version = prepare(folder, log, vocabulary=second.path, unlabelled=True)
    batch = read(version, "test")
    assert numbers(version, "test") == list(range(303))
    assert batch.sparse[:, 0].tolist() == [vocabulary(second)["slow"][0], 0, *[1] * 300, 3]
    assert (batch.labels.shape, batch.dense[0]) == ((303, 0), read(second, "train").dense[1])
    assert (version.manifest.encoding, version.manifest.ids) == (second.manifest.encoding, second.manifest.ids)
    assert open_version(folder / "store").manifest.id == second.manifest.id
    ctrmill.verify_version(version.path)
    outcome = cli("prepare", day(tmp_path, 0), "--out", tmp_path, "--parent", version.path)
    assert outcome.code == 2
    assert f"borrows the vocabulary of {second.manifest.id}" in outcome.err


def test_a_borrowed_vocabulary_does_not_grow_with_training_rows(first, tmp_path):
    version = prepare(tmp_path, day(tmp_path, 1), vocabulary=first.path, split="1,0,0")
    assert vocabulary(version) == vocabulary(first)
    assert summary(version).rare == 700 + 120 + 300
    assert version.manifest.encoding == first.manifest.encoding
    ctrmill.verify_version(version.path)


def test_a_lineage_may_start_with_no_value_at_all(tmp_path):
    parent = prepare(tmp_path, save(tmp_path / "blank.tsv", [line(0, c="")]))
    child = prepare(tmp_path, save(tmp_path / "next.tsv", map(line, range(3))), parent=parent.path, split="1,0,0")
    assert vocabulary(child) == {"a": (parent.manifest.ids, 3)}


def test_a_child_cannot_change_the_recipe(first, tmp_path):
    other = save(tmp_path / "other.toml", RECIPE.replace('["n"]}', '["n"], transform = "log"}'))
    for flags in ({"recipe": other}, {"min_count": 5}):
        with pytest.raises(ctrmill.UsageError, match="another recipe or threshold"):
            prepare(tmp_path, day(tmp_path, 1), parent=first.path, **flags)


@pytest.mark.spark_too
def test_a_parents_damaged_counts_stop_the_child(first, tmp_path, cli):
    parent = Path(shutil.copytree(first.path, tmp_path / "parent"))
    damaged = parent / "counts/part-00001.parquet"
    damaged.write_bytes(damaged.read_bytes().replace(b"once", b"onc3"))
    outcome = cli("prepare", day(tmp_path, 1), "--out", tmp_path / "store", "--parent", parent)
    assert outcome.code == 3
    assert outcome.err.startswith(f"error: {damaged} is missing or damaged")
    assert len(outcome.err.splitlines()) == 1


@pytest.mark.parametrize("split_by", ["last-rows", "random"])
def test_a_version_that_holds_out_nothing_passes_on_its_parents_way_to_split(tmp_path, split_by):
    logs = [save(tmp_path / f"{day}.tsv", [line(10 * day + row) for row in range(10)]) for day in range(3)]
    first = prepare(tmp_path, logs[0], split_by=split_by)
    whole = prepare(tmp_path, logs[1], parent=first.path, split="1,0,0")
    assert prepare(tmp_path, logs[2], parent=whole.path).manifest.settings["split_by"] == split_by


@pytest.mark.spark_too
def test_a_child_counts_and_trains_on_the_rows_that_its_parent_held_out(tmp_path):
    recipe = {"labels": ["y"], "min_count": 1, "numbers": [{"fields": ["n"], "transform": "none"}]}
    recipe |= {"categories": [{"fields": ["c"]}]}
    flags = {"recipe": recipe, "split_by": "last-rows", "out": tmp_path / "store", "keep_held_out": True}
    for day in range(2):
        lines = (f"{row % 2};{day}.{row:03d},5;{'evening' if row >= 80 else 'day'}\n" for row in range(100))
        (tmp_path / f"{day}.csv").write_text("y;n;c\n" + "".join(lines).replace(";0.", ";"))
    first = ctrmill.prepare(tmp_path / "0.csv", decimal="comma", **flags)
    second = ctrmill.prepare(tmp_path / "1.csv", parent=first.path, carry=first.path, **flags)
    assert (second.rows, second.ids) == ({"train": 100, "valid": 10, "test": 10}, first.ids + 1)
    numbers = [n for batch in ctrmill.read_batches(second.path, split="train") for n in batch["n"].to_pylist()]
    assert sorted(numbers) == [row + 0.5 for row in (*range(80, 100), *range(1000, 1080))]
    assert ctrmill.verify_version(second.path).rows == 120
    assert ctrmill.prepare(tmp_path / "1.csv", parent=second.path, carry=second.path, **flags).version == second.version
