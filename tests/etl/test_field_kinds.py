"""Times, shared vocabularies, vectors, ids, targets and spelled labels, against the plain rows of `support.media`."""

from collections import Counter

import numpy as np
import pytest

import ctrmill
from ctrmill.etl.stages import number
from ctrmill.formats.store import datasets
from tests.support import media
from tests.support.calendars import parts_of
from tests.support.prepare_rig import prepare, save, stored, summary, vocabulary


def build(folder, rows, name="log.csv", **flags):
    if "parent" not in flags:
        flags["recipe"] = save(folder / "media.toml", flags.get("recipe", media.RECIPE))
    return prepare(folder, media.save(folder / name, rows), split="1,0,0", shuffle=False, **flags)


def decoded(version):
    return datasets.decoded(datasets.read_version(version, "train").read_all(), version).to_pylist()


def item_counts(rows):
    return Counter(item for row in rows for item in (row["item"], *row["history"]) if item)


@pytest.mark.parametrize(
    ("format", "log"), [("tfrecord", "a.csv"), ("ofrecord", "a.parquet"), ("parquet", "a.csv"), ("text", "a.parquet")]
)
def test_stored_rows_are_the_logs(tmp_path, format, log):
    rows = media.rows(300)
    version, counts = build(tmp_path, rows, log, format=format), item_counts(rows)

    def known(item):
        return item if not item or counts[item] >= 3 else None

    for row, found in zip(rows, decoded(version), strict=True):
        parts = parts_of(row["when"].timestamp(), "Europe/Paris") if row["when"] else {"hour": "", "weekday": ""}
        assert (found["when_hour"], found["when_weekday"]) == (str(parts["hour"]), str(parts["weekday"]))
        assert (found["item"], found["history"]) == (known(row["item"] or ""), [*map(known, row["history"])])
        assert found["slot"] == str("" if row["slot"] is None else row["slot"])
        assert (found["click"], found["pay"]) == (int(row["click"] == "t"), -1 if row["pay"] is None else row["pay"])
        np.testing.assert_array_equal(found["title"], np.float32(row["title"] or [0] * 4))
        np.testing.assert_array_equal(found["watch"], np.float32(np.nan if row["watch"] is None else row["watch"]))
    watched = [row["watch"] for row in rows if row["watch"] is not None]
    assert version.manifest.statistics["watch"] == pytest.approx({"shift": np.mean(watched), "scale": np.std(watched)})
    assert version.manifest.splits["train"].labelled(1) == sum(row["pay"] is not None for row in rows)
    assert ctrmill.verify_version(version.path).rows == 300


def test_shared_fields_have_one_vocabulary_that_a_child_grows(tmp_path):
    first, second = media.rows(200), media.rows(200, seed=1)
    parent = build(tmp_path, first)
    child = build(tmp_path, second, "next.csv", parent=parent.path)
    for version, rows, own in ((parent, first, first), (child, first + second, second)):
        counts = {item: count for item, count in item_counts(rows).items() if count >= 3}
        assert {item: count for item, (_, count) in vocabulary(version, "item").items()} == counts
        assert summary(version, "history").ranges == summary(version, "item").ranges
        assert summary(version, "item").rare == sum(bool(row["item"]) and row["item"] not in counts for row in own)
        assert summary(version, "history").rare == sum(item not in counts for row in own for item in row["history"])
    assert all(vocabulary(child, "item")[item][0] == id for item, (id, _) in vocabulary(parent, "item").items())
    assert ctrmill.diff_versions(parent.path, child.path).ancestor == parent.manifest.id


def test_a_join_gives_the_same_ids(tmp_path, monkeypatch):
    whole = build(tmp_path, media.rows(200))
    monkeypatch.setattr(number, "MEMORY_BYTES", 0)
    assert stored(build(tmp_path, media.rows(200), out=tmp_path / "joined")) == stored(whole)


def test_ids_are_kept_as_they_are_and_may_be_shared(tmp_path):
    recipe = 'categories = [{fields = ["a"], ids = 9}]\nlists = [{fields = ["b"], shares = "a"}]'
    log = save(tmp_path / "ids.csv", "a,b\n8,0|3\n007,\n,2.0\n9,1\n1,1|x\n-1,\n")
    version = prepare(tmp_path, log, recipe=save(tmp_path / "r", recipe), split="1,0,0", shuffle=False, max_rejected=1)
    found = datasets.read_version(version, "train").read_all().to_pydict()
    assert (found, version.manifest.rejected) == ({"a": [8, 7, 9], "b": [[0, 3], [], [2]]}, 3)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"click": "1"}, "the label 'click' is not 'f' or 't'"),
        ({"click": None}, "the label 'click' is not 'f' or 't'"),
        ({"pay": 2}, "the label 'pay' is not 0 or 1"),
        ({"watch": 1e39}, "the target 'watch' is not a number"),
        ({"title": [1.0, 2.0]}, "'title' does not hold 4 numbers"),
        ({"slot": 6}, "'slot' is not an id from 0 to 5"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, reason):
    rows = media.rows(100)
    rows[0] |= change
    with pytest.raises(ctrmill.DataError, match=rf"{reason} \(first at .*log.csv:2\)"):
        build(tmp_path, rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('lists = [{fields = ["a"], shares = "b"}]', "neither a category nor a list"),
        ('categories = [{fields = ["b"]}, {fields = ["a"], shares = "b", min_count = 2}]', "that field alone"),
        ('categories = [{fields = ["b"], shares = "a"}, {fields = ["a"], shares = "b"}]', "itself shares"),
        ('categories = [{fields = ["a"], ids = 5, hash_buckets = 5}]', "ids excludes"),
        ('targets = ["a"]\nnumbers = [{fields = ["a"]}]', "its own answer"),
        ('optional = ["b"]\nnumbers = [{fields = ["a"]}]', "neither a label nor a target"),
        ('times = [{fields = ["a"], parts = ["century"]}]', "parts must be among"),
        ('times = [{fields = ["a"]}]\nnumbers = [{fields = ["a"]}]', r"only in \[\[categories\]\]"),
    ],
)
def test_a_bad_recipe_is_refused(tmp_path, text, message):
    with pytest.raises(ctrmill.UsageError, match=message):
        build(tmp_path, media.rows(5), recipe=text)
