import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import ctrmill
from ctrmill.formats.core.compute import machine
from ctrmill.train.tasks import paired
from ctrmill.train.tasks.auc import sigmoid
from tests.support import shop
from tests.support.kinds import compare

Z = 1.959963984540054


def sample(count, seed=0):
    random = np.random.default_rng(seed)
    truth = random.normal(size=count)
    clicked = random.random(count) < sigmoid(truth - 1)
    return clicked, *((truth - 1 + random.normal(0, noise, count)).round(1) for noise in (0.5, 0.8))


def test_the_auc_interval_is_delongs_as_computed_over_all_pairs():
    clicked, a, b = sample(300)
    wins = np.array([np.heaviside(logits[clicked, None] - logits[None, ~clicked], 0.5) for logits in (a, b)])
    covariance = np.cov(wins.mean(2)) / clicked.sum() + np.cov(wins.mean(1)) / (~clicked).sum()
    change, reach = wins[1].mean() - wins[0].mean(), Z * np.sqrt([-1, 1] @ covariance @ [-1, 1])
    found = compare(clicked, a, b).auc
    assert (found.difference, found.low, found.high) == pytest.approx((change, change - reach, change + reach))


def test_weighted_figures_are_scikit_learns_and_their_intervals_match_a_bootstrap():
    clicked, a, b = sample(600)
    random = np.random.default_rng(1)
    weights = random.lognormal(0, 0.7, 600)
    found = compare(clicked, a, b, weights)
    for own, metric in ((found.auc, roc_auc_score), (found.logloss, log_loss)):

        def both(weights, metric=metric):
            return [metric(clicked, sigmoid(logits), sample_weight=weights) for logits in (a, b)]

        assert [own.a, own.b] == pytest.approx(both(weights))
        draws = [np.diff(both(weights * random.poisson(1, 600))) for _ in range(200)]
        assert own.high - own.difference == pytest.approx(Z * np.std(draws), rel=0.15)


def test_too_few_rows_leave_figures_undefined():
    one_class = compare([1, 1], [0, 0], [1, 1])
    assert one_class.auc == paired.Difference() and one_class.logloss.difference < 0
    one_each = compare([1, 0], [1, 0], [0, 1])
    assert (one_each.auc.difference, one_each.auc.low) == (-1, None)


@pytest.mark.parametrize(("users", "skew"), [(30, 0), (500, 1), (500, 1.3)])
def test_ties_are_called_a_difference_one_time_in_twenty_however_heavy_the_users(users, skew):
    """Each model has an error of its own for each user, and neither is better over all users."""
    random, shares, called = np.random.default_rng(0), np.arange(1.0, users + 1) ** -skew, []
    for _ in range(600):
        user = random.choice(users, 1500, p=shares / shares.sum())
        truth = random.normal(0, 0.7, users)[user] + random.normal(-1.5, 1, len(user))
        clicked = random.random(len(user)) < sigmoid(truth)
        found = compare(clicked, *(truth + random.normal(0, 0.4, users)[user] for _ in "ab"), keys=[user])
        called.append([not own.low <= 0 <= own.high for own in (found.auc, found.logloss)])
    assert np.mean(called, 0) == pytest.approx([0.05, 0.05], abs=0.03)


def test_a_key_of_few_values_or_of_unique_ones_leaves_rows_independent():
    clicked, a, b = sample(300)
    keys = np.arange(300) % 5, np.arange(300), np.full(300, -1)
    assert compare(clicked, a, b, keys=keys) == compare(clicked, a, b)


def test_repeating_each_users_rows_does_not_narrow_the_interval(tmp_path):
    recipe = {"labels": ["click"], "keys": ["id"], "categories": [{"fields": ["item"]}]}
    data = ctrmill.prepare(shop.table(500), out=tmp_path / "store", recipe=recipe).path
    flags = {"model": "lr", "set": {"learning_rate": 0.1}, "tensorboard": False}
    runs = [ctrmill.fit(data, out=tmp_path / f"{steps}", max_steps=steps, **flags).path for steps in (0, 3)]
    once = shop.table(300, seed=3)
    nine_times = once.take(np.arange(2700) % 300)
    stored = ctrmill.prepare(nine_times, out=tmp_path / "store", vocabulary=data, split="0,0,1").path
    found = [ctrmill.compare(*runs, rows) for rows in (once, nine_times, stored, nine_times.drop("id"))]
    widths = np.array([each.logloss.high - each.logloss.low for each in found])
    assert widths / widths[0] == pytest.approx([1, 1, 1, 1 / 3], rel=0.06)
    assert [each.keys for each in found] == [("id",)] * 3 + [()]


@pytest.fixture(scope="module")
def good(world):
    return world.run(dropout=0.5)


@pytest.fixture(scope="module")
def poor(world, tmp_path_factory):
    """Of another recipe and vocabulary, which lack the item."""
    folder = tmp_path_factory.mktemp("poor")
    recipe = 'labels = ["click"]\nmin_count = 1\nnumbers = [{fields = ["price"]}]\ncategories = [{fields = ["Item"]}]'
    (folder / "recipe.toml").write_text(recipe)
    data = ctrmill.prepare(world.log, test=world.later, out=folder / "store", recipe=folder / "recipe.toml").path
    return ctrmill.fit(
        data, out=folder / "run", model="lr", set={"learning_rate": 0.1, "batch_size": 128}, epochs=1
    ).path


def test_the_gate_fails_only_a_worse_model_and_still_prints_the_figures(world, good, poor, cli):
    failed = cli("compare", good, poor, world.later, "--gate")
    assert failed.code == 4 and "B is worse" in failed.out and "AUC and log loss of 'click'" in failed.err
    assert cli("compare", good, poor, world.later, "--json").json["worse"]
    better = cli("compare", poor, good, world.later, "--gate", "--json")
    assert better.json["auc"]["low"] > 0 and not better.err
    assert "B is better than A in AUC and log loss of 'click'" in cli("compare", poor, good, world.later).out
    same = cli("compare", good, good, world.later, "--gate", "--json").json
    assert same["auc"]["low"] == same["logloss"]["high"] == 0


def test_more_rows_than_memory_holds_are_refused(good, poor, cli, tmp_path, monkeypatch):
    log = shop.write(tmp_path / "log.csv", shop.table(300, seed=5))
    monkeypatch.setattr(machine, "available_bytes", lambda: 256 * 299)
    refused = cli("compare", good, poor, log)
    assert refused.code == 2 and "Comparing 300 rows" in refused.err and "at most 299 rows" in refused.err


def test_a_row_that_one_model_cannot_read_is_left_out_for_both(good, poor, cli, tmp_path):
    rows = shop.table(300, seed=5)
    log = shop.write(tmp_path / "log.csv", shop.changed(rows, conversion=[7] + [0] * 299))
    done = cli("compare", poor, good, log, "--json")
    assert (done.json["rows"], done.json["rejected"]) == (299, 1) and "line 2: the label 'conversion'" in done.err
    for side, run in (("a", poor), ("b", good)):
        ctrmill.predict(run, log, out=tmp_path / f"{side}.csv")
        scores = shop.scores(tmp_path / f"{side}.csv")[1:]
        assert done.json["auc"][side] == pytest.approx(roc_auc_score(rows["click"][1:], scores), abs=1e-4)
        assert done.json["logloss"][side] == pytest.approx(log_loss(rows["click"][1:], scores), abs=1e-5)


@pytest.mark.slow
def test_tasks_are_matched_by_their_labels(world, good, cli):
    esmm, buys = world.run("esmm", precision="bfloat16"), world.run("lr", label="conversion")
    assert list(ctrmill.compare(esmm, good, world.later).tasks) == ["ctr"]
    assert list(ctrmill.compare(esmm, buys, world.later).tasks) == ["pay"]
    tasks = ctrmill.compare(esmm, esmm, world.later).tasks
    assert [task.rows for task in tasks.values()] == [1500, np.sum(shop.table(1500, seed=1)["click"]), 1500]
    refused = cli("compare", good, buys, world.later)
    assert refused.code == 2 and "labels differ" in refused.err


def test_the_gate_does_not_pass_what_it_cannot_judge(world, good, cli, tmp_path):
    refused = cli("compare", good, good, world.log, "--gate")
    assert refused.code == 3 and f"cannot judge on {world.log}" in refused.err
    log = shop.write(tmp_path / "log.csv", shop.changed(shop.table(20), click=[0] * 20))
    assert cli("compare", good, good, log, "--gate").code == 3


@pytest.mark.slow
def test_logs_that_a_model_or_its_warm_start_trained_on_are_named(world, good, cli, tmp_path):
    child = world.prepare(world.later, parent=world.data)
    copy = shutil.copy(world.log, tmp_path / "renamed.csv")

    def seen(*datasets, **flags):
        out = tmp_path / f"run-{len(list(tmp_path.iterdir()))}"
        ctrmill.fit(datasets, out=out, model="lr", max_steps=0, **flags)
        if start := flags.get("warm_start"):
            shutil.rmtree(start)
        done = cli("compare", good, out, copy, world.later, "--json")
        assert done.json["seen_by_a"] == [str(copy)] and f"{out} was trained or validated on" in done.err
        return out, done.json["seen_by_b"]

    alone, logs = seen(child)
    assert logs == [str(world.later)]  # the parent's log gave it only a vocabulary
    assert seen(world.data, child)[1] == [str(copy), str(world.later)]
    assert seen(world.data, warm_start=alone)[1] == [str(copy), str(world.later)]


def test_a_stored_split_gives_what_its_raw_log_gives(world, good, poor, cli, tmp_path):
    own = ctrmill.prepare(world.later, out=tmp_path, vocabulary=world.data, split="0,0,1").path
    other = world.run("lr")
    raw, stored = (cli("compare", other, good, data, "--json").json for data in (world.later, own))
    assert stored["auc"] == pytest.approx(raw["auc"], abs=1e-5) and stored["rows"] == 1500
    assert cli("compare", poor, good, own).code == 3  # the ids mean other values to one of them
    assert "was trained or validated on" in cli("compare", other, good, world.data, "--split", "train").err


@pytest.mark.parametrize("min_count", [1, 1000])
def test_the_gate_refuses_a_versions_parts_given_as_raw_logs(tmp_path, cli, min_count):
    (tmp_path / "recipe.toml").write_text('labels = ["click"]\ncategories = [{fields = ["item", "Item"]}]')
    log = shop.write(tmp_path / "log.csv", shop.table(600))
    data = ctrmill.prepare(
        log, out=tmp_path / "store", recipe=tmp_path / "recipe.toml", format="parquet", min_count=min_count
    ).path
    run = ctrmill.fit(data, out=tmp_path / "run", model="lr", max_steps=1, tensorboard=False).path
    parts = sorted(Path(data).glob("train/*.parquet"))
    copies = [shutil.copy(part, tmp_path) for part in parts]
    for given in (parts, copies):
        done = cli("compare", run, run, *given, "--gate")
        assert done.code in (2, 3) and "dataset version" in done.err, done.err


def test_compare_warns_of_strange_values_as_predict_does(good, cli, tmp_path):
    log = shop.write(tmp_path / "log.csv", shop.table(300, items=2000))
    assert "Many values are new to the model: item" in cli("compare", good, good, log).err


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (("--min-gain", "0.01"), 0, ""),
        (("--min-gain", "0.5"), 4, "under --min-gain 0.5"),
        (("--calibration", "0.5,2"), 0, ""),
        (("--calibration", "2,3"), 4, "outside 2 to 3"),
        (("--calibration", "1.1"), 2, "such as 0.9,1.1"),
        (("--segments", "Größe=XXL"), 3, "No row has Größe=XXL"),
    ],
)
def test_each_rule_of_the_gate(world, good, poor, cli, flags, code, words):
    done = cli("compare", poor, good, world.later, *flags)
    assert (done.code, words in done.err) == (code, True), done.err


def test_a_model_that_is_better_overall_fails_where_a_segment_loses(world, good, poor, cli, tmp_path):
    rows = shop.table(3000, seed=2)
    odd = np.array([int(item[1:]) % 2 if item else 0 for item in rows["item"].to_pylist()])
    flipped = np.arange(3000) < 300
    rows = shop.changed(rows, click=np.where(flipped, 1 - odd, rows["click"]), id=np.where(flipped, "new", "old"))
    log = shop.write(tmp_path / "log.csv", rows)
    assert cli("compare", poor, good, log, "--gate", "--segments", "id=old").code == 0
    done = cli("compare", poor, good, log, "--segments", "id")
    assert done.code == 4 and "where id=new" in done.err and "id=old" not in done.err
