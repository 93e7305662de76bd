"""Before its first step, a warm start scores the rows whose values survive as the older run did."""

import random

import numpy as np
import pyarrow as pa
import pytest

import ctrmill

RECIPE = {
    "labels": ["y"],
    "min_count": 1,
    "numbers": [{"fields": ["price"]}],
    "categories": [{"fields": ["item"]}, {"fields": ["user"], "hash_buckets": 7}, {"fields": ["slot"], "ids": 4}],
    "lists": [{"fields": ["seen"], "shares": "item"}],
}
SMALL = {"hidden_units": [8], "embedding_dim": 4, "learning_rate": 0.05, "batch_size": 64, "tensorboard": False}


def day(first, last=None):
    """Its items are ten from `first` on."""
    dice = random.Random(first)

    def item():
        return f"i{dice.randrange(first, last or first + 10)}"

    def row():
        price, own = dice.choice([None, round(dice.lognormvariate(1, 1), 2)]), item()
        others = {
            "user": f"u{dice.randrange(30)}",
            "slot": dice.randrange(4),
            "seen": [item(), item()][: dice.randrange(3)],
        }
        news = {"city": f"c{dice.randrange(5)}", "age": dice.random(), "title": [dice.random(), 1.0]}
        return {"y": int(dice.random() < int(own[1:]) % 3 / 2), "price": price, "item": own} | others | news

    return pa.Table.from_pylist([row() for _ in range(300)])


def scores(run, rows):
    return ctrmill.predict(run, rows)["score"].to_numpy()


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    return ctrmill.prepare(day(0), recipe=RECIPE, out=folder, forget_after=1).path


@pytest.fixture(scope="module")
def older(first, tmp_path_factory):
    return ctrmill.fit(first, out=tmp_path_factory.mktemp("older"), set=SMALL, max_steps=40).path


@pytest.mark.slow
def test_across_expiry_and_in_a_window_over_it(first, older, tmp_path, caplog):
    caplog.set_level("INFO", "ctrmill")
    later = ctrmill.prepare(day(5), parent=first, out=tmp_path / "store").path
    run = ctrmill.fit([later, first], out=tmp_path / "run", warm_start=older, max_steps=0).path
    assert "kept the rows of 20 of 25 ids. 5 new ids" in caplog.text and "with optimiser state" in caplog.text
    expected = scores(older, day(5))
    assert expected.std() > 0.05
    np.testing.assert_allclose(scores(run, day(5)), expected, atol=1e-6)
    # The first day's stored rows are read with the later ids, so they score as their raw rows do.
    whole = ctrmill.prepare(day(0), vocabulary=first, split="0,0,1", out=tmp_path / "whole").path
    clicks, found = np.asarray(day(0)["y"]), scores(run, day(0))
    logloss = -np.log(np.where(clicks, found, 1 - found)).mean()
    assert ctrmill.evaluate(run, whole).logloss == pytest.approx(logloss, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["deepfm", "dcnv2", "dlrm", "din"])
def test_with_fields_added_in_another_lineage(first, model, tmp_path, caplog):
    older = ctrmill.fit(first, out=tmp_path / "older", model=model, set=SMALL, max_steps=12).path
    added = {
        "numbers": [{"fields": ["age", "price"]}],
        "categories": [{"fields": ["slot"], "ids": 9}, {"fields": ["city"]}, *RECIPE["categories"][1::-1]],
        "vectors": [{"fields": ["title"]}],
    }
    data = ctrmill.prepare(day(3), recipe=RECIPE | added, min_count=2, out=tmp_path / "store").path
    run = ctrmill.fit(data, out=tmp_path / "run", warm_start=older, max_steps=0).path
    before = scores(run, day(3))
    assert "never reads" not in caplog.text
    np.testing.assert_allclose(before, scores(older, day(3)), atol=2e-5)
    ctrmill.fit(data, out=run, resume=True, max_steps=3)
    ranked = ctrmill.rank(run, method="permutation").methods["permutation"]
    assert all(each.score for each in ranked)  # the new fields have begun to learn


@pytest.mark.slow
def test_a_changed_field_starts_anew_with_a_warning(older, tmp_path, caplog):
    changed = {
        "numbers": [{"fields": ["price"], "transform": "standard"}],
        "categories": [{"fields": ["item"]}, {"fields": ["user"], "hash_buckets": 8}],
    }
    data = ctrmill.prepare(day(0), recipe=RECIPE | changed, out=tmp_path / "store").path
    run = ctrmill.fit(data, out=tmp_path / "run", warm_start=older, max_steps=0).path
    assert "changed, and that start anew: price, user." in caplog.text
    rows = day(0)
    others = (
        rows.drop_columns(["price", "user"])
        .append_column("price", day(1)["price"])
        .append_column("user", day(1)["user"])
    )
    np.testing.assert_array_equal(scores(run, rows), scores(run, others))

    stranger = ctrmill.prepare(
        day(0), recipe={"labels": ["y"], "categories": [{"fields": ["city"]}]}, out=tmp_path / "other"
    )
    with pytest.raises(ctrmill.UsageError, match="No weight"):
        ctrmill.fit(stranger.path, out=tmp_path / "none", warm_start=older)
