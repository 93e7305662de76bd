"""Each architecture against its formula, written out row by row in NumPy."""

import itertools
from dataclasses import replace
from functools import partial
from importlib import resources

import numpy as np
import pytest
import tensorflow as tf

from ctrmill.formats.core.metadata import documents
from ctrmill.train.devices.towers import Towers
from ctrmill.train.engine.network import Network
from ctrmill.train.models import checks, registry
from tests.support.networks import scrambled
from tests.support.rows import SCHEMA, fields, rows

BATCH = rows(12, 5)


def network(schema=SCHEMA, **settings):
    made = Network(partial(registry.build, registry.check_settings(settings), fields(schema)), Towers(1))
    made.randomise()
    return made


def look(table, row):
    """A vector for each categorical field: a list's is the mean of its items', or zeros."""
    items = BATCH.lists[0][row].as_py()
    return [*table[BATCH.sparse[row]], table[items].mean(0) if items else np.zeros(table.shape[1])]


def hidden(w, values):
    for layer in range(2):
        values = np.maximum(values @ w[f"deep.{layer}.kernel"] + w[f"deep.{layer}.bias"], 0)
    return values


def first_order(w, row):
    return np.concatenate([BATCH.dense[row] * w["numeric.linear"], *look(w["linear"], row)])


def field_vectors(w, row):
    return [*(BATCH.dense[row][:, None] * w["numeric.vectors"]), *look(w["vectors"], row)]


def pairwise(w, row):
    return sum(a * b for a, b in itertools.combinations(field_vectors(w, row), 2))


def lr(w, row):
    return first_order(w, row).sum() + w["output.bias"]


def fm(w, row):
    return lr(w, row) + pairwise(w, row).sum()


def deepfm(w, row):
    joined = np.concatenate([first_order(w, row), pairwise(w, row), hidden(w, np.concatenate(field_vectors(w, row)))])
    return (
        joined @ np.vstack([w["output.first_order"], w["output.second_order"], w["output.kernel"]]) + w["output.bias"]
    )


def wide_deep(w, row):
    a, b, _, tags = look(w["vectors"], row)
    deep = hidden(w, np.concatenate([BATCH.dense[row], a, b, tags])) @ w["output.kernel"] + w["output.bias"]
    return w["wide"][BATCH.sparse[row, 2]] + deep


def dcnv2(w, row):
    first = crossed = np.concatenate([BATCH.dense[row], *look(w["vectors"], row)])
    for layer in range(3):
        crossed = first * (crossed @ w[f"cross.{layer}.kernel"] + w[f"cross.{layer}.bias"]) + crossed
    return np.concatenate([crossed, hidden(w, first)]) @ w["output.kernel"] + w["output.bias"]


DEEP = {"embedding_dim": 3, "hidden_units": [5, 4], "dropout": 0.5}  # dropout must be off when scoring


@pytest.mark.parametrize(
    ("formula", "settings"), [(lr, {}), (fm, {"embedding_dim": 3}), (deepfm, DEEP), (wide_deep, DEEP), (dcnv2, DEEP)]
)
def test_logits_follow_the_formula_and_a_weight_counts_as_repeats(formula, settings):
    settings = settings | {"architecture": formula.__name__.replace("_", "-")}
    made = network(replace(SCHEMA, crosses=("c",)), **settings)
    values = scrambled(made)
    assert min(map(len, BATCH.lists[0])) == 0
    expected = [formula(values, row) for row in range(len(BATCH))]
    np.testing.assert_allclose(made.logits(made.stage(BATCH)), expected, rtol=1e-4, atol=1e-5)

    repeats = replace(BATCH.take(np.repeat(np.arange(len(BATCH)), BATCH.weight.astype(int))), weight=None)
    weighted, repeated = (made.gradients(made.stage(batch)) for batch in (BATCH, repeats))
    for first, second in zip(tf.nest.flatten(weighted), tf.nest.flatten(repeated), strict=True):
        np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-5)
    checks.require_sound(made.model, registry.build(made.settings, made.model.fields))


def test_a_table_has_rows_only_for_its_own_fields():
    made = network(replace(SCHEMA, crosses=("c",)), architecture="wide-deep", **DEEP)
    assert {name: table.spec.rows for name, table in made.tables.items()} == {"wide": 20, "vectors": 60}


def test_dropout_varies_by_step_and_repeats_by_seed():
    def losses():
        made = network(architecture="deepfm", learning_rate=1e-12, first_order_dropout=0.5, **DEEP)
        scrambled(made)
        return [made.step(made.stage(BATCH)).loss.numpy() for _ in range(3)]

    first = losses()
    assert len(set(first)) == 3
    assert first == losses()


def test_bfloat16_trains_to_nearly_the_loss_of_float32():
    def losses(precision):
        made = network(architecture="dcnv2", embedding_dim=4, hidden_units=[8], learning_rate=0.02, precision=precision)
        return [made.step(made.stage(rows(64, step))).loss.numpy() for step in range(30)]

    exact, mixed = losses("float32"), losses("bfloat16")
    assert mixed != exact
    assert np.mean(exact[-5:]) < exact[0] - 0.05
    np.testing.assert_allclose(mixed, exact, atol=0.02)


@pytest.mark.parametrize("schema", [replace(SCHEMA, sparse=(), lists=()), replace(SCHEMA, dense=(), lists=())])
def test_only_numbers_or_only_ids_train(schema):
    made = network(schema, architecture="deepfm", learning_rate=0.01, embedding_dim=2, hidden_units=[4])
    batch = replace(
        BATCH, lists=(), dense=BATCH.dense[:, : len(schema.dense)], sparse=BATCH.sparse[:, : len(schema.sparse)]
    )
    losses = [made.step(made.stage(batch)).loss.numpy() for _ in range(10)]
    assert losses[-1] < losses[0]


def test_every_preset_is_valid():
    names = {
        entry.name.removesuffix(".toml") for entry in (resources.files("ctrmill") / "train/models/presets").iterdir()
    }
    assert names >= {"deepfm", "deepfm-bars", "deepfm-small-data", "wide-deep", "dcnv2", "fm", "lr"}
    for name in names:
        assert registry.check_settings(documents.read_toml(name, "train.models")).architecture in name
