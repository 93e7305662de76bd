"""`run` and `demo`, from generated logs to the report, on real TensorFlow."""

from pathlib import Path

import pytest

import ctrmill
from ctrmill.jobs.commands import demo
from tests.support.rows import assert_same, weights

QUICK = ("--model", "lr", "--min-count", 5, "--batch-size", 100)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return ctrmill.synth(rows=1000, out=tmp_path_factory.mktemp("log") / "log.tsv").path


@pytest.mark.slow
def test_the_demos_deepfm_nears_the_best_auc_and_beats_a_linear_model(cli, tmp_path):
    found = cli("demo", "--out", tmp_path, "--json").json
    auc, page = found["evaluate"]["auc"], Path(found["report"]).read_text()
    assert found["best_auc"] - 0.02 < auc < found["best_auc"]
    assert "This data is generated" in page
    assert f"best attainable {found['best_auc']:.4f}" in page
    linear = ctrmill.fit(tmp_path / "data", out=tmp_path / "lr", model="lr", epochs=1)
    assert 0.74 < ctrmill.evaluate(linear.path).auc < auc - 0.03


@pytest.mark.slow
def test_the_demo_replaces_its_own_run_and_no_other(cli, log, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "ROWS", {"train": 500, "valid": 100, "test": 100})
    for _ in range(2):
        outcome = cli("demo", "--out", tmp_path)
        assert (outcome.code, "This data is generated" in outcome.out) == (0, True), outcome.err
    assert cli("run", log, "--out", tmp_path, *QUICK, "--max-steps", 0, "--overwrite").code == 0
    assert "generated" not in (tmp_path / "run/report.html").read_text()
    outcome = cli("demo", "--out", tmp_path)
    assert (outcome.code, "not the demo's" in outcome.err) == (2, True)


def test_a_run_is_kept_unless_it_is_resumed_or_its_replacement_is_ready(cli, log, tmp_path):
    command = ("run", log, "--out", tmp_path, *QUICK, "--split", "0.8,0.2,0")
    outcome = cli(*command, "--max-steps", 3, "--json")
    assert (outcome.json["evaluate"]["split"], "test split is empty" in outcome.err) == ("valid", True)
    record = (tmp_path / "run/run.json").read_bytes()
    outcome = cli(*command)
    assert (outcome.code, "--resume" in outcome.err, "--overwrite" in outcome.err) == (2, True, True)
    assert cli("run", tmp_path / "absent.tsv", "--out", tmp_path, "--overwrite").code == 2
    assert "has 1 train parts" in cli(*command, "--parts", 1, "--overwrite", "--set", "part_count=2").err
    assert (tmp_path / "run/run.json").read_bytes() == record
    resumed = cli(*command, "--max-steps", 5, "--resume", "--json").json
    assert (resumed["prepare"]["built"], resumed["fit"]["steps"]) == (False, 5)


def test_with_test_logs_alone_a_tenth_of_the_rest_validates(log, tmp_path):
    test = ctrmill.synth(rows=200, seed=1, out=tmp_path / "test.tsv").path
    found = ctrmill.run(log, test=test, out=tmp_path / "out", model="lr", max_steps=0)
    assert found.prepare.rows == {"train": 900, "valid": 100, "test": 200}


def test_with_nothing_held_out_there_is_still_a_report(cli, log, tmp_path):
    found = cli("run", log, "--out", tmp_path, *QUICK, "--split", "1,0,0", "--epochs", 1, "--json").json
    assert found["evaluate"] is None
    assert "has not been measured" in Path(found["report"]).read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--model", "deepmf"), "neither a file nor a preset"),
        (("--set", "hiden=[8]"), "did you mean 'hidden_units'"),
        (("--set", "label=paid"), "no label 'paid'"),
        (("--model", "esmm"), "conversion label"),
        (("--epochs", 0), "epochs must be above 0"),
        (("--max-steps", -1), "0 or more"),
        (("--towers", 0), "--towers must be"),
        (("--set", "trainable=nothing"), "matches nothing"),
        (("--by", "city"), "no key 'city'"),
        (("--gauc", "C1"), "no key 'C1'"),
        (("--resume", "--overwrite"), "not both"),
    ],
)
def test_bad_settings_fail_before_the_logs_are_read(cli, log, tmp_path, flags, words):
    outcome = cli("run", log, "--out", tmp_path / "out", *flags)
    assert (outcome.code, words in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_is_never_replaced(cli, log, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.txt").write_text("mine")
    assert cli("run", log, "--out", tmp_path, "--overwrite").code == 2
    assert [path.name for path in tmp_path.rglob("*")] == ["run", "notes.txt"]


@pytest.mark.slow
def test_every_part_format_trains_the_same_weights(log, tmp_path):
    found = []
    for format in ("tfrecord", "ofrecord", "parquet", "text"):
        data = ctrmill.prepare(log, out=tmp_path / "data", format=format, min_count=5, parts=2, split="1,0,0")
        found.append(weights(ctrmill.fit(data.path, out=tmp_path / format, batch_size=100, epochs=1).path))
        assert_same(found[0], found[-1])


def test_the_wrong_kind_of_path_is_told_the_right_one(cli, log, tmp_path):
    assert "is a file, and not a dataset version" in cli("fit", log, "--out", tmp_path / "other").err
    for name in ("run/run.json", "data/tags/latest"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert f"Did you mean {tmp_path / 'run'}?" in cli("evaluate", tmp_path).err
    assert f"Did you mean {tmp_path / 'data'}?" in cli("versions", "list", tmp_path).err
