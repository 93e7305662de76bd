"""A group's rows stay together, in one split and one part."""

import numpy as np
import pandas as pd
import pytest

import ctrmill
from ctrmill.etl.stages import grouping
from ctrmill.formats.store.manifest import SPLITS
from tests.support.prepare_rig import digests, prepare
from tests.support.searches import RECIPE, saved, searches

ROWS = searches(300)
TIMED = RECIPE | {"time": "time"}


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """Three files, which three tasks gather."""
    monkeypatch.setattr(grouping, "TASK_ROWS", 700)
    return [saved(ROWS[start : start + 800], tmp_path / f"{start:04}.csv") for start in (0, 800, 1600)]


def stored(version):
    """Each stored row's query, number, split and part, in order."""
    return pd.DataFrame(
        (query, int(row), split, part.path)
        for split in SPLITS
        for part in version.manifest.splits[split].parts
        for batch in version.read(part)
        for query, row in zip(*(key.to_pylist() for key in batch.keys), strict=True)
    ).set_axis(["query", "row", "split", "part"], axis=1)


def assert_whole(rows):
    runs = rows.assign(run=(rows["query"] != rows["query"].shift()).cumsum())[rows["query"] != ""]
    assert (runs.groupby("query")[["run", "part"]].nunique() == 1).all(axis=None)


@pytest.mark.parametrize(("how", "shuffle"), [("random", True), ("random", False), ("last-rows", True), ("time", True)])
def test_scattered_groups_are_whole_and_the_shares_hold(logs, tmp_path, how, shuffle):
    rows = stored(prepare(tmp_path, logs, recipe=TIMED, split_by=how, shuffle=shuffle, parts=4))
    assert_whole(rows)
    assert sorted(rows.row) == list(ROWS.row) and list(rows["query"]) == list(ROWS["query"][rows.row])
    assert list(rows.split.value_counts(normalize=True)[list(SPLITS)]) == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    assert how != "random" or rows[rows["query"] == ""].split.nunique() == 3
    rows["moment"] = ROWS["time" if how == "time" else "row"][rows.row].to_numpy()
    ends = rows.groupby([rows["query"].where(rows["query"] != "", rows.row), "split"]).moment.max().groupby("split")
    in_order = ends.max()["train"] < ends.min()["valid"] and ends.max()["valid"] < ends.min()["test"]
    assert in_order == (how != "random")


def test_spark_gives_the_same_bytes(spark, logs, tmp_path):
    local, other = (
        prepare(tmp_path, logs[0], recipe=RECIPE, out=tmp_path / str(bool(s)), spark=s) for s in (None, spark)
    )
    assert digests(local.path) == digests(other.path)


def test_sampling_and_rejected_rows_thin_a_group_and_do_not_part_it(logs, tmp_path):
    bad = saved(ROWS[:3].assign(time="never"), tmp_path / "bad.csv")
    rows = stored(prepare(tmp_path, [*logs, bad], recipe=TIMED, negative_rate=0.3, max_rejected=0.01))
    assert_whole(rows)
    lost = ROWS.drop(rows.row)
    assert len(lost) > 400 and not lost.click.any()
    assert set(lost["query"]) & set(rows[rows.split != "train"]["query"]) <= {""}


def test_logs_that_are_held_out_keep_their_rows_and_shared_groups_are_counted(tmp_path, caplog):
    train, test = ROWS[:1500], ROWS[1500:]
    version = prepare(tmp_path, saved(train, tmp_path / "a.csv"), test=saved(test, tmp_path / "b.csv"), recipe=RECIPE)
    for split, rows in stored(version).groupby("split"):
        assert_whole(rows)
        assert sorted(rows.row) == list((train if split == "train" else test).row)
    assert f"{len(set(train['query']) & set(test['query']) - {''})} values of 'query' are in --valid" in caplog.text


def test_carried_groups_are_whole_and_train(logs, tmp_path):
    first = prepare(tmp_path, logs, recipe=TIMED, keep_held_out=True)
    child = prepare(tmp_path, saved(searches(100, 1), tmp_path / "next.csv"), parent=first.path, carry=[first.path])
    before, rows = stored(first).query("split != 'train' and query != ''"), stored(child)
    assert_whole(rows)
    carried = rows[rows["query"].str.startswith("q0")]
    assert set(carried.split) == {"train"} and sorted(carried.row) == sorted(before.row)


def test_a_group_over_the_limit_is_refused_until_its_value_stands_for_none(tmp_path):
    rows = ROWS.loc[np.zeros(10_001, int)].assign(query="guest", row=range(10_001))
    halves = [saved(rows[start::2], tmp_path / f"{start}.csv") for start in (0, 1)]
    with pytest.raises(ctrmill.DataError, match="Over 10,000 rows have 'guest' as their 'query'"):
        prepare(tmp_path, halves, recipe=RECIPE)
    assert prepare(tmp_path, halves, recipe=RECIPE | {"missing": ["guest"]}).manifest.splits["test"].rows == 1000


@pytest.mark.parametrize(
    ("name", "scattered", "outcome", "proposed"),
    [
        ("query", False, "click", True),
        ("query", True, "grade", True),
        ("search_id", True, "click", True),
        ("query", True, "click", False),  # as in a log of ads, where the query is a field
        ("user", False, "click", False),
        ("session_id", False, "grade", False),
    ],
)
def test_init_proposes_a_group_only_for_lists(tmp_path, name, scattered, outcome, proposed):
    rows = searches(100, scattered=scattered).query("query != ''")[[outcome, "query", "x"]]
    flags = {} if proposed or outcome == "click" else {"target": outcome}
    draft = ctrmill.init(saved(rows.rename(columns={"query": name}), tmp_path / "log.csv"), **flags)
    assert (*draft.labels, *draft.targets) == (outcome,)
    assert (f'group = "{name}"' in draft.recipe, name in draft.fields) == (proposed, not proposed)
