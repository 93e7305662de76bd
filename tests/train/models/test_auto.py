"""The default model, and the ways of training that it brought: knots, a trained rare id and averaged weights."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import ctrmill
from ctrmill.formats.store.versions import open_version
from ctrmill.train.data import parts
from ctrmill.train.data.order import Position, Share
from ctrmill.train.data.rare_ids import RareIds
from ctrmill.train.layers import knots
from ctrmill.train.models import registry
from ctrmill.train.models.auto import Auto
from ctrmill.train.runs.run import Run
from ctrmill.train.settings import RETRIEVAL_MODELS
from tests.support.rows import assert_same, fields, weights

RECIPE = {
    "labels": ["click", "buy"],
    "targets": ["watch"],
    "numbers": [{"fields": ["price", "budget"]}],
    "categories": [{"fields": ["item"]}],
    "lists": [{"fields": ["seen"], "shares": "item", "padding": "0"}],
}
SMALL = {"embedding_dim": 4, "hidden_units": [16], "learning_rate": 0.01, "table_learning_rate": 0.01}


def log(rows, seed=0, budget=5.0):
    """Clicks come at middling prices, which no straight line can tell."""
    random = np.random.default_rng(seed)
    price, item = random.lognormal(2, 1, rows).round(2), random.zipf(1.4, rows) % 500 + 1
    click = random.random(rows) < np.where((price > 5) & (price < 12), 0.8, 0.1)
    seen = [[*random.integers(1, 30, size), 0, 0] for size in random.integers(3, size=rows)]
    columns = {"price": price, "budget": np.full(rows, budget), "item": item, "seen": seen}
    return pa.table({"click": click, "buy": click & (item % 2 > 0), "watch": 30.0 * click, **columns})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return ctrmill.prepare(log(3000), recipe=RECIPE, out=tmp_path_factory.mktemp("store")).path


@pytest.fixture(scope="module")
def fitted(data, tmp_path_factory):
    return ctrmill.fit(data, out=tmp_path_factory.mktemp("auto"), set=SMALL, max_steps=120, tensorboard=False)


def scores(run, rows):
    return ctrmill.predict(run, rows)["score"].to_numpy()


def test_it_learns_every_task_and_the_kept_model_is_the_one_that_was_validated(fitted):
    assert list(fitted.tasks) == ["click", "buy", "watch"] and fitted.best.auc > 0.78
    assert ctrmill.evaluate(fitted.path, split="valid").logloss == pytest.approx(fitted.best.logloss, abs=1e-6)
    assert Run.open(fitted.path).record.settings["batch_size"] == 32


def test_a_number_that_never_varied_has_no_effect_and_an_outlier_counts_as_the_last_knot(fitted):
    assert (scores(fitted.path, log(50, 1, budget=900.0)) == scores(fitted.path, log(50, 1))).all()
    dear = [log(50, 1).set_column(3, "price", [[price] * 50]) for price in (1e4, 1e9)]
    assert (scores(fitted.path, dear[0]) == scores(fitted.path, dear[1])).all()


@pytest.mark.slow
def test_sharded_towers_and_a_resume_end_with_the_same_model(data, fitted, tmp_path):
    ctrmill.fit(data, out=tmp_path, set=SMALL, max_steps=50, towers=2, shard_tables=True, tensorboard=False)
    ctrmill.fit(data, out=tmp_path, max_steps=120, resume=True)
    assert_same(weights(tmp_path), weights(fitted.path), 2e-3)


@pytest.mark.slow
def test_a_warm_start_on_a_later_day_scores_as_the_older_run(data, fitted, tmp_path):
    later = ctrmill.prepare(log(9000, seed=2), parent=data, out=tmp_path / "store").path
    ctrmill.fit(later, out=tmp_path / "warm", warm_start=fitted.path, model="auto", max_steps=0)
    assert scores(tmp_path / "warm", log(200, 3)) == pytest.approx(scores(fitted.path, log(200, 3)), abs=1e-6)


@pytest.mark.slow
def test_it_slims_and_exports(fitted, tmp_path):
    assert (
        ctrmill.slim(fitted.path, out=tmp_path / "slim", keep=2, method="permutation", max_steps=2).kept[0] == "price"
    )
    for format in ("savedmodel", "onnx"):
        assert ctrmill.export(fitted.path, out=tmp_path / format, format=format).difference < 1e-4


@pytest.mark.parametrize("name", sorted(registry.BUILT_IN.keys() - {"word2vec", "esmm", "din", *RETRIEVAL_MODELS}))
def test_every_architecture_takes_numbers_as_embeddings(name):
    gate = {"first_gate_fields": ["x", "a"]} if name == "finalmlp" else {}
    settings = registry.check_settings({"architecture": name, "number_knots": 5} | gate)
    model = registry.build(settings, fields(knots={"x": (-1.0, 0.0, 2.0), "y": ()}))
    assert any(key.endswith(".ramps") for key in model.trainable_names)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["lr", "din"])
def test_knots_let_other_models_find_the_middling_prices(data, tmp_path, model):
    changes = {"number_knots": 16, "learning_rate": 0.05, "tensorboard": False}
    assert ctrmill.fit(data, out=tmp_path, model=model, set=changes, batch_size=100, epochs=1).best.auc > 0.78


def test_ramps_add_up_to_numpys_interpolation_and_a_common_value_takes_one_knot():
    random = np.random.default_rng(0)
    values = np.where(random.random(5000) < 0.9, -0.3, random.normal(2, 1, 5000)).astype(np.float32)
    found = knots.fit_knots(values, 12)
    assert len(found) == 12 and np.float32(-0.3) in found and found[-1] == values.max()
    numbers = random.normal(2, 3, (50, 1)).astype(np.float32)
    ramps = knots.ramps(numbers, [found], 15).numpy()[:, 0]
    assert ramps.sum(1) + 5.5 == pytest.approx(np.interp(numbers[:, 0], found, range(12)), abs=1e-4)


def test_the_rare_id_stands_in_for_a_value_seen_n_times_with_a_chance_of_3_in_3_plus_n(data):
    version = open_version(data)
    rows = next(parts.read(parts.of_split([version], "train")))
    rare = next(field.rare_id for field in version.manifest.fields if field.name == "item")
    vocabulary = pa.parquet.read_table(version.vocabulary).drop_null().to_pandas().query("value != ''")
    for count in (2, 9):
        ids = np.full((20_000, 1), vocabulary[vocabulary["count"] == count]["id"].iloc[0])
        share = Share(replace(rows.take(np.zeros(20_000, int)), sparse=ids), np.arange(20_000), 20_000, Position())
        assert np.mean(RareIds(version, 3, 0)(share).batch.sparse == rare) == pytest.approx(3 / (3 + count), abs=0.015)


def test_values_that_are_ids_already_are_never_replaced_by_a_rare_id(tmp_path):
    recipe = {"labels": ["click"], "categories": [{"fields": ["item"]}, {"fields": ["slot"], "ids": 10}]}
    logs = pa.table({"click": np.arange(200) % 2, "item": np.arange(200) % 50, "slot": np.arange(200) % 10})
    version = open_version(ctrmill.prepare(logs, recipe=recipe, out=tmp_path).path)
    rows = next(parts.read(parts.of_split([version], "train")))
    noisy = RareIds(version, 3, 0)(Share(rows, np.arange(len(rows)), len(rows), Position())).batch
    assert (noisy.sparse != rows.sparse).any(0).tolist() == [True, False]


def test_a_hundred_million_rows_get_one_epoch_of_large_batches():
    found = Auto.suggested(fields(ids=20_000_000), 100_000_000, True)
    assert (found["epochs"], found["batch_size"], found["embedding_dim"], found["table_l2"]) == (1, 8192, 16, 5e-6)
