import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score, roc_curve

from ctrmill.train.evaluation.gate import decided
from ctrmill.train.tasks.auc import LogitCounts
from ctrmill.train.tasks.kinds import kind_of
from tests.support.kinds import compare, measure


def grouped_auc(labels, logits, groups, weights=None):
    found = measure(labels, logits, weights, gauc=groups)
    return found.gauc, found.gauc_groups, found.gauc_skipped


def counts(*columns, limit=None):
    return LogitCounts(limit).add(*(np.array(each, float) for each in columns))


def metrics(*columns):
    found = measure(*columns)
    return found.rows, found.auc, found.logloss, found.calibration


def sample(seed, rows=2000):
    """Labels, logits with many ties, and weights of which some are zero (or none, for an even seed)."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-1, 1.5, rows).round(seed % 3).astype(np.float32)
    labels = (rng.random(rows) < scores(logits)).astype(np.int32)
    return labels, logits, rng.exponential(size=rows).round(1) if seed % 2 else None


def scores(logits):
    return 1 / (1 + np.exp(-logits.astype(np.float64)))


@pytest.mark.parametrize("seed", range(6))
def test_metrics_equal_scikit_learns_with_ties_and_weights(seed):
    labels, logits, weights = sample(seed)
    found, p = measure(labels, logits, weights), scores(logits)
    assert found.rows == len(labels)
    assert found.auc == pytest.approx(roc_auc_score(labels, p, sample_weight=weights), abs=1e-12)
    assert found.logloss == pytest.approx(log_loss(labels, p, sample_weight=weights), abs=1e-12)
    assert found.calibration == pytest.approx(np.average(p, weights=weights) / np.average(labels, weights=weights))


@pytest.mark.parametrize("limit", [40, 400, 4000])
def test_past_the_limit_memory_is_bounded_and_auc_is_within_the_stated_error(limit):
    random = np.random.default_rng(limit)
    logits, weights = random.normal(-1, 1.5, 20_000).astype(np.float32), random.exponential(size=20_000)
    labels = random.random(20_000) < scores(logits)
    hosts = LogitCounts(limit), LogitCounts(limit)
    for index, rows in enumerate(np.split(np.arange(20_000), 100)):
        hosts[index % 2].add(labels[rows], logits[rows], weights[rows])
        assert sum(map(len, hosts[index % 2]._keys)) <= 1.5 * limit
    merged = LogitCounts(limit)
    for piece in (piece for own in hosts for piece in own.pieces(3)):
        merged.add_piece(piece)
    exact = measure(labels, logits, weights)
    assert exact.auc == pytest.approx(roc_auc_score(labels, logits, sample_weight=weights), abs=1e-12)
    for (auc,), (error,) in (merged.aucs(), counts(labels, logits, weights, limit=limit).aucs()):
        assert 0 < abs(auc - exact.auc) <= error < 4 / limit


def test_tiny_and_saturated_scores_are_told_apart():
    p = np.array([0.001, 0.002, 0.003, 0.004])
    assert measure([0, 0, 1, 1], np.log(p / (1 - p))).auc == 1
    assert metrics([0, 1], [800, 900]) == (2, 1.0, 400.0, 2.0)


def test_one_class_or_no_rows_is_undefined():
    assert metrics([], []) == (0, None, None, None)
    assert metrics([0, 1], [1, 2], [0, 0]) == (2, None, None, None)
    assert metrics([0, 0], [0, 0]) == (2, None, pytest.approx(np.log(2)), None)
    assert metrics([1, 0], [0, 0], [1, 0]) == (2, None, pytest.approx(np.log(2)), 0.5)
    assert grouped_auc([], [], []) == (None, 0, 0)
    assert grouped_auc([0, 1], [1, 2], [5, 6]) == (None, 0, 2)
    assert not len(counts([1, 1], [1, 2], [1, 1]).roc_points())
    assert counts([], [], []).calibration_bins() == []


def test_gauc_weighs_groups_by_rows_and_skips_those_with_one_class():
    labels, logits = [0, 1, 1, 1, 0, 0, 0, 0], [1, 2, 1, 2, 3, 4, 1, 2]
    assert grouped_auc(labels, logits, [7, 7, 3, 3, 3, 3, -1, -1]) == (pytest.approx(1 / 3), 2, 1)


@pytest.mark.parametrize("seed", range(4))
def test_gauc_equals_a_loop_over_groups(seed):
    labels, logits, weights = sample(seed, 200)
    groups = np.random.default_rng(seed).zipf(1.5, 200) << 33
    w = np.ones(200) if weights is None else weights * 1e6 ** (groups == groups.min())
    every = [groups == group for group in np.unique(groups)]
    used = [rows for rows in every if len(set(labels[rows & (w > 0)])) == 2]
    aucs = [roc_auc_score(labels[rows], logits[rows], sample_weight=w[rows]) for rows in used]
    expected = pytest.approx(np.average(aucs, weights=[rows.sum() for rows in used]), abs=1e-12)
    assert grouped_auc(labels, logits, groups, w) == (expected, len(used), len(every) - len(used))


def test_roc_points_are_a_thin_part_of_the_whole_curve():
    labels, logits, weights = sample(5)
    false, true = counts(labels, logits, weights).roc_points(50).T
    whole = np.column_stack(roc_curve(labels, logits, sample_weight=weights, drop_intermediate=False)[:2])
    assert 40 < len(false) <= 50
    assert (false[0], true[0], false[-1], true[-1]) == (0, 0, 1, 1)
    assert all(np.abs(whole - point).sum(axis=1).min() < 1e-12 for point in zip(false, true, strict=True))


def test_calibration_bins_keep_ties_together():
    bins = counts([0, 1, 0, 1, 1, 0], [0, 0, 0, 0, 50, 50], [1, 1, 1, 1, 3, 1]).calibration_bins(3)
    assert [(found["rows"], found["score"], found["rate"]) for found in bins] == [(4, 0.5, 0.5), (2, 1.0, 0.75)]


def test_a_targets_errors_are_weighted():
    first, weightless = measure([1, 2, 5, 0], [4, 2, 1, 7], [1, 2, 1, 0], by="aaab", task="target").segments
    assert (first.rows, first.rmse, first.mae) == (3, ((9 + 16) / 4) ** 0.5, (3 + 4) / 4)
    assert (weightless.rows, weightless.rmse, weightless.mae, weightless.auc) == (1, None, None, None)


def test_the_interval_of_rmse_is_the_bootstraps():
    random = np.random.default_rng(0)
    values, shared, own = random.normal(size=(3, 2000)) * [[10], [2], [1]]
    a, b = values + shared, values + shared + own
    found = compare(values, a, b, task="target")

    def rmse(scores, rows):
        return np.sqrt(np.square(scores - values)[rows].mean(-1))

    assert (found.rmse.a, found.rmse.b) == pytest.approx((rmse(a, ...), rmse(b, ...)))
    assert found.rmse.difference == pytest.approx(found.rmse.b - found.rmse.a)
    draws = random.integers(0, 2000, (1000, 2000))
    interval = np.quantile(rmse(b, draws) - rmse(a, draws), [0.025, 0.975])
    assert [found.rmse.low, found.rmse.high] == pytest.approx(interval, abs=0.006)
    assert decided({"t": found}, better=False) == "RMSE and MAE of 't'"
    assert not decided({"t": compare(values, b, a, task="target")}, better=False)


@pytest.mark.parametrize(
    ("task", "factor", "fault"), [("target", 1.5, ""), ("target", 10, "RMSE"), ("label", -1, "AUC")]
)
def test_a_day_is_faulted_if_the_served_model_does_far_worse_on_it(task, factor, fault):
    labels, logits, _ = sample(2)
    usual, now = (measure(labels, logits * each, task=task) for each in (1, factor))
    kind = kind_of(now)
    assert (kind.day_fault(now, usual[kind.watched.key], now, 0.1, 2) or "").partition(" ")[0] == fault
