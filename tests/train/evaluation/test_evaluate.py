from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import ctrmill
from ctrmill.train.tasks.auc import sigmoid
from ctrmill.train.tasks.meter import Z
from tests.support.kinds import measure
from tests.support.rows import SCHEMA, rows, version
from tests.support.rows import scores as probabilities

KEYED = replace(SCHEMA, keys=("user", "country"))
TEST = rows(600, 3, KEYED)
QUICK = {"batch_size": 100, "learning_rate": 0.03, "tensorboard": False}


def train(data, folder, model="lr", **flags):
    return ctrmill.fit(data.path, out=folder / "run", model=model, set=QUICK, **{"epochs": 1} | flags).path


def assert_sklearns(found, labels, scores, weights):
    assert (found["rows"], found.get("positives", labels.sum())) == (len(labels), labels.sum())
    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    assert found["auc"] == pytest.approx(roc_auc_score(labels, scores, sample_weight=weights), abs=1e-6)
    assert found["logloss"] == pytest.approx(log_loss(labels, scores, sample_weight=weights), abs=1e-6)
    assert found["calibration"] == pytest.approx(weights @ scores / (weights @ labels), abs=1e-6)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    test = [TEST.slice(0, 250), TEST.slice(250, 600)]
    return train(version(folder / "data", [rows(1000, 1, KEYED)], test=test, schema=KEYED), folder)


@pytest.mark.parametrize("spilled", [False, True])
def test_every_metric_equals_scikit_learns_overall_and_in_each_segment(cli, run, spilled, monkeypatch):
    if spilled:
        monkeypatch.setattr("ctrmill.train.tasks.gauc.PARTITION_ROWS", 200)
        monkeypatch.setattr("ctrmill.train.evaluation.labelled_rows.CHUNK_LOGITS", 100)
        monkeypatch.setattr("ctrmill.train.inference.scorer.BATCH_ROWS", 64)
    found = cli("evaluate", run, "--by", "country", "--gauc", "user", "--json").json
    labels, scores, (users, countries) = TEST.labels[:, 0], probabilities(run, TEST)[:, 0], map(np.array, TEST.keys)

    def check(figures, within):
        assert_sklearns(figures, labels[within], scores[within], TEST.weight[within])
        groups = [within & (users == user) for user in set(users)]
        aucs = [roc_auc_score(labels[own], scores[own], sample_weight=TEST.weight[own]) for own in groups]
        assert figures["gauc"] == pytest.approx(np.average(aucs, weights=np.sum(groups, 1)), abs=1e-6)

    check(found, np.ones(600, bool))
    segments = found["tasks"]["label"]["segments"]
    assert sorted(segment["value"] for segment in segments) == list("01234")
    for segment in segments:
        check(segment, countries == segment["value"])


def test_tiny_scores_are_told_apart():
    scores = np.array([0.001, 0.002, 0.003, 0.004])
    task = measure([0, 0, 1, 1], np.log(scores / (1 - scores)), by="aaaa")
    assert task.auc == task.segments[0].auc == 1


def test_gauc_weighs_raw_groups_by_rows_and_skips_those_of_one_class():
    users = [*"AABBBBCC", "", ""]
    task = measure([0, 1, 1, 1, 0, 0, 0, 0, 0, 1], [1, 2, 1, 2, 3, 4, 1, 2, 1, 2], by=users, gauc=users)
    assert (task.gauc, task.gauc_groups, task.gauc_skipped) == (pytest.approx(1 / 3), 2, 1)
    found = [(segment.value, segment.auc, segment.gauc) for segment in task.segments]
    assert found == [("B", 0, 0), ("", 1, None), ("A", 1, 1), ("C", None, None)]


def test_the_auc_interval_is_delongs_on_the_logit_scale():
    random = np.random.default_rng(0)
    logits = random.normal(size=300).round(1)
    clicked = random.random(300) < sigmoid(logits - 1)
    wins = np.heaviside(logits[clicked, None] - logits[None, ~clicked], 0.5)
    auc, variance = wins.mean(), sum(wins.mean(axis).var(ddof=1) / len(wins.mean(axis)) for axis in (0, 1))
    reach = Z * np.sqrt(variance) / (auc * (1 - auc)) * np.array([-1, 1])
    assert measure(clicked, logits).intervals["auc"] == pytest.approx(sigmoid(np.log(auc / (1 - auc)) + reach))


@pytest.mark.parametrize("task", ["label", "target"])
def test_weighted_intervals_are_as_wide_as_a_bootstraps(task):
    random = np.random.default_rng(1)
    outputs, weights = random.normal(size=800), random.lognormal(0, 0.5, 800)
    truths = outputs + random.normal(size=800) if task == "target" else random.random(800) < sigmoid(outputs)
    found = measure(truths, outputs, weights=weights, task=task)
    assert set(found.intervals) == ({"rmse", "mae"} if task == "target" else {"auc", "logloss", "calibration"})
    draws = [measure(truths, outputs, weights=weights * random.poisson(1, 800), task=task) for _ in range(200)]
    for metric, (low, high) in found.intervals.items():
        assert low < getattr(found, metric) < high
        assert high - low == pytest.approx(2 * Z * np.std([getattr(each, metric) for each in draws]), rel=0.15)


def test_figures_that_rest_on_little_are_marked(cli, run, tmp_path):
    few = replace(TEST.slice(0, 8), keys=(pa.array(["one"] * 8),) * 2)
    shown = cli("evaluate", run, version(tmp_path, [], test=[few], schema=KEYED).path, "--gauc", "user").out
    assert "≈0." in shown and "only one group has" in shown and "These figures are rough" in shown


def test_a_task_with_no_rows_is_undefined():
    task = measure([], [], by=[], gauc=[])
    assert (task.rows, task.auc, task.logloss, task.gauc, task.segments) == (0, None, None, None, ())


def test_sampled_negatives_are_corrected_exactly_once(cli, tmp_path):
    schema, random = replace(SCHEMA, weight=None), np.random.default_rng(0)

    def rare_clicks(count, seed):
        batch = rows(count, seed, schema)
        return replace(batch, labels=batch.labels * (random.random((count, 1)) < 0.05))

    whole, test = rare_clicks(100_000, 1), rare_clicks(50_000, 2)
    sampled = whole.take(np.flatnonzero(whole.labels[:, 0] | (random.random(len(whole)) < 0.1)))
    run = train(version(tmp_path, [sampled], test=[test], schema=schema, negative_rate=0.1), tmp_path, epochs=3)
    for split, batch, weights in (("test", test, None), ("train", sampled, np.where(sampled.labels[:, 0], 1, 10))):
        found = cli("evaluate", run, "--split", split, "--json").json
        assert found["calibration"] == pytest.approx(1, abs=0.15)
        assert_sklearns(found, batch.labels[:, 0], probabilities(run, batch)[:, 0], weights)


def test_esmm_has_three_tasks_and_counts_conversions_with_no_click(cli, tmp_path):
    schema = replace(KEYED, labels=("click", "conversion"), weight=None)
    test = rows(400, 2, schema)
    run = train(version(tmp_path, [rows(200, 1, schema)], test=[test], schema=schema), tmp_path, "esmm")
    found = cli("evaluate", run, "--by", "country", "--json").json
    (click, conversion), scores = test.labels.T, probabilities(run, test)
    assert_sklearns(found, click, scores[:, 0], None)
    assert_sklearns(found["tasks"]["cvr"], conversion[click > 0], scores[click > 0, 1], None)
    assert_sklearns(found["tasks"]["pay"], click * conversion, scores[:, 2], None)
    assert sum(segment["rows"] for segment in found["tasks"]["cvr"]["segments"]) == click.sum()
    assert found["unclicked_conversions"] == (conversion > click).sum() > 0


def test_many_segments_fill_one_screen_and_stay_text(cli, run, tmp_path):
    batch = rows(5000, 4, KEYED)
    names = pa.array(["[red]\x1b[2J"] * 10 + [f"user {index}" for index in range(4990)])
    other = version(tmp_path, [], test=[replace(batch, keys=(names, names))], schema=KEYED)
    shown = cli("evaluate", run, other.path, "--by", "user").out
    assert len(shown.splitlines()) < 35
    assert "20 largest of 4,991" in shown
    assert r"[red]\x1b[2J" in shown
    assert "Report:" not in shown  # another dataset leaves the run's report alone


def test_a_dataset_may_have_other_keys_than_the_run(run, tmp_path):
    schema = replace(KEYED, keys=("region", "user"))
    other = version(tmp_path, [], test=[replace(TEST, keys=TEST.keys[::-1])], schema=schema)
    own = ctrmill.evaluate(run, by="country", gauc="user")
    assert ctrmill.evaluate(run, other.path, by="region", gauc="user").tasks["label"].gauc == pytest.approx(own.gauc)


def test_one_class_is_undefined(cli, run, tmp_path):
    other = version(tmp_path, [], test=[replace(TEST, labels=TEST.labels * 0)], schema=KEYED)
    found = cli("evaluate", run, other.path, "--json").json
    assert (found["auc"], found["calibration"], found["logloss"] > 0) == (None, None, True)
    assert "needs rows of both classes" in cli("evaluate", run, other.path).out


@pytest.mark.parametrize(
    ("changes", "batch", "flags", "code", "words"),
    [
        ({"encoding": "another"}, TEST, (), 3, ("encoding-0", "another")),
        ({}, TEST, ("--split", "valid"), 3, ("valid split", "is empty", "--split test")),
        ({}, TEST, ("--by", "city"), 2, ("no key 'city'", "user, country")),
        ({}, TEST, ("--gauc", "a"), 2, ("no key 'a'",)),
        ({"schema": replace(KEYED, labels=())}, replace(TEST, labels=TEST.labels[:, :0]), (), 3, ("no labels",)),
        ({"schema": replace(KEYED, labels=("paid",))}, TEST, (), 3, ("labels label", "has paid")),
    ],
)
def test_what_cannot_be_measured_is_refused(cli, run, tmp_path, changes, batch, flags, code, words):
    other = version(tmp_path, [], test=[batch], **{"schema": KEYED} | changes)
    outcome = cli("evaluate", run, other.path, *flags)
    assert (outcome.code, outcome.out) == (code, "")
    assert all(word in outcome.err for word in words), outcome.err


def test_scores_that_overflow_are_an_error(cli, tmp_path):
    huge = replace(rows(50), dense=np.full((50, 2), 3e38, np.float32))
    run = train(version(tmp_path, [rows(100)], test=[huge]), tmp_path, "fm", max_steps=0)
    outcome = cli("evaluate", run)
    assert (outcome.code, "not finite" in outcome.err) == (3, True)
