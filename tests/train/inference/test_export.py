import json
import resource
import shutil
import subprocess
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import ctrmill
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.store.versions import open_version
from ctrmill.train.inference.export import export, recipe
from ctrmill.train.inference.export.inputs import input_names
from ctrmill.train.inference.log_encoder import LogEncoder
from ctrmill.train.runs.run import Run
from tests.support import shop
from tests.support.processes import python
from tests.support.rows import scores as stored_scores

AWKWARD = {
    "price": [None, -5.0, 1e39, 0.0, 3.5, 1e6],
    "visits": [None, -3.0, -0.5, 2.0, 2.5, 1e12],
    "rating": [0.7, 0.3, None, -1.0, 0.9, 0.1],
    "item": ["", "never seen", " i3\t", "i3\v", "-1", "i4"],
    "Größe": ["", "groß", "特大🙂", "M", " ", "S"],
    "tags": ["", "new|x", "|||", "x|y|z|ü", "ü", "z"],
}

# A server's part, in a process that cannot import ctrmill.
SERVER = """
import json, sys
sys.modules["ctrmill"] = None
import tensorflow as tf

model, (columns, examples) = tf.saved_model.load(sys.argv[1]), json.load(sys.stdin)
serve = model.signatures["serving_default"]
raw = {name: tf.constant(columns[name], spec.dtype) for name, spec in serve.structured_input_signature[1].items()}
examples = [bytes.fromhex(example) for example in examples]
found = [serve(**raw)["score"], model.signatures["serving_examples"](examples=tf.constant(examples))["score"]]

with tf.compat.v1.Session(graph=tf.Graph()) as session:  # as TensorFlow Serving loads it
    signature = tf.compat.v1.saved_model.load(session, ["serve"], sys.argv[1]).signature_def["serving_default"]
    feed = {info.name: columns[name] for name, info in signature.inputs.items()}
    served = session.run(signature.outputs["score"].name, feed)
print(json.dumps([*(scores.numpy().tolist() for scores in found), served.tolist()]))
"""


def inputs(rows, names):
    def missing(column):
        return "" if rows[column].type == pa.string() else np.nan

    return {
        name: [missing(column) if value is None else value for value in rows[column].to_pylist()]
        for column, name in names.items()
    }


load = lru_cache(3)(tf.saved_model.load)


def serve(exported, rows, function=None):
    model = load(exported.path)
    signature, columns = model.signatures["serving_default"], inputs(rows, exported.inputs)
    specs = signature.structured_input_signature[1]
    raw = {name: tf.constant(values, specs[name].dtype) for name, values in columns.items()}
    return getattr(model, function)(*raw.values()) if function else signature(**raw)


def example(row):
    features = {}
    for name, value in row.items():
        if isinstance(value, str):
            items = value.split({"tags": "|", "words": "; "}.get(name, "\0"))
            features[name] = tf.train.Feature(bytes_list={"value": [item.encode() for item in items]})
        elif value is not None:
            features[name] = tf.train.Feature(float_list={"value": [value]})
    return tf.train.Example(features={"feature": features}).SerializeToString()


def predicted(run, rows, folder, column="score"):
    ctrmill.predict(run, shop.write(folder / "rows.csv", rows), out=folder / "scores.parquet", overwrite=True)
    return shop.scores(folder / "scores.parquet", column)


@pytest.fixture(scope="module")
def exported(world, tmp_path_factory):
    return ctrmill.export(world.run(dropout=0.5), out=tmp_path_factory.mktemp("models"))


def test_raw_rows_get_equal_ids_and_scores_from_prepare_predict_and_the_export(world, exported, tmp_path):
    version, run = open_version(world.data), world.run(dropout=0.5)
    stored = Batch.concat([batch for part in version.manifest.splits["train"].parts for batch in version.read(part)])
    arrays, _ = serve(exported, world.rows, "_encode")
    np.testing.assert_array_equal(arrays["sparse"], stored.sparse)
    np.testing.assert_allclose(arrays["dense"], stored.dense, rtol=0, atol=1e-6)
    for index, column in enumerate(stored.lists):
        assert [row[row >= 0].tolist() for row in arrays[f"list_{index}"].numpy()] == column.to_pylist()

    expected = stored_scores(run, stored)[:, 0]
    assert expected.std() > 0.1
    np.testing.assert_allclose(predicted(run, world.rows, tmp_path), expected, rtol=0, atol=1e-5)
    np.testing.assert_allclose(serve(exported, world.rows)["score"], expected, rtol=0, atol=1e-5)
    assert (exported.raw_rows, exported.stored_rows) == (513, 2000)


@pytest.mark.slow
def test_a_moved_export_needs_only_tensorflow_and_keeps_the_sampling_correction(world, tmp_path):
    made = tmp_path / "made"
    ctrmill.prepare(world.log, out=made / "store", recipe=world.folder / "recipe.toml", negative_rate=0.3)
    ctrmill.fit(made / "store", out=made / "run", model="wide-deep", set=shop.SMALL | {"epochs": 4})
    shutil.rmtree(made / "store")
    exported = ctrmill.export(made / "run", out=made / "models")
    assert exported.stored_rows == 0
    usual = shop.table(1000, seed=2)
    rows = pa.concat_tables([shop.changed(usual[:6], **AWKWARD), usual], promote_options="permissive")
    rows = shop.changed(rows, time=np.float32(rows["time"]).astype(int))  # an Example holds no more digits
    expected = predicted(made / "run", rows, tmp_path)
    shutil.move(exported.path, tmp_path / "elsewhere")
    shutil.rmtree(made)

    request = json.dumps([inputs(rows, exported.inputs), [example(row).hex() for row in rows.to_pylist()]])
    command = python(SERVER, tmp_path / "elsewhere")
    done = subprocess.run(command, input=request, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), [expected] * 3, rtol=0, atol=1e-5)
    assert expected.mean() == pytest.approx(np.mean(usual["click"]), abs=0.07)  # uncorrected, it is 0.2 higher


NO_NUMBERS = "price", "user age", "time", "latitude", "change", "item", "visits", "words"
NO_CATEGORIES = "visits", "views", "rating", "blank", "item", "Item", "Größe", "session", "pair"
VARIANTS = {
    "dcnv2": {"batch_norm": True, "towers": 2, "table_l2": 0.01, "drop": NO_NUMBERS},
    "esmm": {"precision": "bfloat16", "drop": NO_CATEGORIES},
}


@pytest.mark.slow
@pytest.mark.parametrize("model", VARIANTS)
def test_sharded_slimmed_and_multi_task_runs_export(world, model, tmp_path):
    run, rows = world.run(model, **VARIANTS[model]), shop.table(200, seed=3)
    exported = ctrmill.export(run, out=tmp_path / "models")
    # A dropped field's column is still read if a cross that was kept needs it.
    unused = set(VARIANTS[model]["drop"]) - {"visits", "item" if model == "dcnv2" else "Größe"}
    assert set(exported.inputs) == set(rows.column_names[3:]) - unused
    found = serve(exported, rows)
    assert set(found) == ({"score", "score_ctr", "score_cvr", "score_pay"} if model == "esmm" else {"score"})
    predicted(run, rows.select(list(exported.inputs)), tmp_path)
    for name, scores in found.items():
        np.testing.assert_allclose(scores, shop.scores(tmp_path / "scores.parquet", name), rtol=0, atol=1e-5)


def test_neither_the_vocabulary_nor_the_tables_are_in_the_graph(exported):
    graph = Path(exported.path, "saved_model.pb").read_bytes()
    saved = tf.train.load_checkpoint(f"{exported.path}/variables/variables")
    arrays = [saved.get_tensor(name) for name in saved.get_variable_to_shape_map() if "/" in name]
    assert any(
        "价格".encode() in b"".join(array) for array in arrays if getattr(array, "dtype", None) == "O" and array.ndim
    )
    assert "价格".encode() not in graph
    assert not any(array[0].tobytes() in graph for array in arrays if getattr(array, "shape", ())[1:] == (4,))


def test_batches_of_one_row_and_none_are_served_and_unequal_inputs_are_refused(world, exported):
    signature = load(exported.path).signatures["serving_default"]
    specs = signature.structured_input_signature[1]
    raw = {name: tf.constant(values, specs[name].dtype) for name, values in inputs(world.rows, exported.inputs).items()}
    whole = signature(**raw)["score"]
    for count in (0, 1):
        found = signature(**{name: values[:count] for name, values in raw.items()})["score"]
        np.testing.assert_allclose(found, whole[:count], rtol=0, atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="one value for each row"):
        signature(**raw | {"tags": raw["tags"][:2]})


def test_names_that_tensorflow_refuses_get_plain_and_distinct_ones():
    assert input_names(["a b", "a_b", "a-b", "1st", "class", "价格", "C1", "c1"]) == {
        "a b": "a_b_",
        "a_b": "a_b",
        "a-b": "a_b__",
        "1st": "field_1st",
        "class": "field_class",
        "价格": "field___",
        "C1": "C1",
        "c1": "c1_",
    }


def test_a_list_item_that_holds_the_separator_is_warned_of(world, caplog):
    vocabulary = pa.table({"field": ["tags", "item"], "value": ["a|b", "c|d"]})
    run = Run.open(world.run(dropout=0.5))
    export._warn_of_split_items(LogEncoder.of(run).recipe, run.encoding.manifest, vocabulary)
    assert caplog.messages == ["Items of 'tags' hold '|', where serving_default splits. Use serving_examples."]


@pytest.fixture(scope="module")
def run(world):
    """Of one field, so that its graph is quick to make."""
    return world.run("lr", drop=tuple(set(open_version(world.data).manifest.schema.fields) - {"session"}))


def test_a_full_disk_is_named_and_leaves_nothing(run, cli, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        done = cli("export", run, "--out", tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert done.code == 2 and f"{tmp_path / '1'} cannot be written" in done.err
    assert not list(tmp_path.iterdir())


def test_exports_take_the_next_number_and_one_that_fails_its_check_never_appears(run, cli, tmp_path, monkeypatch):
    for name in ("9", "10", "notes"):
        (tmp_path / name).mkdir()
    assert cli("export", run, "--out", tmp_path, "--json").json["version"] == 11
    assert json.loads((tmp_path / "11/assets.extra/ctrmill.json").read_text())["inputs"] == {"session": "session"}
    assert cli("export", run, "--out", tmp_path / "11").code == 2
    assert "for a pattern" in cli("export", run, "--out", tmp_path / "day[1]").err

    monkeypatch.setattr(recipe, "HASH_PRIME", 2**31 - 2)
    failed = cli("export", run, "--out", tmp_path)
    assert failed.code == 1 and "failed its check" in failed.err
    assert {entry.name for entry in tmp_path.iterdir()} == {"9", "10", "11", "notes"}
