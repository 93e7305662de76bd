"""What a server asks of an export: shared inputs, any spelling of a request, a warm-up, small tables, and ONNX."""

import json
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from tensorflow_serving.apis.input_pb2 import ExampleListWithContext
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

import ctrmill
from ctrmill.formats.features import times
from ctrmill.formats.features.groups import Times
from ctrmill.train.inference.export.times import calendar_parts
from tests.support import media
from tests.support.calendars import ZONES, awkward_seconds, parts_of

ROWS = media.rows(200, seed=5)


class Served:
    """DIN, which reads a history item by item, on every kind of field."""

    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        (folder / "recipe.toml").write_text(media.RECIPE)
        log = media.save(folder / "log.parquet", media.rows(1500))
        self.data = ctrmill.prepare(log, recipe=folder / "recipe.toml", out=folder / "data", split_by="random").path
        settings = {"hidden_units": [8], "embedding_dim": 16, "learning_rate": 0.02, "tensorboard": False}
        ctrmill.fit(self.data, out=self.run, model="din", set=settings, batch_size=100, max_steps=20)
        self.path = ctrmill.export(self.run, out=folder / "models").path
        self.model = tf.saved_model.load(self.path)

    def predict(self, rows):
        log = media.save(self.folder / "rows.parquet", rows)
        ctrmill.predict(self.run, log, out=self.folder / "scores.parquet", overwrite=True)
        return pq.read_table(self.folder / "scores.parquet")["score"].to_numpy()

    def score(self, signature="serving_default", **inputs):
        return self.model.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})["score"].numpy()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return Served(tmp_path_factory.mktemp("served"))


def columns(rows):
    found = {name: [r"\N" if row[name] is None else str(row[name]) for row in rows] for name in ROWS[0]}
    vectors = [row["title"] or [np.nan] * 4 for row in rows]
    return {name: found[name] for name in ("when", "item", "slot", "history")} | {"title": vectors}


def example(**features):
    found = tf.train.Example()
    for name, (kind, values) in features.items():
        getattr(found.features.feature[name], f"{kind}_list").value.extend(values)
    return found.SerializeToString()


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("format", [None, "milliseconds", "%d/%b/%Y:%I:%M:%S %p %z"])
def test_the_graphs_calendar_parts_agree_with_zoneinfo(zone, format):
    seconds = awkward_seconds(zone).tolist()
    moments = [datetime.fromtimestamp(second, ZoneInfo("America/St_Johns")) for second in seconds]
    if format == "milliseconds":
        values = tf.constant([second * 1000 + 999 for second in seconds], tf.float64)
    else:
        values = tf.constant([each.strftime(format) if format else each.isoformat() for each in moments])
    found = calendar_parts(Times(fields=("t",), format=format, zone=zone, parts=tuple(times.PARTS)), values)
    expected = [parts_of(second, zone) for second in seconds]
    for name, part in zip(times.PARTS, found, strict=True):
        assert list(map(int, part.numpy())) == [each[name] for each in expected], name


@pytest.mark.slow
class TestServed:
    def test_raw_rows_score_as_in_predict_and_a_bad_id_has_no_score(self, served):
        rows = [ROWS[0] | {"slot": 6}, *ROWS]
        expected = served.predict(rows)
        assert np.isnan(expected[0]) and expected[1:].std() > 0.1
        for signature in ("serving_default", "serving_text"):
            np.testing.assert_allclose(served.score(signature, **columns(rows)), expected, atol=1e-5)

    def test_an_input_of_one_row_is_shared(self, served):
        user = {
            "history": ["i1", "i2", "new", "i1"],
            "when": datetime(2024, 3, 31, 1, tzinfo=UTC),
            "title": [1, 0, 2, 0.5],
        }
        rows = [row | user for row in ROWS]
        shared = columns(rows) | {name: columns(rows[:1])[name] for name in user}
        np.testing.assert_allclose(served.score(**shared), served.predict(rows), atol=1e-5)
        assert not len(served.score(**shared | {"item": tf.constant([], tf.string), "slot": ["1"]}))

    def test_a_feature_may_be_of_any_kind_that_suits_it_or_empty(self, served):
        blank = dict.fromkeys(ROWS[0]) | {"history": []}
        full = blank | {"slot": 3, "item": "i1", "title": [1.0, 0.0, 2.0, 0.0], "history": ["i2", "i1"]}
        rest = example(item=("bytes", [b"i1"]), history=("bytes", [b"i2", b"i1"]), other=("float", [0.5, 1]))
        examples = [
            example(slot=("bytes", [b"3"]), title=("float", [1, 0, 2, 0])) + rest,
            rest + example(slot=("int64", [3]), title=("int64", [1, 0, 2, 0])),
            b"",
            example(slot=("int64", []), title=("float", []), item=("bytes", []), history=("bytes", [])),
        ]
        expected = served.predict([full, full, blank, blank, *ROWS])[:4]
        np.testing.assert_allclose(served.score("serving_examples", examples=examples), expected, atol=1e-5)
        for wrong in ({"title": ("float", [1.0])}, {"slot": ("int64", [1, 2])}, {"item": ("float", [0.5])}):
            with pytest.raises(tf.errors.InvalidArgumentError):
                served.score("serving_examples", examples=[example(**wrong)])

    def test_requests_with_a_shared_context_can_be_batched(self, served):
        """As the server's batching does, requests are joined along the first axis, and their scores split along it."""
        users = [(["i1", "i2"], ["i3", "i1", "new"]), (["i4"], []), ([], ["i2"])]
        lists, expected = [], np.full((3, 3), np.nan)
        for at, (history, items) in enumerate(users):
            context = example(history=("bytes", [each.encode() for each in history]), item=("bytes", [b"overridden"]))
            examples = [tf.train.Example.FromString(example(item=("bytes", [item.encode()]))) for item in items]
            request = ExampleListWithContext(context=tf.train.Example.FromString(context), examples=examples)
            lists.append(request.SerializeToString())
            rows = [dict.fromkeys(ROWS[0]) | {"history": history, "item": item} for item in items]
            expected[at, : len(rows)] = served.predict([*rows, *ROWS])[: len(rows)]
        np.testing.assert_allclose(served.score("serving_candidates", lists=lists), expected, atol=1e-5)
        assert served.score("serving_candidates", lists=lists[1:2]).shape == (1, 0)

    def test_tensorflow_servings_own_classes_read_the_warm_up_requests(self, served):
        records = tf.data.TFRecordDataset(f"{served.path}/assets.extra/tf_serving_warmup_requests")
        requests = [PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
        assert {request.model_spec.signature_name for request in requests} == set(served.model.signatures)
        for request in requests:
            inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
            assert np.isfinite(served.score(request.model_spec.signature_name, **inputs)).all()

    @pytest.mark.parametrize(("kind", "ratio", "slack"), [("int8", 3.7, 0.02), ("float16", 2, 0.001)])
    def test_rounded_tables_are_smaller_and_their_cost_is_reported(self, served, tmp_path, kind, ratio, slack):
        exported = ctrmill.export(served.run, out=tmp_path, quantize=kind)
        cost = exported.quantized
        assert cost.table_bytes_before >= ratio * cost.table_bytes
        assert cost.before["click"].auc == pytest.approx(ctrmill.evaluate(served.run, split="valid").auc, abs=1e-6)
        assert 0 < abs(cost.before["click"].logloss - cost.after["click"].logloss) < slack
        model = tf.saved_model.load(exported.path)
        found = model.signatures["serving_default"](**{k: tf.constant(v) for k, v in columns(ROWS).items()})["score"]
        assert 0 < np.abs(found - served.predict(ROWS)).max() < slack
        assert json.loads(Path(exported.path, "assets.extra/ctrmill.json").read_text())["quantized"]["type"] == kind

    @pytest.mark.parametrize(("quantize", "slack"), [(None, 1e-5), ("int8", 0.02)])
    def test_onnx_scores_stored_rows(self, served, tmp_path, quantize, slack):
        exported = ctrmill.export(served.run, out=tmp_path / "models", format="onnx", quantize=quantize)
        log = media.save(tmp_path / "rows.parquet", ROWS)
        encoded = ctrmill.prepare(log, vocabulary=served.data, out=tmp_path / "rows", unlabelled=True).path
        rows = ctrmill.read_batches(encoded, split="test").read_all().to_pydict()
        single = [field for field, name in exported.inputs.items() if name == "sparse"]
        inputs = {
            "sparse": np.array([rows[field] for field in single]).T,
            "vectors": np.float32(rows["title"]),
            "list_0": np.array([items + [-1] * (5 - len(items)) for items in rows["history"]]),
        }
        (found,) = onnxruntime.InferenceSession(f"{exported.path}/model.onnx").run(["score"], inputs)
        np.testing.assert_allclose(found, served.predict(ROWS), atol=slack)
        with pytest.raises(ctrmill.UsageError, match="another format"):
            ctrmill.export(served.run, out=tmp_path / "models")

    def test_a_fields_embeddings_are_the_exports_rows(self, served, tmp_path):
        done = ctrmill.embeddings(served.run, field="history", out=tmp_path / "items.parquet")
        found = pq.read_table(done.path).to_pylist()
        vocabulary = pq.read_table(f"{served.data}/vocabulary.parquet", filters=[("field", "=", "item")]).to_pylist()
        assert {row["id"]: row["value"] for row in found} == {row["id"]: row["value"] or None for row in vocabulary}
        assert [row["kind"] for row in found[:3]] == ["missing", "rare", "value"]
        table = tf.train.load_variable(f"{served.path}/variables/variables", "tables/0/.ATTRIBUTES/VARIABLE_VALUE")
        np.testing.assert_array_equal([row["vector"] for row in found], table[[row["id"] for row in found]])
        with pytest.raises(ctrmill.UsageError, match="'title' has no embeddings"):
            ctrmill.embeddings(served.run, field="title", out=tmp_path / "other.parquet")


@pytest.mark.slow
def test_an_overflow_has_no_score_and_json_can_leave_a_number_out(tmp_path):
    random = np.random.default_rng(0)
    table = pa.table({"y": random.integers(2, size=500), "a": random.normal(size=500), "b": random.normal(size=500)})
    pq.write_table(table, tmp_path / "log.parquet")
    recipe = {"labels": ["y"], "numbers": [{"fields": ["a", "b"], "transform": "standard"}]}
    ctrmill.prepare(tmp_path / "log.parquet", recipe=recipe, out=tmp_path / "data")
    ctrmill.fit(tmp_path / "data", out=tmp_path / "run", model="deepfm", max_steps=2)
    model = tf.saved_model.load(ctrmill.export(tmp_path / "run", out=tmp_path / "models").path)
    numbers = [np.nan, 2.5, *np.logspace(18, 25, 28)]
    pq.write_table(pa.table({"a": numbers, "b": numbers}), tmp_path / "odd.parquet")
    ctrmill.predict(tmp_path / "run", tmp_path / "odd.parquet", out=tmp_path / "scores.parquet")
    expected = pq.read_table(tmp_path / "scores.parquet")["score"].to_numpy()
    assert np.isnan(expected).any()
    for signature, column in (("serving_default", np.array(numbers)), ("serving_text", ["", *map(str, numbers[1:])])):
        found = model.signatures[signature](a=tf.constant(column), b=tf.constant(column))["score"]
        np.testing.assert_allclose(found, expected, atol=1e-5)
