"""Labels of several classes, from logs to an export, against scikit-learn."""

import html
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import accuracy_score, confusion_matrix, log_loss

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.support.rows import assert_same, weights

TOPICS = ["2", "10", "<b>né", "=1+1"]  # in the order that they must get: numbers by value, and then text
RECIPE = {
    "classes": ["topic"],
    "min_count": 1,
    "weight": "w",
    "keys": ["slot"],
    "numbers": [{"fields": ["x"]}],
    "categories": [{"fields": ["item", "slot"]}],
    "lists": [{"fields": ["seen"], "shares": "item"}],
}
QUICK = {"batch_size": 100, "learning_rate": 0.05, "tensorboard": False, "validate_every": 100}
DEEP = QUICK | {"hidden_units": [8], "embedding_dim": 4}


def day(seed, rows=600, topics=TOPICS):
    """The item tells the topic of four rows in five."""
    random = np.random.default_rng(seed)
    item, other = random.integers(20, size=(2, rows))
    topic = np.array(topics)[np.where(random.random(rows) < 0.8, item, other) % len(topics)]
    columns = {"topic": topic, "item": item, "seen": [f"{each}|3" for each in other], "slot": other % 3}
    return pd.DataFrame(columns | {"x": random.random(rows), "w": 1 + other % 2, "click": item % 2, "watch": item / 2})


def classes(path):
    return open_version(path).manifest.statistics["topic"]["classes"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return ctrmill.prepare(day(0), valid=day(1), test=day(2), recipe=RECIPE, out=tmp_path_factory.mktemp("topics")).path


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return ctrmill.fit(data, out=tmp_path_factory.mktemp("run"), model="lr", set=QUICK).path


def assert_sklearns(found, rows, scores, suffix=""):
    chances = scores[[f"probability{suffix}_{name}" for name in sorted(TOPICS)]].astype(float)
    chances = chances.div(chances.sum(axis=1), axis=0)
    assert found.logloss == pytest.approx(log_loss(rows.topic, chances, sample_weight=rows.w), abs=1e-5)
    assert found.accuracy == pytest.approx(accuracy_score(rows.topic, scores[f"class{suffix}"], sample_weight=rows.w))


def test_metrics_segments_and_the_confusion_table_are_scikit_learns(run, cli):
    rows, scores = day(2), ctrmill.predict(run, day(2).drop(columns="topic")).to_pandas()
    assert list(scores) == ["class", "score", *(f"probability_{name}" for name in TOPICS), "reason"]
    assert scores["score"].equals(scores.iloc[:, 2:6].max(axis=1))
    expected = confusion_matrix(rows.topic, scores["class"], labels=TOPICS).tolist()
    for given in (None, rows):
        found = ctrmill.evaluate(run, given, by="slot")
        assert_sklearns(found, rows, scores)
        assert found.accuracy > 0.8 and found.auc is None and set(found.intervals) == {"logloss", "accuracy"}
        task = found.tasks["topic"]
        assert [[task.confusion[true].get(best, 0) for best in TOPICS] for true in TOPICS] == expected
        for segment in task.segments:
            assert_sklearns(segment, rows[own := rows.slot == int(segment.value)], scores[own])
    page = Path(run, "report.html").read_text()
    assert f"{found.accuracy:.4f}" in page and html.escape("<b>né") in page and "<b>né" not in page
    assert "topic: true ↓, best →" in cli("evaluate", run).out and "valid accuracy" in cli("runs", run).out


@pytest.mark.parametrize("format", ["tfrecord", "ofrecord", "text"])
def test_every_format_holds_the_class_numbers(data, format, tmp_path):
    assert classes(data) == TOPICS
    converted = ctrmill.convert(data, tmp_path / "converted", format=format).path
    assert ctrmill.verify_version(converted).rows
    assert ctrmill.read_batches(converted).read_all() == ctrmill.read_batches(data).read_all()
    own = ctrmill.prepare(day(0), recipe=RECIPE, format=format, split="1,0,0", shuffle=False, out=tmp_path / "own").path
    assert [TOPICS[at] for at in ctrmill.read_batches(own).read_all()["topic"].to_pylist()] == day(0).topic.tolist()


def test_a_child_adds_new_classes_last_and_an_unknown_class_does_not_count(data, run, tmp_path, caplog):
    rows, test = day(3, topics=["0", *TOPICS]), day(4, topics=["0", *TOPICS, "never"])
    child = ctrmill.prepare(rows, valid=day(5), test=test, parent=data, out=tmp_path / "store").path
    assert classes(child) == [*TOPICS, "0"]
    assert f"{sum(test.topic == 'never')} rows have a 'topic' that no training row had" in caplog.text
    assert classes(ctrmill.prepare(rows, vocabulary=data, out=tmp_path / "store").path) == TOPICS
    later = ctrmill.fit([data, child], out=tmp_path / "later", model="lr", set=QUICK, max_steps=5).path
    assert ctrmill.evaluate(later, child).rows == sum(test.topic != "never")
    caplog.clear()
    assert ctrmill.evaluate(run, test).rows == sum(known := test.topic.isin(TOPICS))
    assert f"{sum(~known)} rows have a 'topic'" in caplog.text
    for given in (child, test):
        assert ctrmill.compare(run, later, given).tasks["topic"].rows == sum(known)


def test_a_warm_start_that_gains_a_class_keeps_the_others_and_ties_at_the_gate(data, tmp_path):
    older = ctrmill.fit(data, out=tmp_path / "older", model="dcnv2", set=DEEP, max_steps=10).path
    child = ctrmill.prepare(day(3, topics=["0", *TOPICS]), parent=data, out=tmp_path / "store").path
    later = ctrmill.fit(child, out=tmp_path / "later", warm_start=older, max_steps=0).path
    found = ctrmill.compare(older, later, day(6, topics=["0", *TOPICS])).logloss
    assert "probability_0" in ctrmill.predict(later, day(6)).column_names and found.b == pytest.approx(
        found.a, abs=1e-5
    )


@pytest.mark.parametrize(
    ("topics", "message"),
    [
        (list(map(str, range(1500))), "over 1,000 classes"),
        (["a"] * 1500, "two classes"),
        ([*"ab", ""] * 500, "is empty"),
    ],
)
def test_too_many_classes_one_alone_and_empty_cells_are_refused(topics, message, tmp_path):
    with pytest.raises(ctrmill.DataError, match=message):
        ctrmill.prepare(day(0, 1500).assign(topic=topics), recipe=RECIPE, out=tmp_path)


@pytest.mark.parametrize("model", ["fm", "deepfm", "wide-deep", "dcnv2", "dlrm", "din", "finalmlp"])
def test_each_architecture_learns_them(data, model, tmp_path):
    fitted = ctrmill.fit(data, out=tmp_path, model=model, set=QUICK if model == "fm" else DEEP, max_steps=30)
    assert fitted.best.accuracy > 0.7


def test_the_gate_ranking_and_tuning_go_by_them(data, run, cli, tmp_path):
    poor = ctrmill.fit(data, out=tmp_path / "poor", model="lr", set=QUICK, max_steps=0)
    shares = day(0).groupby("topic").w.sum() / day(0).w.sum()
    assert poor.best.logloss == pytest.approx(np.average(-np.log(shares[day(1).topic]), weights=day(1).w), abs=1e-3)
    failed = cli("compare", run, poor.path, data, "--gate")
    assert failed.code == 4 and "log loss and accuracy of 'topic'" in failed.err
    assert cli("compare", poor.path, run, data, "--min-gain", 0.5).code == 0
    slimmed = ctrmill.slim(run, out=tmp_path / "slim", keep=2, method="permutation", max_steps=0)
    assert slimmed.kept[0] == "item" and slimmed.after.accuracy > 0.8
    settings = {"batch_size": 100, "tensorboard": False, "monitor": "accuracy", "epochs": 1}
    tuned = ctrmill.tune(
        data, out=tmp_path / "search", model="lr", set=settings, search={"learning_rate": [0.1]}, trials=2
    )
    assert tuned.best.number == 1 and tuned.best.value == tuned.valid.accuracy


@pytest.mark.slow
def test_mixed_with_other_tasks_on_towers_through_a_resume_a_warm_start_and_exports(tmp_path):
    recipe = RECIPE | {"labels": ["click"], "targets": ["watch"], "optional": ["topic"], "lists": []}
    rows = day(0).assign(topic=lambda own: own.topic.where(own.slot > 0))
    data = ctrmill.prepare(rows, recipe=recipe, out=tmp_path / "data").path
    run, cut, options = tmp_path / "run", tmp_path / "cut", {"model": "shared-bottom", "set": DEEP}
    ctrmill.fit(data, out=cut, max_steps=8, towers=2, shard_tables=True, **options)
    ctrmill.fit(data, out=cut, max_steps=10, resume=True)
    ctrmill.fit(data, out=run, max_steps=10, **options)
    assert_same(weights(run), weights(cut), 1e-3)
    ctrmill.fit(data, out=tmp_path / "warm", warm_start=run, max_steps=0)
    assert_same(weights(run), weights(tmp_path / "warm"))

    scores = ctrmill.predict(run, rows := day(1)).to_pandas()
    assert_sklearns(ctrmill.evaluate(run, rows).tasks["topic"], rows, scores, "_topic")
    model = tf.saved_model.load(ctrmill.export(run, out=tmp_path / "models").path)
    served = model.signatures["serving_text"](
        **{name: tf.constant(rows[name].map(str).tolist()) for name in ("x", "item", "slot")}
    )
    assert set(served) == set(scores) - {"reason"}
    assert [each.decode() for each in served["class_topic"].numpy()] == scores["class_topic"].tolist()
    np.testing.assert_allclose(served["probability_topic_=1+1"], scores["probability_topic_=1+1"], atol=1e-5)
    session = onnxruntime.InferenceSession(
        ctrmill.export(run, out=tmp_path / "onnx", format="onnx").path + "/model.onnx"
    )
    assert {output.name for output in session.get_outputs()} == set(served)


@pytest.mark.slow
def test_a_night_whose_classes_are_swapped_is_not_served(tmp_path):
    (tmp_path / "days").mkdir()
    for number, topics in enumerate((TOPICS, TOPICS[::-1])):
        day(number, 2000, topics).to_csv(tmp_path / "days" / f"{number}.csv", index=False)
    (tmp_path / "recipe.toml").write_text('classes = ["topic"]\ncategories = [{fields = ["item"]}]')
    fit = '{model = "lr", epochs = 1, batch_size = 100, set = {learning_rate = 0.1}}'
    (tmp_path / "job.toml").write_text(
        f'logs = "days"\nout = "work"\nprepare = {{recipe = "recipe.toml"}}\nfit = {fit}'
    )
    with pytest.raises(ctrmill.GateError) as refused:
        ctrmill.daily(tmp_path / "job.toml")
    first, second = refused.value.result.nights
    assert (first.status, second.status) == ("served", "failed") and "its accuracy is" in second.reason
