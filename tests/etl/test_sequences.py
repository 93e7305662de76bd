"""`prepare --recipe text` and `--recipe sequences`, on each engine."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.etl.stages import sequences, sorting
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.recipe import load_recipe
from ctrmill.formats.features.vocabulary import read_vocabulary
from ctrmill.formats.logs.applying.blocks import read_blocks
from ctrmill.formats.logs.applying.inspection import open_logs
from ctrmill.formats.logs.reading import pieces
from ctrmill.formats.store.versions import VOCABULARY, open_version, version_ids

pytestmark = pytest.mark.usefixtures("engine")


def stored(path, split="train"):
    """Each row's keys, and its items by value: None for a rare one."""
    version = open_version(path)
    vocabulary = read_vocabulary(files.join(version.path, VOCABULARY))
    values = dict(zip(vocabulary["id"].to_pylist(), vocabulary["value"].to_pylist(), strict=True))
    return [
        (*keys, [values[id] for id in ids])
        for part in version.manifest.splits[split].parts
        for batch in version.read(part)
        for ids, *keys in zip(*(column.to_pylist() for column in (*batch.lists, *batch.keys)), strict=True)
    ]


@pytest.mark.parametrize("format", ["tfrecord", "ofrecord", "parquet", "text"])
def test_text_is_all_for_training_and_keeps_its_commonest_words(cli, tmp_path, format):
    (tmp_path / "text").write_text("the cat sat\n\nthe dog\n" + "the cat " * 600)
    flags = "--recipe", "text", "--min-count", 1, "--max-values", 2, "--format", format, "--no-shuffle", "--json"
    done = cli("prepare", tmp_path / "text", "--out", tmp_path / "store", *flags).json
    assert (done["rows"], done["ids"]) == ({"train": 4, "valid": 0, "test": 0}, 4)
    expected = [["the", "cat", None], ["the", None], ["the", "cat"] * 500, ["the", "cat"] * 100]
    assert [items for (items,) in stored(done["path"])] == expected


@pytest.mark.spark_too
def test_events_are_grouped_and_ordered_with_ties_a_huge_user_and_bad_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "TASK_EVENTS", 2000)  # on the driver, where it sets the partitions
    monkeypatch.setattr(sorting, "RUN_BYTES", 10_000)  # local tasks then sort on disk
    random = np.random.default_rng(0)
    users = random.permutation(["huge"] * 2500 + [f"u{number % 70}" for number in range(700)])
    events = [(user, f"i|{random.integers(40)}", int(random.integers(-20, 200))) for user in users]
    lines = [f"{time},{user},{item}\n" for user, item, time in events]
    (tmp_path / "a.csv").write_text("time,user,item\n" + "".join(lines[:1000]) + "soon,u1,i|1\n5,,i|1\n")
    (tmp_path / "b.csv").write_text("time,user,item\n" + "".join(lines[1000:]))
    (tmp_path / "held.csv").write_text("u1,i|2,9\nu1,i|1,8\n")
    request = {"out": tmp_path / "store", "test": tmp_path / "held.csv", "recipe": "sequences", "min_count": 1}
    done = ctrmill.prepare([tmp_path / "a.csv", tmp_path / "b.csv"], **request)

    items = defaultdict(list)
    for user, item, _ in sorted(events, key=lambda event: event[2]):
        items[user].append(item)
    expected = [(user, own[at : at + 1000]) for user, own in items.items() for at in range(0, len(own), 1000)]
    assert sorted(stored(done.path)) == sorted(expected)
    assert stored(done.path, "test") == [("u1", ["i|1", "i|2"])]
    assert done.rejected == 2
    assert pq.read_table(f"{done.path}/rejected")["line"].to_pylist() == [1002, 1003]
    assert not ctrmill.prepare([tmp_path / "a.csv", tmp_path / "b.csv"], **request).built
    assert not list((tmp_path / "store").glob(".scratch*"))


def test_a_later_day_adds_words_to_a_warm_start(tmp_path):
    (tmp_path / "first").write_text("cat dog\nred blue\n" * 100)
    (tmp_path / "second").write_text("cat dog\nfox dog\nred blue\n" * 100)
    settings = {
        "model": "word2vec",
        "set": {"embedding_dim": 8, "batch_size": 64, "subsample": 0.0},
        "tensorboard": False,
    }
    first = ctrmill.prepare(tmp_path / "first", out=tmp_path / "store", recipe="text")
    second = ctrmill.prepare(tmp_path / "second", out=tmp_path / "store", parent=first.path)
    ctrmill.fit(first.path, out=tmp_path / "a", **settings)
    ctrmill.fit(second.path, out=tmp_path / "b", warm_start=tmp_path / "a", **settings)
    (nearest,) = ctrmill.similar(tmp_path / "b", "fox", top=1).neighbours
    assert (nearest.token, nearest.count) == ("cat", 200)


def test_events_with_unreadable_times_publish_nothing(tmp_path):
    (tmp_path / "events.csv").write_text("user,item,time\n" + "u,i,1/2/2024\n" * 3)
    with pytest.raises(DataError, match=r"3 × 'time' is neither a number nor a time .*events.csv:2"):
        ctrmill.prepare(tmp_path / "events.csv", out=tmp_path / "store", recipe="sequences")
    with pytest.raises(UsageError, match="--split-by last-rows cannot work"):
        ctrmill.prepare(tmp_path / "events.csv", out=tmp_path / "store", recipe="sequences", split_by="last-rows")
    assert not version_ids(str(tmp_path / "store"))


def test_a_users_rows_do_not_depend_on_the_batches_that_bring_them(monkeypatch):
    monkeypatch.setattr(sequences, "TASK_EVENTS", 1500)
    events = pa.table({"user": ["a"] * 1500 + ["b"] * 3000 + ["c"], "item": list(map(str, range(4501)))})
    events = events.append_column("split", pa.repeat(0, len(events)))
    first, second = (list(sequences._lists(map(pa.table, events.to_batches(size)))) for size in (333, 5000))
    assert first == second
    rows = pa.concat_tables(table for _, table in first)
    assert [len(items) for items in rows["items"]] == [1000, 500, 1000, 1000, 1000, 1]
    assert sum(rows["items"].to_pylist(), []) == events["item"].to_pylist()  # noqa: RUF017


def test_times_are_numbers_or_iso_times_in_any_zone(tmp_path):
    times = {
        "86400.5": 86400.5,
        "1970-01-02": 86400,
        "1970-01-02T01:02:03.25Z": 90123.25,
        "1970-01-02 00:00+05:30": 86400 - 19800,
        "1970-01-02 00:00:00 -0030": 86400 + 1800,
    }
    bad = ["", "1970-13-01", "1970-01-01 25:00", "inf"]
    (tmp_path / "events").write_text("".join(f"u\ti\t{time}\n" for time in (*times, *bad)))
    (log,) = open_logs([str(tmp_path / "events")], recipe := load_recipe("sequences"))
    (block,) = read_blocks(pieces.Piece(log), recipe)
    assert block.table["time"].to_pylist() == list(times.values())
    assert len(block.rejected) == len(bad)


@pytest.mark.parametrize("more", ['labels = ["click"]', 'keys = ["page"]', "plain_text = true"])
def test_a_recipe_of_sequences_holds_nothing_else(tmp_path, more):
    (tmp_path / "own.toml").write_text(f'{more}\n[sequences]\nby = "u"\norder = "t"\n[[lists]]\nfields = ["i"]')
    with pytest.raises(UsageError, match="sequences"):
        load_recipe(tmp_path / "own.toml")
