"""Table updates against dense NumPy optimisers."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.train.data.fields import Fields, IdRanges
from ctrmill.train.devices.towers import Towers
from ctrmill.train.embeddings.tables import TableSpec
from ctrmill.train.engine.network import Network
from ctrmill.train.models.base import BaseModel
from ctrmill.train.settings import Settings

ROWS, WIDTH = 200, 4


class Dot(BaseModel):
    """A row's loss is its id's vector times its numbers, so the numbers are its gradient."""

    def __init__(self, settings):
        super().__init__(settings, Fields(schema=Schema(), ids=ROWS))

    @property
    def table_specs(self):
        return [TableSpec("table", IdRanges(((0, ROWS),)), WIDTH, ("ids",), 0.05, self.settings.table_dtype)]

    def arrays(self, batch):
        return {"ids": batch.sparse[:, 0], "numbers": batch.dense}

    def forward(self, inputs):
        return inputs["table:ids"]

    def row_losses(self, inputs, logits):
        return tf.reduce_sum(logits * inputs["numbers"], 1)


def network(towers=1, **settings):
    made = Network(lambda: Dot(Settings(architecture="dot", **settings)), Towers(towers))
    made.randomise()
    return made


def batch(ids, gradients):
    return Batch(np.zeros((len(ids), 0), np.int32), np.float32(gradients), np.int64(ids)[:, None])


def step(made, ids, gradients, pace=1.0):
    made.step(replace(made.stage(batch(ids, gradients), True), weight=1.0), pace)


def read(made):
    return made.logits(made.stage(batch(np.arange(ROWS), np.zeros((ROWS, WIDTH))))).astype(np.float64)


class Oracle:
    """The textbook rules, on the chosen rows of a whole table."""

    def __init__(self, name, weights, rate, l2=0.0):
        self.name, self.weights, self.rate, self.l2 = name, weights.copy(), rate, l2
        self.first, self.second, self.steps = np.zeros_like(weights), np.zeros_like(weights), 0

    def step(self, ids, gradients, rows, pace=1.0):
        summed = np.zeros_like(self.weights)
        np.add.at(summed, ids, gradients)
        gradient = (summed + self.l2 * self.weights)[rows]
        self.steps += 1
        if self.name == "adam":
            self.first[rows] = 0.9 * self.first[rows] + 0.1 * gradient
            self.second[rows] = 0.999 * self.second[rows] + 0.001 * gradient**2
            scale = np.sqrt(self.second[rows] / (1 - 0.999**self.steps)) + 1e-8
            gradient = self.first[rows] / (1 - 0.9**self.steps) / scale
        elif self.name != "sgd":
            self.second[rows] += gradient**2 if self.name == "adagrad" else (gradient**2).mean(1, keepdims=True)
            gradient = gradient / (np.sqrt(self.second[rows]) + 1e-10)
        self.weights[rows] -= pace * self.rate * gradient


def test_two_towers_gradients_on_one_id_are_summed_before_they_are_squared():
    made = network(towers=2, optimizer="adagrad", learning_rate=1.0)
    before = read(made)
    step(made, [7, 7], np.ones((2, WIDTH)))
    for variables in made.tables["table"].variables.values():
        assert variables["squares"].numpy()[7].tolist() == [4] * WIDTH
    np.testing.assert_allclose(before[7] - read(made)[7], 1, rtol=1e-6)


@pytest.mark.parametrize("name", ["adam", "adagrad", "rowwise-adagrad", "sgd"])
def test_lazy_rules_match_numpy_on_repeated_ids_and_leave_other_rows_alone(name):
    made, random = network(optimizer=name, learning_rate=0.01), np.random.default_rng(0)
    start = read(made)
    oracle = Oracle(name, start, 0.01)
    for _ in range(30):
        ids, gradients = random.integers(0, 12, 16), random.normal(size=(16, WIDTH))
        step(made, ids, gradients)
        oracle.step(ids, gradients, np.unique(ids))
    np.testing.assert_allclose(read(made), oracle.weights, atol=2e-6)
    assert (read(made)[12:] == start[12:]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rate", "l2", "noise", "steps", "tolerance"),
    [
        ("sgd", 1.0, 1e-2, 1e-3, 300, 1e-3),
        ("adagrad", 0.02, 1e-3, 1e-3, 600, 0.02),
        ("rowwise-adagrad", 0.02, 1e-3, 1e-3, 600, 0.02),
        ("adam", 0.001, 1e-5, 1e-5, 3000, 0.01),
        ("adam", 0.001, 1e-5, 1e-3, 600, 0.2),  # the worst case: young rows, whose start has not yet decayed
    ],
)
def test_table_l2_has_the_effect_of_the_dense_form(name, rate, l2, noise, steps, tolerance):
    """Long-tailed ids, some never seen, under a rate that drops midway. L2 on touched rows alone is the foil."""
    made, random = network(optimizer=name, learning_rate=rate, table_l2=l2), np.random.default_rng(0)
    dense, foil = (Oracle(name, read(made), rate, l2) for _ in range(2))
    drift = random.normal(size=(ROWS, WIDTH))
    for index in range(steps):
        ids, pace = random.zipf(1.6, 8) % ROWS, 1.0 if index < steps * 2 / 3 else 0.3
        gradients = noise * (0.3 * drift[ids] + random.normal(size=(8, WIDTH)))
        step(made, ids, gradients, pace)
        dense.step(ids, gradients, np.arange(ROWS), pace)
        foil.step(ids, gradients, np.unique(ids), pace)
    ours, foils = (np.linalg.norm(found - dense.weights) for found in (read(made), foil.weights))
    assert ours < tolerance * np.linalg.norm(dense.weights)
    assert ours < foils / 5


@pytest.mark.parametrize("l2", [0.0, 0.01])
def test_lazy_averages_match_one_that_is_kept_for_every_row_at_every_step(l2):
    made, random = network(optimizer="sgd", learning_rate=0.5, table_l2=l2, average_steps=20), np.random.default_rng(0)
    dense = Oracle("sgd", read(made), 0.5, l2)
    average = dense.weights.copy()
    for count in range(1, 151):
        ids, gradients = random.zipf(1.6, 8) % ROWS, random.normal(0, 0.02, (8, WIDTH))
        step(made, ids, gradients)
        dense.step(ids, gradients, np.arange(ROWS))
        average += (dense.weights - average) / min(1.01 + count / 5, 20.01)
    scored = made.logits(made.stage(batch(np.arange(ROWS), np.zeros((ROWS, WIDTH)))))
    assert np.linalg.norm(scored - average) < 0.2 * np.linalg.norm(dense.weights - average)


def test_clipping_scales_the_summed_gradient():
    made = network(optimizer="sgd", learning_rate=1.0, clip_norm=1.0)
    before = read(made)
    step(made, [1, 1, 2], [[1, 0, 0, 0], [2, 0, 0, 0], [0, 4, 0, 0]])
    np.testing.assert_allclose((before - read(made))[1:3, :2], [[0.6, 0], [0, 0.8]], atol=1e-6)


@pytest.mark.parametrize("compile", [False, True])
def test_bfloat16_rows_keep_updates_that_are_far_below_their_precision(compile):
    """Near 1, bfloat16 has steps of 0.004 or more. Rounding to the nearest would lose every update of 0.0002."""
    made = network(optimizer="sgd", learning_rate=1.0, table_dtype="bfloat16", compile=compile)
    made.tables["table"].write(np.arange(ROWS), {"weights": np.ones((ROWS, WIDTH), np.float32)})
    for _ in range(100):
        step(made, np.arange(ROWS), np.full((ROWS, WIDTH), 0.0002))
    assert made.tables["table"].variables[0]["weights"].dtype == tf.bfloat16
    assert read(made).mean() == pytest.approx(0.98, abs=0.002)
    assert read(made).std() < 0.012  # as for independent roundings: sqrt(100 × 0.05 × 0.95) × 0.0039
