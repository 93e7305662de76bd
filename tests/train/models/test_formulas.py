"""Architectures against their formulas, row by row in NumPy, on rows with a vector, a shared list and a target."""

import itertools
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit, softmax

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.train.data.fields import Fields
from ctrmill.train.devices.towers import Towers
from ctrmill.train.engine.network import Network
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.models import checks, registry
from tests.support.networks import scrambled

SCHEMA = Schema(("click",), ("x",), ("user", "item"), lists=("seen",), targets=("watch",), vectors=(("title", 2),))
FIELDS = Fields(
    schema=SCHEMA,
    ids=80,
    ranges={"user": ((0, 64),), "item": ((64, 80),), "seen": ((64, 80),)},
    shares={"seen": "item"},
    target_means=(30.0,),
    target_spreads=(10.0,),
)
HISTORIES = [[65, 66, 70], [], [79]]
BATCH = Batch(
    np.int32([[1], [0], [-1]]),
    np.float32([[0.5], [-1], [2]]),
    np.int64([[3, 66], [63, 64], [0, 79]]),
    (pa.array(HISTORIES),),
    targets=np.float32([[35], [np.nan], [60]]),
    vectors=(np.float32([[1, -1], [0, 0], [0.3, 2]]),),
)
TASKS = "click", "watch"


def network(fields=FIELDS, **settings):
    checked = registry.check_settings({"embedding_dim": 3, "hidden_units": [4], "dropout": 0.5}, settings)
    return Network(lambda: registry.build(checked, fields), Towers(1))


class Row:
    def __init__(self, w, index):
        self.w, self.ids, self.history = w, BATCH.sparse[index], HISTORIES[index]
        self.numbers = np.concatenate([BATCH.dense[index], BATCH.vectors[0][index]])

    def embeddings(self, table="vectors"):
        """Of the user and the item, and the mean of the history's."""
        table = self.w[table]
        return [*table[self.ids], table[self.history].sum(0) / max(len(self.history), 1)]

    @property
    def x(self):
        return np.concatenate([self.numbers, *self.embeddings()])

    def dense(self, name, *pieces):
        return np.concatenate(pieces) @ self.w[f"{name}.kernel"] + self.w.get(f"{name}.bias", 0)

    def hidden(self, name, *pieces):
        return np.maximum(self.dense(f"{name}.0", *pieces), 0)

    def mix(self, name, x, outputs):
        return softmax(self.dense(f"{name}.shares", x)) @ np.array(outputs)

    def heads(self, inputs):
        pairs = zip(TASKS, inputs, strict=True)
        return np.concatenate([self.dense(f"output.{task}", self.hidden(f"head.{task}", x)) for task, x in pairs])


def deepfm(row):
    own = [*(row.numbers[:, None] * row.w["numeric.vectors"]), *row.embeddings()]
    first = np.concatenate([row.numbers * row.w["numeric.linear"], *row.embeddings("linear")])
    second = sum(a * b for a, b in itertools.combinations(own, 2))
    deep = row.hidden("deep", own[0], row.numbers[1:], *row.embeddings())
    return first @ row.w["output.first_order"] + second @ row.w["output.second_order"] + row.dense("output", deep)


def finalmlp(row):
    context = row.hidden("first.gate", row.w["context"][row.ids[0]], row.numbers[1:])
    first = row.hidden("first", row.x * 2 * expit(row.dense("first.gate.output", context)))
    second = row.hidden("second", row.x * 2 * expit(row.w["second.gate.output.bias"]))
    heads = zip(np.split(first, 2), row.w["fusion.kernel"], np.split(second, 2), strict=True)
    return row.dense("output", first, second) + sum(a @ kernel @ b for a, kernel, b in heads)


def bottom(row):
    return np.maximum(row.dense("bottom.output", row.hidden("bottom", row.numbers)), 0)


def dlrm(row):
    dots = [a @ b for a, b in itertools.combinations([bottom(row), *row.embeddings()], 2)]
    return row.dense("output", row.hidden("top", bottom(row), dots))


def dlrm_cross(row):
    first = crossed = np.concatenate([bottom(row), *row.embeddings()])
    for layer in range(2):
        crossed = first * row.dense(f"cross.{layer}.up", row.dense(f"cross.{layer}", crossed)) + crossed
    return row.dense("output", row.hidden("top", crossed))


def din(row):
    (user, item, _), pooled = row.embeddings(), np.zeros(3)
    for seen in row.w["vectors"][row.history]:
        hidden = row.dense("attention.seen.0", seen, seen * item) + row.dense("attention.seen.query", item)
        pooled += row.dense("attention.seen.output", np.maximum(hidden, 0)) * seen
    deep = row.hidden("deep", row.numbers, user, item, pooled, pooled * item)
    return row.dense("output", deep) + (pooled * item) @ row.w["output.products"]


def din_mean(row):
    _, item, mean = row.embeddings()
    return row.dense("output", row.hidden("deep", row.x, mean * item)) + (mean * item) @ row.w["output.products"]


def shared_bottom(row):
    return row.heads([row.hidden("bottom", row.x)] * 2)


def mmoe(row):
    experts = [row.hidden(f"expert.{index}", row.x) for index in range(4)]
    return row.heads([row.mix(f"gate.{task}", row.x, experts) for task in TASKS])


def ple(row):
    click = watch = both = row.x
    for level in ("level.0", "level.1"):
        own = [row.hidden(f"{level}.task.click.0", click), row.hidden(f"{level}.task.watch.0", watch)]
        shared = [row.hidden(f"{level}.shared.{index}", both) for index in range(2)]
        click = row.mix(f"{level}.task.click.gate", click, [own[0], *shared])
        watch = row.mix(f"{level}.task.watch.gate", watch, [own[1], *shared])
        both = row.mix(f"{level}.shared.gate", both, own + shared) if level == "level.0" else None
    return row.heads([click, watch])


def widths(row, project):
    """The item and the history are 2 wide, and so come before the user."""
    _, item, seen = row.embeddings("vectors.dim2")
    if project:
        item, seen = item @ row.w["vectors.dim2.projection"][0], seen @ row.w["vectors.dim2.projection"][1]
    return item, seen, row.embeddings()[0]


def dlrm_widths(row):
    dots = [a @ b for a, b in itertools.combinations([bottom(row), *widths(row, True)], 2)]
    return row.dense("output", row.hidden("top", bottom(row), dots))


def shared_bottom_widths(row):
    return row.heads([row.hidden("bottom", row.numbers, *widths(row, False))] * 2)


FINAL = {"second_hidden_units": [6], "fusion_heads": 2, "first_gate_fields": ["user", "title"]}


@pytest.mark.parametrize(
    ("architecture", "formula", "settings"),
    [
        ("deepfm", deepfm, {}),
        ("finalmlp", finalmlp, FINAL),
        ("dlrm", dlrm, {}),
        ("dlrm", dlrm_cross, {"interaction": "cross", "cross_layers": 2, "cross_rank": 2}),
        ("dlrm", dlrm_widths, {"embedding_dims": {"item": 2}}),
        ("din", din, {}),
        ("din", din_mean, {"pooling": "mean"}),
        ("shared-bottom", shared_bottom, {}),
        ("shared-bottom", shared_bottom_widths, {"embedding_dims": {"seen": 2}}),
        ("mmoe", mmoe, {}),
        ("ple", ple, {}),
    ],
)
def test_logits_follow_the_formula(architecture, formula, settings):
    made = network(architecture=architecture, **settings)
    values = scrambled(made)
    expected = [formula(Row(values, index)) for index in range(len(BATCH))]
    np.testing.assert_allclose(made.logits(made.stage(BATCH)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("pooling", ["attention", "softmax"])
def test_din_compiles_and_padding_changes_no_score(pooling):
    """The compiled step pads rows, items and the lists' length, and the plain one pads nothing."""
    losses = []
    for compiled in (False, True):
        made = network(architecture="din", pooling=pooling, compile=compiled, learning_rate=0.05)
        scrambled(made)
        losses.append([made.step(made.stage(BATCH, True)).loss.numpy() for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-4)
    alone = [made.logits(made.stage(BATCH.slice(index, index + 1)))[0] for index in range(3)]
    np.testing.assert_allclose(made.logits(made.stage(BATCH)), alone, rtol=1e-5)
    checks.require_sound(made.model, registry.build(made.settings, FIELDS))


@pytest.mark.parametrize(
    ("loss", "far"), [("squared", 3**2 / 2), ("huber", 3 - 1 / 2), ({"watch": "huber"}, 3 - 1 / 2)]
)
def test_the_loss_weighs_tasks_and_skips_what_a_row_lacks(loss, far):
    """With every weight at zero, a click scores one half, and the target its mean: 0.5 and 3 spreads too low."""
    made = network(architecture="shared-bottom", target_loss=loss, task_weights={"watch": 2})
    for name, weight in made.weights.items():
        made.assign(f"{name}.weights", np.zeros(weight.shape, np.float32))
    scores = Scorer(made).outputs(np.float32([[0, 0], [np.log(3), -1]]))
    np.testing.assert_allclose([scores["score_click"], scores["score_watch"]], [[0.5, 0.75], [30, 20]], rtol=1e-6)
    assert made.step(made.stage(BATCH)).loss.numpy() == pytest.approx((2 * np.log(2) + 2 * (0.5**2 / 2 + far)) / 3)


def test_the_rule_sets_widths_from_the_first_sizes():
    def tables(fields=FIELDS, **settings):
        made = network(fields, architecture="dcnv2", embedding_dim=16, **settings)
        return {spec.fields: (spec.rows, spec.dim) for spec in made.model.table_specs}

    assert tables(embedding_dim_factor=2) == {("item", "seen"): (16, 4), ("user",): (64, 8)}  # 2 × 2, and 2 × 2.8
    assert tables(embedding_dim_factor=100, embedding_dims={"user": 40}) == {
        ("item", "seen"): (16, 16),
        ("user",): (64, 40),
    }
    assert tables(replace(FIELDS, first_sizes={"user": 16}), embedding_dim_factor=2) == {
        ("user", "item", "seen"): (80, 4)
    }


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"architecture": "dcnv2", "embedding_dims": {"x": 2}}, "names 'x'. The fields with ids are: user, item"),
        ({"architecture": "dcnv2", "embedding_dims": {"item": 2, "seen": 4}}, "Give them one width"),
        ({"architecture": "dcnv2", "target_loss": {"click": "huber"}}, "no target"),
        ({"architecture": "dcnv2", "monitor": "rmse"}, "'click' is a 0/1 label"),
        ({"architecture": "finalmlp", "fusion_heads": 3}, "a divisor of both"),
        ({"architecture": "finalmlp", "first_gate_fields": ["usr"]}, "A gate names 'usr'"),
        ({"architecture": "mmoe", "task_weights": {"pay": 1}}, "The tasks are: click, watch"),
        ({"architecture": "mmoe", "task_weights": {"click": 0, "watch": 0}}, "nothing would be learned"),
        ({"architecture": "ple", "tasks": ["click", "pay"]}, "The targets are: watch"),
        ({"architecture": "ple", "fields": replace(FIELDS, negative_rate=0.5)}, "'watch' could not be corrected"),
        ({"architecture": "din", "fields": replace(FIELDS, shares={})}, 'shares = "item"'),
        ({"architecture": "esmm", "label": "watch"}, "is a target"),
    ],
)
def test_settings_that_the_data_cannot_serve_are_refused(settings, words):
    with pytest.raises(UsageError, match=words):
        network(**settings)


@pytest.mark.parametrize("kept", ["x", "seen"])
@pytest.mark.parametrize(
    "settings", [{"architecture": "finalmlp"} | FINAL, {"architecture": "dlrm"}, {"architecture": "din"}]
)
def test_a_model_trains_when_slimmed_to_any_one_field(settings, kept):
    made = network(replace(FIELDS, dropped=tuple(set(FIELDS.names) - {kept})), dropout=0.0, **settings)
    made.randomise()
    losses = [made.step(made.stage(BATCH)).loss.numpy() for _ in range(5)]
    assert losses[-1] < losses[0]
