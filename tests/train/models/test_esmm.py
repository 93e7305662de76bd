from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

import ctrmill
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.synthetic.writer import SyntheticLog
from ctrmill.train.models import registry
from ctrmill.train.models.esmm import with_pay
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.auc import sigmoid
from tests.support import generated
from tests.support.generated import probabilities
from tests.support.rows import fields, rows, scores, version

SCHEMA = Schema(labels=("click", "sale"), dense=("x",), sparse=("a", "b"))


def esmm(schema=SCHEMA, negative_rate=1.0, **settings):
    return registry.build(
        registry.check_settings({"architecture": "esmm", **settings}), fields(schema, negative_rate=negative_rate)
    )


def losses(model, labels, click, conversion):
    """Each row's loss, and its gradient on the two logits."""
    logits = tf.constant(np.tile(np.float32([click, conversion, 0]), (len(labels), 1)))
    with tf.GradientTape() as tape:
        tape.watch(logits)
        found = model.row_losses(
            model.arrays(replace(rows(len(labels), schema=SCHEMA), labels=np.int32(labels))), logits
        )
    return found.numpy(), tape.gradient(found, logits).numpy()[:, :2]


def test_paying_is_clicking_and_then_converting():
    click, conversion = np.random.default_rng(0).uniform(-12, 12, (2, 200, 1))
    np.testing.assert_allclose(
        sigmoid(with_pay(click, conversion)[:, 2:]), sigmoid(click) * sigmoid(conversion), rtol=1e-9
    )


@pytest.mark.parametrize(("logit", "expected"), [(-40, [0, 40, 120]), (40, [80 - np.log(2), 40 - np.log(2), 0])])
def test_extreme_logits_have_exact_losses_and_finite_gradients(logit, expected):
    found, gradients = losses(esmm(), [[0, 0], [1, 0], [1, 1]], logit, logit)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert np.isfinite(gradients).all()


def test_the_true_rates_minimise_the_loss_on_sampled_negatives():
    # Of 1,000 rows, 20 are clicked and 5 of those convert. A tenth of the other 980 is kept.
    labels = [[0, 0]] * 98 + [[1, 0]] * 15 + [[1, 1]] * 5
    truth = np.log(20 / 980), np.log(5 / 15)
    np.testing.assert_allclose(losses(esmm(negative_rate=0.1), labels, *truth)[1].sum(0), 0, atol=1e-4)
    assert abs(losses(esmm(), labels, *truth)[1].sum(0)[0]) > 10


def test_a_conversion_with_no_click_counts_as_neither_and_is_reported_once(cli, tmp_path):
    stray, neither = losses(esmm(), [[0, 1], [0, 0]], -1, 2)[0]
    assert stray == neither
    batch = rows(300, schema=SCHEMA)
    clicks, sales = batch.labels.T
    data = version(tmp_path / "data", [batch], [batch], schema=SCHEMA)
    outcome = cli("fit", data.path, "--out", tmp_path / "run", "--model", "esmm", "--epochs", 3)
    assert outcome.err.count(f"{(sales > clicks).sum()} of the 300 rows read so far have 'sale' without 'click'") == 1
    assert outcome.err.count("so far") == 1
    tasks = Run.open(tmp_path / "run").best.state.valid
    assert {task: found.rows for task, found in tasks.items()} == {"ctr": 300, "cvr": clicks.sum(), "pay": 300}


def test_labels_are_chosen_by_name():
    model = esmm(replace(SCHEMA, labels=("sale", "cart", "click")), label="click", conversion="cart")
    labels = np.int32([[1, 0, 1], [0, 1, 1], [0, 1, 0], [0, -1, 0], [0, -1, 1]])
    found = np.column_stack([kind.truths(replace(rows(5), labels=labels)) for kind in model.task_kinds])
    np.testing.assert_array_equal(found, [[1, 0, 0], [1, 1, 1], [0, np.nan, 0], [0, np.nan, 0], [1, np.nan, np.nan]])
    for labels, settings in ((("click",), {}), (SCHEMA.labels, {"conversion": "click"})):
        with pytest.raises(UsageError, match="needs a conversion label"):
            esmm(replace(SCHEMA, labels=labels), **settings)


@pytest.fixture(scope="module")
def funnel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("funnel")
    manifest, batch = generated.encoded(folder, "funnel", 60_000, "funnel")
    train, valid, test = batch.slice(0, 45_000), batch.slice(45_000, 55_000), batch.slice(55_000, 60_000)
    clicked = [part.take(np.flatnonzero(part.labels[:, 0])) for part in (train, valid)]
    settings = {"tensorboard": False, "hidden_units": [32], "learning_rate": 0.003, "epochs": 6, "monitor": "logloss"}
    ctrmill.fit(
        generated.stored(folder / "all", manifest, train, valid), out=folder / "esmm", model="esmm", set=settings
    )
    # The rival gets as many steps, and keeps its best model by conversions, where ESMM goes by clicks.
    rival = settings | {"label": "conversion", "batch_size": 128}
    ctrmill.fit(
        generated.stored(folder / "clicked", manifest, *clicked), out=folder / "rival", model="deepfm", set=rival
    )
    return folder, test


@pytest.mark.slow
def test_conversion_over_all_impressions_is_nearer_the_truth_than_from_clicks_alone(funnel):
    folder, test = funnel
    truth = probabilities(SyntheticLog("funnel", 60_000))["conversion"][55_000:]
    errors = {}
    for name, task in (("esmm", 1), ("rival", 0)):
        errors[name] = np.abs(scores(folder / name, test)[:, task] - truth).mean()
    assert errors["esmm"] < 0.8 * errors["rival"]


@pytest.mark.slow
def test_a_field_that_moves_only_conversions_outranks_noise(funnel):
    ranked = ctrmill.rank(funnel[0] / "esmm", method=["dropout", "permutation"], steps=60, penalty=0.001)
    for ranking in ranked.methods.values():
        order = [found.field for found in ranking]
        assert order.index("price") < min(order.index(name) for name in ("device", "session", "hour"))
