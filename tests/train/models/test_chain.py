"""Each architecture through every command, on logs with a vector, a shared history, two labels and a target."""

from functools import cache

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import mean_absolute_error, roc_auc_score, root_mean_squared_error

import ctrmill
from tests.support import media
from tests.support.networks import assert_export_graph_scores_alike
from tests.support.rows import assert_same, weights

SMALL = {"hidden_units": [8], "batch_size": 100, "learning_rate": 0.02, "tensorboard": False, "validate_every": 100}
SMALL |= {"embedding_dim": 4, "embedding_dims": {"item": 2}, "dropout": 0.1}
MODELS = {
    "finalmlp": {"second_hidden_units": [8], "first_gate_fields": ["slot"], "second_gate_fields": ["item", "title"]},
    "dlrm": {"label": "watch"},
    "din": {},
    "shared-bottom": {"label": "watch", "target_loss": "huber"},
    "mmoe": {"experts": 2},
    "ple": {"shared_experts": 1, "tasks": ["click", "watch"], "head_units": []},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "recipe.toml").write_text(f"keys = ['slot']\n{media.RECIPE}")
    train, valid, test = (media.save(folder / f"{seed}.parquet", media.rows(600, seed)) for seed in range(3))
    ctrmill.prepare(train, valid=valid, test=test, recipe=folder / "recipe.toml", out=folder / "data")
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    @cache
    def train(model):
        return ctrmill.fit(folder / "data", out=folder / model, model=model, set=SMALL | MODELS[model], max_steps=24)

    return train


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_each_architecture_is_ranked_slimmed_and_traced_for_export(model, folder, trained, tmp_path):
    run = trained(model).path
    ranked = ctrmill.rank(run, method=["permutation", "weight"])
    assert ranked.methods["permutation"][0].field == "title"  # which alone tells the click and the target
    assert all(found.score > 0 for found in ranked.methods["weight"])

    # Slimming is a warm start, so with no step the fields that stay have the weights that they had.
    slimmed = ctrmill.slim(run, out=tmp_path / "slim", keep=3, method="permutation", max_steps=0)
    before, after = weights(run), weights(slimmed.path)
    assert slimmed.after.parameters < slimmed.before.parameters
    assert all(np.isin(after[name], before[name]).all() for name in after)

    assert_export_graph_scores_alike(run, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["din", "ple"])
def test_towers_shards_resume_gates_and_compare(model, folder, trained, tmp_path):
    fitted, data = trained(model), folder / "data"
    ctrmill.fit(data, out=tmp_path, model=model, set=SMALL | MODELS[model], max_steps=20, towers=2, shard_tables=True)
    ctrmill.fit(data, out=tmp_path, max_steps=24, resume=True)
    assert_same(weights(fitted.path), weights(tmp_path), 1e-3)
    ranked = ctrmill.rank(tmp_path, method=["gradient", "dropout"], steps=10, penalty=0.001)
    assert all(found.score > 0 for found in ranked.methods["gradient"])
    assert "title" in [found.field for found in ranked.methods["dropout"] if found.score > 0.5]
    compared = ctrmill.compare(fitted.path, tmp_path, folder / "1.parquet")
    assert list(compared.tasks) == list(fitted.tasks)
    for name, task in compared.tasks.items():
        metric = "rmse" if name == "watch" else "auc"
        assert task[metric].a == pytest.approx(fitted.tasks[name][metric], abs=1e-5)


def test_metrics_are_those_of_the_scores_over_the_rows_that_have_each_label(folder, tmp_path, cli):
    run, log = tmp_path / "run", folder / "2.parquet"
    ctrmill.fit(folder / "data", out=run, model="mmoe", set=SMALL | {"experts": 2}, max_steps=60)
    ctrmill.predict(run, log, out=tmp_path / "scores.parquet")
    rows, scores = (pq.read_table(path).to_pandas() for path in (log, tmp_path / "scores.parquet"))
    tasks = cli("evaluate", run, "--json", "--by", "slot", "--gauc", "slot").json["tasks"]

    def pairs(name, among=True):
        has = rows[name].notna() & among
        return rows[name][has], scores[f"score_{name}"][has]

    assert tasks["pay"]["rows"] == len(pairs("pay")[0]) < len(rows)
    assert tasks["pay"]["auc"] == pytest.approx(roc_auc_score(*pairs("pay")), abs=1e-4)
    assert tasks["watch"]["rmse"] == pytest.approx(root_mean_squared_error(*pairs("watch")), 1e-5)
    assert tasks["watch"]["mae"] == pytest.approx(mean_absolute_error(*pairs("watch")), 1e-5)
    assert tasks["click"]["auc"] > 0.85 and tasks["watch"]["rmse"] < 6  # the target's own spread is 10
    segment = next(each for each in tasks["watch"]["segments"] if each["value"] == "3")
    assert segment["mae"] == pytest.approx(mean_absolute_error(*pairs("watch", rows["slot"] == 3)), 1e-5)
    assert f"{tasks['watch']['rmse']:.4f}" in (run / "report.html").read_text()


def test_a_model_of_one_task_says_which_it_took(folder, tmp_path, cli):
    done = cli("fit", folder / "data", "--out", tmp_path, "--model", "lr", "--max-steps", 1, "--json")
    assert list(done.json["tasks"]) == ["click"]
    assert "predicts 'click' alone" in done.err


def test_a_target_alone_runs_from_logs_to_the_report(folder, tmp_path, cli):
    (tmp_path / "recipe.toml").write_text('targets = ["watch"]\noptional = ["watch"]\nvectors = [{fields = ["title"]}]')
    flags = "--recipe", tmp_path / "recipe.toml", "--model", "fm", "--set", "learning_rate=0.05", "--max-steps", 60
    done = cli("run", folder / "0.parquet", "--out", tmp_path / "out", *flags)
    assert done.code == 0 and "RMSE" in done.out and "AUC" not in done.out
    assert ctrmill.evaluate(tmp_path / "out" / "run").rmse < 5
    assert "test RMSE: watch" in (tmp_path / "out" / "run" / "report.html").read_text()
