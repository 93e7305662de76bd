"""Ranked lists: their metrics against scikit-learn's, their loss against a plain loop, and whole groups in training."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, log_softmax
from sklearn.metrics import average_precision_score, ndcg_score

import ctrmill
from ctrmill.train.data import parts
from ctrmill.train.data.order import Order, Position
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks import list_metrics
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import kind_of
from tests.support.prepare_rig import prepare, read
from tests.support.rows import assert_same, weights
from tests.support.searches import RECIPE, saved, searches

SETTINGS = {"loss": "listwise", "batch_size": 24, "shuffle_buffer": 150, "hidden_units": [8], "embedding_dim": 4}
SETTINGS |= {"learning_rate": 0.02, "average_steps": None, "tensorboard": False, "monitor": "ndcg@10"}
TEST = searches(80, 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("searches")
    saved(TEST, folder / "test.csv")
    return folder


@pytest.fixture(scope="module")
def data(folder):
    log = saved(searches(120), folder / "log.csv")
    return prepare(folder, log, test=folder / "test.csv", split="0.8,0.2,0", recipe=RECIPE, parts=3)


@pytest.fixture(scope="module")
def run(data, folder):
    return ctrmill.fit(data.path, out=folder / "run", set=SETTINGS, epochs=2)


@pytest.fixture(scope="module")
def scores(run):
    return ctrmill.predict(run.path, TEST[["x", "site"]])


def oracle(rows, truth, scores):
    """For each query that has a relevant row: its weight and its NDCG@10."""
    groups = (own for query, own in rows.assign(score=scores).groupby("query") if query and own[truth].any())
    return np.array(
        [(own.w.mean(), ndcg_score([2 ** own[truth] - 1], [own.score], k=10) if own[1:].size else 1) for own in groups]
    ).T


def test_metrics_are_scikit_learns_and_ties_give_the_mean_over_their_orders():
    random = np.random.default_rng(0)
    groups = random.permutation(np.repeat(np.arange(12), [*[5] * 8, 2, 11, 30, 30]))
    grades = random.integers(0, 4, len(groups)) * (random.random(len(groups)) < 0.5)
    grades[np.unique(groups, return_index=True)[1]] = 2
    scores = np.where(groups < 9, random.integers(0, 3, len(groups)), random.random(len(groups)))
    found = list_metrics.by_group(1.0 * grades, scores, groups)
    for group in range(12):
        own, score = grades[groups == group], scores[groups == group]
        for k in (1, 3, 5, 10):
            assert found[f"ndcg@{k}"][group] == pytest.approx(ndcg_score([2**own - 1], [score], k=k))
        assert found["ndcg@10_by_chance"][group] == pytest.approx(ndcg_score([2**own - 1], [0 * score], k=10))
        nudges = permutations(np.arange(len(own)) / 100) if group < 9 else [0]
        orders, times = np.unique([own[np.argsort(-score - each)] > 0 for each in nudges], axis=0, return_counts=True)
        precisions = [average_precision_score(order, -np.arange(len(own))) for order in orders]
        assert found["map"][group] == pytest.approx(np.average(precisions, weights=times))
        assert found["mrr"][group] == pytest.approx(np.average(1 / (orders.argmax(1) + 1), weights=times))


def test_a_huge_grade_does_not_overflow_and_a_negative_one_gains_nothing():
    found = list_metrics.by_group(np.array([-3, 5000.0]), np.array([1.0, 0]), np.zeros(2, int))
    assert found["ndcg@10"] == pytest.approx(1 / np.log2(3))


def test_batches_hold_whole_groups_on_any_hosts_and_resume_anywhere(data):
    def batches(start, **more):
        stored = parts.of_split([data], "train")
        order = Order(
            parts=stored, schema=data.manifest.schema, batch_size=10, shuffle_buffer=90, seed=0, by_group=True
        )
        shares = replace(order, **more).shares(start, 1)
        return [([*zip(*(key.to_pylist() for key in own.batch.keys), strict=True)], own.after) for own in shares]

    alone, shared = batches(Position()), [batches(Position(), host=host, hosts=3) for host in range(3)]
    assert [rows for rows, _ in alone] == [
        [row for own, _ in step for row in own] for step in zip(*shared, strict=True)
    ]
    assert sorted(row for rows, _ in alone for _, row in rows) == sorted(read(data, "train").keys[1].to_pylist())
    queries = [query for own in shared for rows, _ in own for query in dict(rows) if query]
    assert len(queries) == len(set(queries))
    assert all(len(rows) <= 10 or len(dict(rows)) == 1 for rows, _ in alone)
    for step in range(0, len(alone), 4):
        assert batches(alone[step][1]) == alone[step + 1 :]


def test_the_loss_adds_a_softmax_over_each_group(data, run):
    rows, scorer = read(data, "valid"), Scorer.load(Run.open(run.path), Towers(1))
    rows = replace(rows, weight=np.random.default_rng(0).integers(0, 3, len(rows)).astype(np.float32))
    logits, (_, grade) = scorer.logits(rows), scorer.kinds
    found = scorer.model.row_losses(scorer.model.arrays(rows) | {"weight": rows.weight}, logits)
    clicks, grades, queries = rows.labels[:, 0], rows.targets[:, 0], np.array(rows.keys[0].to_pylist())
    expected = np.logaddexp(0, logits[:, 0] * (1 - 2 * clicks))
    expected += (logits[:, 1] - (grades - grade.mean) / grade.spread) ** 2 / 2
    for query in set(queries[rows.weight > 0]) - {""}:
        own, top = (queries == query) & (rows.weight > 0), grades[queries == query].max()
        shares = expit(logits[own, 0]) * rows.weight[own]
        expected[own] -= clicks[own] * np.log(shares / shares.sum())
        expected[own] -= (2 ** grades[own] - 1) / 2**top * log_softmax(logits[own, 1] + np.log(rows.weight[own]))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_three_towers_that_resume_end_as_one_does(data, run, tmp_path):
    ctrmill.fit(data.path, out=tmp_path, set=SETTINGS, epochs=2, max_steps=11)
    other = ctrmill.fit(data.path, out=tmp_path, resume=True, towers=3)
    assert other.steps == run.steps and other.valid["ndcg@10"] == pytest.approx(run.valid["ndcg@10"])
    assert_same(weights(tmp_path), weights(run.path), 1e-4)


def test_evaluate_ranks_stored_and_scattered_raw_rows_as_scikit_learn_does(data, run, scores, folder, cli, monkeypatch):
    shown = cli("evaluate", run.path, "--by", "site").out
    monkeypatch.setattr("ctrmill.train.tasks.gauc.PARTITION_ROWS", 200)
    raw = cli("evaluate", run.path, folder / "test.csv", "--by", "site", "--json").json["tasks"]
    stored = ctrmill.runs(run.path).runs[0].test
    for task in ("click", "grade"):
        own, found = np.asarray(scores[f"score_{task}"]), raw[task]
        sizes, ndcgs = oracle(TEST, task, own)
        assert found["ndcg@10"] == pytest.approx(np.average(ndcgs, weights=sizes))
        assert found["intervals"]["ndcg@10"][0] > found["ndcg@10_by_chance"]
        counts = len(ndcgs), TEST["query"].nunique() - 1 - len(ndcgs), (TEST["query"] == "").sum()
        assert (found["groups"], found["groups_skipped"], found["ungrouped_rows"]) == counts
        assert f"for {task}: {counts[0]}; with none, and so skipped: {counts[1]}." in shown
        for segment in found["segments"]:
            sizes, ndcgs = oracle(TEST[chosen := TEST.site == segment["value"]], task, own[chosen])
            assert segment["ndcg@10"] == pytest.approx(np.average(ndcgs, weights=sizes))
    assert stored["ndcg@10"] == pytest.approx(raw["click"]["ndcg@10"])
    assert "Validation NDCG@10" in (folder / "run/report.html").read_text()
    validated = Scorer.load(Run.open(run.path), Towers(1)).metrics(parts.of_split([data], "test"))["grade"]
    for key in ("groups", "groups_skipped", "ungrouped_rows", "mrr", "map"):
        assert validated[key] == pytest.approx(raw["grade"][key])


def test_the_gates_interval_is_over_groups_though_one_run_has_none(run, scores, folder, tmp_path):
    recipe = RECIPE | {"group": None, "labels": [], "numbers": [], "weight": None}
    plain = prepare(tmp_path, folder / "log.csv", recipe=recipe)
    with pytest.raises(ctrmill.UsageError, match='Put group = "COLUMN"'):
        ctrmill.fit(plain.path, out=tmp_path / "a", model="lr", set={"loss": "listwise"})
    blind = ctrmill.fit(plain.path, out=tmp_path / "a", model="lr", max_steps=0).path
    a, b = (
        oracle(TEST, "grade", np.asarray(own))[1]
        for own in (ctrmill.predict(blind, TEST)["score"], scores["score_grade"])
    )
    change = ctrmill.compare(blind, run.path, folder / "test.csv", min_gain=0.05).tasks["grade"]["ndcg@10"]
    assert (change.low, change.high) == pytest.approx(stats.norm.interval(0.95, np.mean(b - a), stats.sem(b - a)))
    figures = ctrmill.evaluate(run.path, TEST).tasks["grade"]  # a nightly job's first model must beat a random order
    by_chance = Figures(figures, rough=True, **{"ndcg@10": figures["ndcg@10_by_chance"]})
    assert [kind_of(figures).beats(each, Figures()) for each in (figures, by_chance)] == [True, False]
    with pytest.raises(ctrmill.GateError, match="worse than A in NDCG@10"):
        ctrmill.compare(run.path, blind, folder / "test.csv", gate=True)
