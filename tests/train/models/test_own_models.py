"""Users' models, through the public API and --plugin."""

import runpy
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from keras import layers

import ctrmill
from ctrmill.models import Model, Task, Transformer, register
from ctrmill.train.models import registry
from ctrmill.train.runs.run import Run
from tests.support.rows import assert_same, fields, rows, scores, weights

EXAMPLE = Path(__file__).parents[3] / "examples" / "own_model.py"
QUICK = {"batch_size": 64, "learning_rate": 0.01, "embedding_dim": 4, "tensorboard": False}


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """As in a new process, which knows no plug-in."""

    def forget():
        monkeypatch.setattr(registry, "ARCHITECTURES", dict(registry.BUILT_IN))

    forget()
    return forget


class Attentive(Model):
    """Every stock layer that must work, and two tables of different widths that share a list."""

    def __init__(self, settings, fields):
        super().__init__(settings, fields)
        self.single = [name for name in fields.categorical if name not in fields.lists]
        self.add_table("wide", 2, [self.single[0], "tags"])
        self.add_table("main", fields=[*self.single, "tags"])
        self.attention = layers.MultiHeadAttention(2, 3, dropout=0.1)
        self.item_norm = layers.BatchNormalization()
        self.tower = keras.Sequential(
            [
                layers.Dense(6, use_bias=False, kernel_regularizer="l2"),
                layers.BatchNormalization(),
                layers.Dropout(0.2),
                layers.Dense(6, "tanh", kernel_constraint=keras.constraints.MaxNorm(1)),
                layers.LayerNormalization(),
                layers.Dense(1),
            ]
        )

    def call(self, features):
        items, mask = features.sequence("tags", "main")
        query = features.embedding(self.single[0], "main")[:, None]
        attended = self.attention(query, self.item_norm(items, mask=mask), attention_mask=mask[:, None])[:, 0]
        attended *= tf.cast(tf.reduce_any(mask, 1, keepdims=True), tf.float32)
        return self.tower(tf.concat([features.numbers, features.concatenated("wide"), attended], 1))


def fit(data, out, **flags):
    register("attentive")(Attentive)
    # The attention's key bias has no true gradient, and Adam would turn its rounding noise into whole steps.
    changes = QUICK | {"optimizer": "sgd", "learning_rate": 0.1} | flags.pop("set", {})
    return ctrmill.fit(data.path, out=out, model="attentive", set=changes, **{"max_steps": 12} | flags)


@pytest.fixture(scope="module")
def attentive(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("attentive")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "ARCHITECTURES", dict(registry.BUILT_IN))
        fit(data, out / "start", max_steps=0)
        fit(data, out / "run")
        return weights(out / "start"), weights(out / "run"), out / "run"


def test_every_stock_weight_has_its_own_name_and_learns(attentive):
    before, after, _ = attentive
    assert {"attention.query.kernel", "item_norm.mean", "tower.0.kernel", "tower.3.kernel", "tower.4.gamma"} <= {*after}
    assert [name for name in after if np.array_equal(before[name], after[name])] in ([], ["attention.key.bias"])
    assert np.linalg.norm(after["tower.3.kernel"], axis=0).max() <= 1 + 1e-6
    assert (after["wide"].shape, after["main"].shape) == ((40, 2), (80, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [{"towers": 2, "shard_tables": True}, {"set": {"compile": True}}, {"towers": 2, "set": {"compile": True}}]
)
def test_stock_layers_agree_across_towers_and_when_compiled(data, attentive, tmp_path, flags):
    fit(data, tmp_path, **flags)
    assert_same(weights(tmp_path), attentive[1], 2e-5)


def test_a_transformer_passes_the_checks_on_masks_and_sums_up_a_history_at_its_last_item():
    @register("reader")
    class Reader(Model):
        def __init__(self, settings, fields):
            super().__init__(settings, fields)
            self.add_table()
            self.transformer, self.head = Transformer(4, dropout=0.1), layers.Dense(1)

        def call(self, features):
            return self.head(self.transformer(*features.sequence("tags")))

    layer = registry.build(registry.check_settings({"architecture": "reader"} | QUICK), fields()).transformer
    items = tf.constant(np.random.default_rng(0).normal(size=(1, 3, 4)).repeat(4, 0), tf.float32)
    found = layer(items, tf.sequence_mask([0, 1, 2, 3]))
    np.testing.assert_allclose(found, [np.zeros(4), *layer.each_item(items, tf.ones([4, 3]))[0]], atol=1e-5)
    assert not np.allclose(layer(tf.gather(items, [1, 0, 2], axis=1), tf.ones([4, 3], bool))[3], found[3], atol=1e-3)


def test_stock_layers_resume_and_warm_start(data, attentive, tmp_path):
    fit(data, tmp_path / "cut", max_steps=5)
    fit(data, tmp_path / "cut", resume=True)
    assert_same(weights(tmp_path / "cut"), attentive[1])
    fit(data, tmp_path / "warm", warm_start=attentive[2], max_steps=0)
    assert_same(weights(tmp_path / "warm"), weights(attentive[2], "best"))


def test_two_tables_that_share_a_list_each_read_their_own_rows(data, tmp_path):
    @register("sums")
    class Sums(Model):
        def __init__(self, settings, fields):
            super().__init__(settings, fields)
            self.add_table("first", 1, ["a", "tags"], init_range=1)
            self.add_table("second", 1, ["tags", "c"], init_range=1)

        def call(self, features):
            return features.embedding("tags", "first") + 2 * features.embedding("tags", "second") + features["c"]

    ctrmill.fit(data.path, out=tmp_path, model="sums", max_steps=2, towers=2, shard_tables=True)
    batch, found = rows(30, 7), weights(tmp_path)
    first, second = dict(zip([*range(20), *range(60, 80)], found["first"], strict=True)), found["second"]
    logits = [
        sum(first[id] + 2 * second[id - 40] for id in tags) / max(len(tags), 1) + second[c - 40]
        for tags, c in zip(batch.lists[0].to_pylist(), batch.sparse[:, 2], strict=True)
    ]
    np.testing.assert_allclose(scores(tmp_path, batch), 1 / (1 + np.exp(-np.array(logits))), atol=1e-6)


@pytest.fixture(scope="module")
def few_fields(world, tmp_path_factory):
    """The shop's log with three fields, whose export is quick to make."""
    fields = {"numbers": [{"fields": ["price"]}], "categories": [{"fields": ["item"]}], "lists": [{"fields": ["tags"]}]}
    return ctrmill.prepare(world.log, out=tmp_path_factory.mktemp("few"), recipe={"labels": ["click"]} | fields).path


@pytest.mark.slow
def test_attention_over_a_list_exports(few_fields, tmp_path):
    register("attentive")(Attentive)
    ctrmill.fit(few_fields, out=tmp_path / "run", model="attentive", set=QUICK, max_steps=5)
    assert ctrmill.export(tmp_path / "run", out=tmp_path / "model").difference < 1e-5


def test_a_model_may_have_several_tasks(world, tmp_path):
    @register("both")
    class Both(Model):
        def __init__(self, settings, fields):
            super().__init__(settings, fields)
            self.add_table()
            self.tasks = [Task("click"), Task("buy", "conversion", given="click", weight=0.5)]
            self.head = layers.Dense(2)

        def call(self, features):
            return self.head(features.concatenated())

    ctrmill.fit(world.data, out=tmp_path / "run", model="both", set=QUICK, epochs=1)
    tasks = ctrmill.evaluate(tmp_path / "run", split="train").tasks
    assert (tasks["click"].rows, tasks["buy"].rows) == (2000, tasks["click"].positives)
    assert tasks["click"].auc > 0.6
    ctrmill.predict(tmp_path / "run", world.later, out=tmp_path / "scores.parquet")
    assert pq.read_schema(tmp_path / "scores.parquet").names == ["score", "score_click", "score_buy", "reason"]


@pytest.mark.slow
def test_the_example_works_with_every_command_and_a_run_says_which_plugin_it_needs(
    cli, world, few_fields, forget, tmp_path
):
    assert len(EXAMPLE.read_text().splitlines()) < 40
    data, run, plugin = few_fields, tmp_path / "run", ("--plugin", EXAMPLE)
    flags = "--model", "example", "--set", "units=8", "--set", "learning_rate=0.02", "--batch-size", 100, "--towers", 2
    assert "add its --plugin" in cli("fit", data, "--out", run, *flags).err
    fitted = cli("fit", data, "--out", run, *flags, "--epochs", 2, *plugin, "--json").json
    assert fitted["best"]["auc"] > 0.65
    assert Run.open(run).record.settings["units"] == 8
    commands = {
        "evaluate": (run, "--split", "valid"),
        "predict": (run, world.later, "--out", tmp_path / "scores.csv"),
        "compare": (run, run, world.later),
        "export": (run, "--out", tmp_path / "model"),
        "rank": (run, "--steps", 5, "--penalty", 0.01),
        "fit": (data, "--out", run, "--resume"),
    }
    found = {}
    for name, arguments in commands.items():
        forget()
        refused = cli(name, *arguments)
        assert (refused.code, f"--plugin {EXAMPLE}" in refused.err) == (2, True), refused.err
        found[name] = cli(name, *arguments, *plugin, "--json").json
    assert found["evaluate"]["auc"] == pytest.approx(fitted["best"]["auc"], abs=1e-6)
    assert found["export"]["difference"] < 1e-5
    assert list(found["rank"]["methods"]) == ["dropout", "cost", "permutation"]
    assert "must know a model's layers" in cli("rank", run, "--method", "weight").err
    assert "must know a model's layers" in cli("slim", run, "--out", tmp_path / "slim", "--keep", 2).err


@pytest.fixture(scope="module")
def example(data, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "ARCHITECTURES", dict(registry.BUILT_IN))
        return ctrmill.fit(
            data.path, out=tmp_path_factory.mktemp("run"), model="example", plugin=EXAMPLE, max_steps=0
        ).path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tf.nn.relu", "tf.nn.tanh", "with the same weights, it gives other scores"),
        ("features.dense", "tf.clip_by_value(features.dense, -3, 3)", "it gives other scores"),
        ("Dense(settings.units,", "Dense(5,", "'hidden.kernel' has another shape"),
        ("self.hidden", "self.inner", "only one of the two has 'hidden.kernel'"),
        ("features.dense", "features.number", "mine.py, line 33: AttributeError"),
        ("import keras", "import kerass", "mine.py, line 8: ModuleNotFoundError"),
        ("@dataclass(frozen=True, kw_only=True)", "", "Put @dataclass"),
    ],
)
def test_a_plugin_that_has_changed_or_is_broken_is_named(cli, example, tmp_path, old, new, message):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text().replace(old, new))
    outcome = cli("evaluate", example, "--plugin", tmp_path / "mine.py")
    assert (outcome.code in (2, 3), message in outcome.err) == (True, True), outcome.err


def test_a_plugin_that_now_predicts_another_label_is_refused(cli, world, tmp_path):
    runpy.run_path(str(EXAMPLE))
    ctrmill.fit(world.data, out=tmp_path / "run", model="example", max_steps=0)
    changed = "self.tasks = [Task('conversion')]; self.add_table()"
    source = EXAMPLE.read_text().replace("self.add_table()", changed).replace(", register", ", Task, register")
    (tmp_path / "mine.py").write_text(source)
    outcome = cli("evaluate", tmp_path / "run", world.later, "--plugin", tmp_path / "mine.py")
    assert (outcome.code, "scores another label" in outcome.err) == (3, True), outcome.err


SHARED = layers.Dense(3)


class Centred(layers.Layer):
    def call(self, values):
        return values - tf.reduce_mean(values, 0)


class Penalised(layers.Layer):
    def call(self, values):
        self.add_loss(tf.reduce_sum(values))
        return values


class Untracked(layers.Layer):
    def __init__(self):
        super().__init__()
        self.scale = tf.Variable(2.0, name="scale")

    def call(self, values):
        return values * self.scale


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.GaussianNoise(0.1), r"'odd' \(GaussianNoise\) draws random numbers"),
        (lambda: layers.AlphaDropout(0.1), r"'odd' \(AlphaDropout\) draws random numbers"),
        (lambda: layers.SpectralNormalization(layers.Dense(3)), r"'odd' \(SpectralNormalization\) changes its own"),
        (lambda: layers.Dense(3, activity_regularizer="l2"), r"'odd' \(Dense\) adds a loss on its outputs"),
        (lambda: layers.Dense(3, dtype="bfloat16"), r"'odd' \(Dense\) has weights that are not float32"),
        (lambda: layers.BatchNormalization(renorm=True), r"'odd' \(BatchNormalization\) changes its own"),
        (Penalised, r"'odd' \(Penalised\) adds a loss on its outputs"),
        (lambda: SHARED, r"'odd' \(Dense\) is shared by every copy"),
        (lambda: partial(tf.multiply, y=np.random.default_rng().random()), "uses a constant that differs each time"),
        (Centred, r"'odd' \(Centred\) makes a row's result depend on other rows"),
        (Untracked, r"'odd' \(Untracked\) uses 'scale:0', which is not one of the model's weights"),
        (lambda: lambda values: layers.Dense(3)(values), "makes new layers or weights each time"),
        (lambda: lambda values: tf.numpy_function(np.abs, [values], tf.float32), "runs Python inside the graph"),
        (lambda: lambda values: values[:, :, None], r"gives logits of shape \[7, 1, 1\]|\[7, 2\]"),
    ],
)
def test_a_layer_that_cannot_be_made_right_is_refused_by_name(make, message):
    @register("odd")
    class Odd(Model):
        def __init__(self, settings, fields):
            super().__init__(settings, fields)
            self.add_table()
            self.odd = make()

        def call(self, features):
            return tf.reduce_sum(self.odd(features.concatenated()), 1, keepdims=True)

    with pytest.raises(ctrmill.UsageError, match=message):
        registry.build(registry.check_settings({"architecture": "odd"}), fields())


def over_tags(make, apply):
    """Settings for a model that applies one layer to the items of `tags` and their mask."""

    @register("listed")
    class Listed(Model):
        def __init__(self, settings, fields):
            super().__init__(settings, fields)
            self.add_table(dim=2)
            self.layer, self.head = make(), layers.Dense(1, kernel_initializer="zeros")

        def call(self, inputs):
            return self.head(apply(self.layer, *inputs.sequence("tags")))

    return registry.check_settings({"architecture": "listed"})


def masked_sum(items, mask):
    return tf.reduce_sum(items * tf.cast(mask, tf.float32)[:, :, None], 1)


@pytest.mark.parametrize(
    ("make", "apply"),
    [
        (layers.GlobalAveragePooling1D, lambda layer, items, mask: layer(items)),
        (layers.BatchNormalization, lambda layer, items, mask: masked_sum(layer(items), mask)),
    ],
)
def test_a_layer_that_counts_padding_is_refused(make, apply):
    with pytest.raises(ctrmill.UsageError, match=rf"'layer' \({make.__name__}\) gives another result"):
        registry.build(over_tags(make, apply), fields())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* does not support masking")  # Keras says so of its own Bidirectional
def test_recurrent_layers_train_and_score_as_they_validated(data, tmp_path):
    over_tags(lambda: layers.Bidirectional(layers.GRU(2)), lambda layer, items, mask: layer(items, mask=mask))
    fitted = ctrmill.fit(data.path, out=tmp_path, model="listed", set=QUICK, max_steps=3, towers=2)
    assert ctrmill.evaluate(tmp_path, split="valid").logloss == pytest.approx(fitted.best.logloss, abs=1e-6)


def test_what_would_fail_at_the_first_step_fails_before_an_older_run_is_deleted(data, tmp_path):
    ctrmill.fit(data.path, out=tmp_path, model="lr", max_steps=0)
    for apply, message in (
        (lambda _, items, mask: masked_sum(items + tf.zeros([items.shape[1], 2]), mask), r"test_own_models.py, line"),
        (lambda _, items, mask: masked_sum(tf.strings.to_number(tf.as_string(items)), mask), "--set compile=false"),
    ):
        over_tags(layers.Identity, apply)
        with pytest.raises(ctrmill.UsageError, match=message):
            ctrmill.fit(data.path, out=tmp_path, model="listed", overwrite=True, set={"compile": True})
    assert Run.open(tmp_path).record.settings["architecture"] == "lr"
