"""Runs and exports on object stores."""

import pytest

import ctrmill
from ctrmill.formats.core.storage import files
from ctrmill.train.runs import journal
from ctrmill.train.runs.run import Run
from tests.support.rows import assert_same, weights

# Of the model with the fewest weights, as each is an upload.
FLAGS = {"model": "lr", "batch_size": 64, "set": {"validate_every": 6, "log_every": 1, "tensorboard": False}}


@pytest.fixture(scope="module")
def local(data, tmp_path_factory):
    return weights(ctrmill.fit(data.path, out=tmp_path_factory.mktemp("local"), max_steps=20, **FLAGS).path)


@pytest.mark.slow
def test_a_remote_run_resumes_is_measured_and_warm_starts(data, local, uri, tmp_path):
    run = f"{uri}/runs/first"
    assert ctrmill.fit(data.path, out=run, max_steps=7, **FLAGS).path == run
    with pytest.raises(ctrmill.UsageError, match=f"{run} already holds a run"):
        ctrmill.fit(data.path, out=run)
    fitted = ctrmill.fit(data.path, out=run, resume=True, max_steps=20)
    assert_same(weights(run), local)
    assert len(files.children(f"{run}/checkpoints")) <= 2
    copy = Run.open(run).folder
    steps = [entry["step"] for entry in journal.read(copy.fetch()) if "loss" in entry]
    assert steps == list(range(1, 21))
    evaluated = ctrmill.evaluate(run, split="valid")
    assert (evaluated.auc, evaluated.report) == (fitted.best.auc, f"{run}/report.html")
    assert b"runs/first" in files.read_bytes(evaluated.report)
    ctrmill.fit(data.path, out=tmp_path / "warm", warm_start=run, max_steps=0)
    assert_same(weights(tmp_path / "warm"), weights(run, "best"))


@pytest.mark.slow
def test_a_remote_export_and_a_slimmed_run_are_marked_whole_last(world, gcs):
    def last_published():
        return [name for name in gcs.take("put") if ".lock" not in name][-1]

    slimmed = ctrmill.slim(world.run(dropout=0.5), out=f"{gcs.uri}/slim", keep=2, method="weight", max_steps=1)
    assert last_published() == "slim/run.json"
    files.write_bytes(f"{gcs.uri}/model/1/saved_model.pb", b"an earlier export")
    exported = ctrmill.export(slimmed.path, out=f"{gcs.uri}/model")
    assert (exported.path, last_published()) == (f"{gcs.uri}/model/2", "model/2/saved_model.pb")
