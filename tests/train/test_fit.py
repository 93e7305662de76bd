"""`fit` as a user meets it."""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ctrmill
from ctrmill.train.data import parts
from ctrmill.train.devices.towers import Towers
from ctrmill.train.engine import memory
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.runs import checkpoints, journal
from ctrmill.train.runs.run import Run
from tests.support.processes import python
from tests.support.rows import assert_same, rows, version, weights


def column(folder, key):
    return [entry[key] for entry in journal.read(folder) if key in entry]


def test_it_learns_and_writes_its_journal(cli, data, tmp_path):
    outcome = cli(
        "fit",
        "--model=deepfm",
        data.path,
        "--out",
        tmp_path,
        "--batch-size",
        50,
        "--set",
        "learning_rate=0.01",
        "--watch",
        "^vectors|logits",
        "--json",
    )
    result = outcome.json
    assert "Weights and optimiser state take" in outcome.err
    assert (result["steps"], result["epochs"]) == (50, 5)
    assert result["best"]["auc"] == max(valid["auc"] for valid in column(tmp_path, "valid")) > 0.68
    assert result["valid"] == column(tmp_path, "valid")[-1]
    assert set(column(tmp_path, "watch")[0]) == {"logits", "vectors", "vectors.gradient"}
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert {"loss", "valid/auc", "watch/logits/rms"} <= set(events.Tags()["tensors"])


def test_with_json_an_error_is_an_object_too(cli, tmp_path):
    outcome = cli("evaluate", tmp_path, "--json")
    message = outcome.err.removeprefix("error: ").strip()
    assert json.loads(outcome.out) == {"error": message, "exit_code": 2, "warnings": []}


@pytest.mark.slow
def test_another_keras_backend_is_no_obstacle_and_a_bad_key_is_refused_before_tensorflow(data, tmp_path):
    program = "import sys, ctrmill; ctrmill.fit(sys.argv[1], out=sys.argv[2], model='lr', max_steps=1)"
    subprocess.run(python(program, data.path, tmp_path), env=os.environ | {"KERAS_BACKEND": "torch"}, check=True)
    program = "import sys; sys.modules['tensorflow'] = None; from ctrmill.jobs.cli import main; main()"
    refused = subprocess.run(python(program, "evaluate", tmp_path, "--by", "nobody"), capture_output=True)
    assert (refused.returncode, b"has no key 'nobody'" in refused.stderr) == (2, True)


def test_a_finite_but_absurd_loss_is_warned_of(cli, data, tmp_path):
    outcome = cli("fit", data.path, "--out", tmp_path, "--set", "learning_rate=100", "--batch-size", 50, "--epochs", 1)
    assert (outcome.code, "far worse than guessing" in outcome.err) == (0, True)


def test_checkpoints_whose_record_is_lost_are_not_deleted(cli, data, parent, tmp_path):
    run = Path(shutil.copytree(parent, tmp_path / "run"))
    (run / "run.json").unlink()
    outcome = cli("fit", data.path, "--out", run, "--resume")
    assert (outcome.code, "run.json is missing" in outcome.err) == (3, True)
    assert any(run.glob("checkpoints/*/*.npy"))


def test_part_count_and_no_tensorboard(cli, data, tmp_path):
    flags = ("--model", "lr", "--batch-size", 10, "--epochs", 1, "--part-count", 2, "--no-tensorboard", "--no-shuffle")
    assert cli("fit", data.path, "--out", tmp_path, *flags, "--json").json["steps"] == 37
    assert not (tmp_path / "tensorboard").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--set", "hiden_units=[4]"), "unknown key 'hiden_units' (did you mean 'hidden_units'?)"),
        (("--set", "learningrate=1"), "(did you mean 'learning_rate'?)"),
        (("--set", "init_range=1e39"), "init_range must be above 0 and at most 1000"),
        (("--device", "gpu"), "--device is gpu, but TensorFlow can use no GPU"),
        (("--model", "lr", "--set", "embedding_dim=4"), "unknown key 'embedding_dim'"),
        (("--model", "deepfn"), "The presets are: auto, covisit, dcnv2"),
        (("--batch-size", 0), "batch_size must be above 0"),
        (("--model", "dlrm", "--set", "cross_rank=0"), "cross_rank must be from 1 to 16384"),  # its base's limit
        (("--set", "hidden_units=[]"), "hidden_units must be 1 to 64 sizes"),
        (("--part-count", 4), "has 3 train parts"),
        (("--trainable", "nothing"), "matches nothing. The names are: vectors"),
        (("--set", "label=sale"), "The labels are: label"),
        (("--set", "hidden_units=[16384,16384]"), "over 250,000,000 weights"),
    ],
)
def test_bad_settings_are_named(cli, data, tmp_path, flags, message):
    outcome = cli("fit", data.path, "--out", tmp_path, *flags)
    assert outcome.code == 2
    assert message in outcome.err


def test_a_folder_of_other_files_is_left_alone(cli, data, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "is not a run" in cli("fit", data.path, "--out", tmp_path).err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_overwrite_replaces_a_run_even_a_damaged_one_and_nothing_else(cli, data, tmp_path):
    command = ("fit", data.path, "--out", tmp_path, "--model", "lr", "--no-tensorboard", "--max-steps")
    assert cli(*command, 2).code == 0
    (tmp_path / "scores.csv").write_text("mine")
    assert "starts from" in cli(*command, 0, "--overwrite", "--warm-start", tmp_path).err
    (tmp_path / "run.json").write_text("{")
    assert cli(*command, 0, "--overwrite").code == 0
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-0"]
    assert (tmp_path / "scores.csv").read_text() == "mine"


def test_tables_that_cannot_fit_are_refused_before_they_are_allocated(cli, tmp_path):
    huge = version(tmp_path / "store", [rows(5)], ids=10**12)
    outcome = cli("fit", "--model=deepfm", huge.path, "--out", tmp_path / "run")
    assert outcome.code == 2
    assert "108.0 TB" in outcome.err
    assert "--shard-tables" in outcome.err


def test_a_huge_batch_is_the_whole_split_or_else_refused(cli, data, tmp_path, monkeypatch):
    command = ("fit", data.path, "--model", "lr", "--batch-size", 10**12, "--epochs", 2, "--json", "--out")
    assert cli(*command, tmp_path / "fits").json["steps"] == 2
    monkeypatch.setattr(memory, "available_bytes", lambda: 10_000)
    outcome = cli(*command, tmp_path / "refused")
    assert (outcome.code, "Lower --batch-size" in outcome.err) == (2, True)


def test_data_that_teaches_nothing_is_warned_of(cli, tmp_path):
    batch = rows(20)
    data = version(tmp_path / "store", [replace(batch, labels=0 * batch.labels, weight=0 * batch.weight)])
    outcome = cli("fit", data.path, "--out", tmp_path / "run", "--model", "lr")
    for words in ("'label' is 0 in every training row", "no validation rows", "weight of 0"):
        assert words in outcome.err


def test_a_cut_run_ends_with_the_best_model_of_an_unbroken_one(cli, tmp_path):
    """Every step makes validation worse, so the model at the cut is better than any scheduled one."""
    valid = rows(200, 1)
    data = version(tmp_path / "store", [rows(100)], [replace(valid, labels=1 - valid.labels)])
    changes = {"validate_every": 3, "monitor": "logloss", "learning_rate": 0.1}
    fit = partial(ctrmill.fit, data.path, model="lr", batch_size=20, set=changes)
    assert fit(out=tmp_path / "cut", max_steps=1).best_step == 1
    page = Path(ctrmill.evaluate(tmp_path / "cut", split="valid").report)
    assert "has not been measured" not in page.read_text()
    assert fit(out=tmp_path / "cut", max_steps=7, resume=True).best_step == 3
    assert "has not been measured" in page.read_text()
    fit(out=tmp_path / "whole", max_steps=7)
    assert Run.open(tmp_path / "cut").record == Run.open(tmp_path / "whole").record
    assert "had ended" in cli("fit", data.path, "--out", tmp_path / "cut", "--resume", "--max-steps", 7).err


def test_a_failed_save_names_the_checkpoint_that_is_kept(cli, data, tmp_path, monkeypatch):
    command = ("fit", data.path, "--out", tmp_path, "--model", "lr", "--resume", "--max-steps")
    cli(*command, 1)

    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(checkpoints, "save", full)
    outcome = cli(*command, 2)
    assert (outcome.code, "from the checkpoint of step 1" in outcome.err) == (2, True)
    assert Run.open(tmp_path).record.last.state.step == 1


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(cli, tmp_path):
    bad = rows(10)
    bad.dense[:] = 3e38
    data = version(tmp_path / "store", [rows(50), bad], [rows(50, 1)])
    flags = ("--model", "fm", "--batch-size", 10, "--no-shuffle", "--set", "validate_every=2")
    outcome = cli("fit", data.path, "--out", tmp_path / "run", *flags)
    assert outcome.code == 3
    assert "diverged at step 6" in outcome.err
    assert Run.open(tmp_path / "run").record.last.state.step == 4
    assert all(np.isfinite(value).all() for value in weights(tmp_path / "run").values())


def test_an_early_peak_is_kept_drops_the_rate_and_stops_the_run(tmp_path):
    """Validation's labels are the opposite of training's, so every step makes it worse."""
    valid = rows(200, 1)
    data = version(tmp_path / "store", [rows(100)], [replace(valid, labels=1 - valid.labels)])
    changes = {
        "validate_every": 2,
        "patience": 3,
        "plateau_factor": 0.5,
        "monitor": "logloss",
        "log_every": 2,
        "learning_rate": 0.1,
    }
    fitted = ctrmill.fit(data.path, out=tmp_path / "run", model="lr", batch_size=20, epochs=50, set=changes)
    assert (fitted.best_step, fitted.steps) == (2, 8)
    assert column(tmp_path / "run", "learning_rate") == [0.1, 0.1, 0.05, 0.025]
    kept = Scorer.load(Run.open(tmp_path / "run"), Towers())
    assert kept.metrics(parts.of_split([data], "valid"))["label"] == fitted.best
    assert sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir()) == ["step-2", "step-8"]


def test_the_rate_warms_up_and_decays(data, tmp_path):
    changes = {"warmup_steps": 2, "decay": "linear", "log_every": 1, "learning_rate": 1.0}
    ctrmill.fit(data.path, out=tmp_path, model="lr", batch_size=100, epochs=1, set=changes)
    assert column(tmp_path, "learning_rate") == pytest.approx([0.5, 0.8, 0.6, 0.4, 0.2])


@pytest.fixture(scope="module")
def parent(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("parent")
    ctrmill.fit(data.path, out=out, model="deepfm", batch_size=50, epochs=1, set={"batch_norm": True, "table_l2": 1e-3})
    return out


def test_frozen_weights_stay_bit_identical(data, parent, tmp_path):
    ctrmill.fit(data.path, out=tmp_path, warm_start=parent, trainable="^output")
    before, after = weights(parent, "best"), weights(tmp_path)
    assert {name for name in before if (before[name] != after[name]).any()} == {
        name for name in before if name.startswith("output")
    }


def test_a_warm_start_grows_tables_from_the_rare_row_and_keeps_optimiser_state(cli, data, parent, tmp_path):
    child = version(tmp_path / "store", [rows(20, 9)], parent=data, grow=3)
    outcome = cli("fit", data.path, child.path, "--out", tmp_path / "run", "--warm-start", parent, "--max-steps", 0)
    assert "with optimiser state, and kept the rows of 80 of 83 ids. 3 new ids" in outcome.err
    before, after = weights(parent, "best"), weights(tmp_path / "run")
    for table in ("vectors", "linear"):
        before[table] = np.vstack([before[table], before[table][[1, 1, 1]]])
    assert_same(before, after)
    run = Run.open(tmp_path / "run")
    variance = checkpoints.Stored(run, run.best).array("vectors.variance.0")
    assert variance[:80].all()
    assert not variance[80:].any()


def test_a_warm_start_says_what_it_did_not_load(cli, data, parent, tmp_path):
    outcome = cli(
        "fit", data.path, "--out", tmp_path, "--warm-start", parent, "--set", "hidden_units=[32,7]", "--max-steps", 0
    )
    assert "deep.1.kernel ([32, 32] there, [32, 7] here)" in outcome.err
    np.testing.assert_array_equal(weights(tmp_path)["deep.0.kernel"], weights(parent, "best")["deep.0.kernel"])


def test_a_window_over_another_vocabulary_of_the_same_size_is_refused_naming_both(cli, data, tmp_path):
    other = version(tmp_path / "store", [rows(20)], encoding="encoding-other")
    outcome = cli("fit", other.path, data.path, "--out", tmp_path / "run")
    assert outcome.code == 3
    assert "encoding-0" in outcome.err
    assert "encoding-other" in outcome.err


def test_a_later_layout_is_refused(cli, data, parent, tmp_path):
    record = json.loads((parent / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(record | {"layout": 4}))
    assert "Upgrade ctrmill" in cli("fit", data.path, "--out", tmp_path, "--resume").err


@pytest.mark.parametrize("damage", [('"shards": 1', '"shards": 0'), ('"layout": 3,', "{"), ('"x"', '"z"')])
def test_a_damaged_record_is_named(cli, parent, tmp_path, damage):
    (tmp_path / "run.json").write_text((parent / "run.json").read_text().replace(*damage))
    outcome = cli("evaluate", tmp_path)
    assert (outcome.code, "run.json is damaged" in outcome.err) == (3, True)


@pytest.mark.parametrize(
    "config",
    [
        "{",
        "[]",
        '{"clusters": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 0}}',
        '{"cluster": {"worker": ["127.0.0.1:1"]}, "task": {"type": "worker", "index": 1}}',
    ],
)
def test_a_host_outside_its_cluster_does_not_train_alone(cli, data, tmp_path, monkeypatch, config):
    monkeypatch.setenv("TF_CONFIG", config)
    outcome = cli("fit", data.path, "--out", tmp_path)
    assert (outcome.code, "TF_CONFIG does not name this host" in outcome.err) == (2, True)


def test_settings_may_be_numpy_values(data, tmp_path):
    fitted = ctrmill.fit(
        data.path, out=tmp_path, batch_size=np.int64(8), set={"hidden_units": np.array([4])}, max_steps=0
    )
    assert Run.open(fitted.path).record.settings["hidden_units"] == [4]


def test_help_names_arguments_as_the_docs_do(cli):
    assert "ctrmill evaluate RUN [DATASET|LOGS...] [OPTIONS]" in cli("evaluate", "--help").out
    shown = cli("fit", "--help").out
    assert ("ctrmill fit DATASET... [OPTIONS]" in shown, "<" in shown) == (True, False)
