"""`run` and `demo`, from generated logs to the report, on real TensorFlow."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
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
        found.append(weights(ctrmill.fit(data.path, out=tmp_path / format, model="lr", batch_size=100, epochs=1).path))
        assert_same(found[0], found[-1])


def test_the_wrong_kind_of_path_is_told_the_right_one(cli, log, tmp_path):
    assert "is a file, and not a dataset version" in cli("fit", log, "--out", tmp_path / "other").err
    for name in ("run/run.json", "data/tags/latest"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert f"Did you mean {tmp_path / 'run'}?" in cli("evaluate", tmp_path).err
    assert f"Did you mean {tmp_path / 'data'}?" in cli("versions", "list", tmp_path).err


def own_log(path, rows=1500, rate=0.3, **more):
    random = np.random.default_rng(0)
    site, price = random.integers(8, size=rows), random.lognormal(size=rows).round(2)
    sold = random.random(rows) < rate * np.where(site % 2, 1.7, 0.3)
    columns = {"sold": sold.astype(int), "site": np.char.add("s", site.astype(str)), "price": price}
    pd.DataFrame(columns | {"margin": sold * price, "age": random.integers(18, 80, rows)} | more).to_csv(
        path, index=False
    )
    return path


@pytest.mark.slow
def test_an_ordinary_log_needs_no_recipe_and_no_settings(cli, tmp_path):
    done = cli("run", own_log(tmp_path / "log.csv"), "--out", tmp_path / "out", "--json")
    assert done.json["evaluate"]["auc"] > 0.68 and "Predicts: sold" in done.err and '"margin"' in done.err
    page = Path(done.json["report"]).read_text()
    assert re.search(r"Always guessing .* better", page) and "it leans most on: site" in page

    recipe = tmp_path / "out/recipe.toml"
    recipe.write_text("min_count = 9\n" + recipe.read_text())
    again = ctrmill.run(tmp_path / "log.csv", out=tmp_path / "out", overwrite=True, max_steps=0)
    assert ctrmill.show_version(again.prepare.path).version != done.json["prepare"]["version"]


def test_the_result_of_init_is_a_recipe(tmp_path):
    frame = pd.read_csv(own_log(tmp_path / "log.csv"))
    assert ctrmill.run(frame, recipe=ctrmill.init(frame), out=tmp_path, model="lr", max_steps=0).evaluate.rows == 150


def test_evaluate_says_what_the_model_leans_on_and_keeps_a_ranking_that_was_asked_for(tmp_path):
    log = own_log(tmp_path / "log.csv")
    data = ctrmill.prepare(log, recipe=ctrmill.init(log), out=tmp_path / "data")
    run = ctrmill.fit(data.path, out=tmp_path / "run", epochs=2).path
    assert "it leans most on: site" in Path(ctrmill.evaluate(run).report).read_text()
    ctrmill.rank(run, method="permutation", rows=100)
    assert "From 100 rows of the valid split" in Path(ctrmill.evaluate(run).report).read_text()


@pytest.mark.parametrize(
    ("shape", "code", "words"),
    [
        ({"rows": 60}, 3, "60 rows, too few"),
        ({"rate": 0.002}, 3, "too few positives"),
        ({"rate": 0}, 3, "too few positives"),
        ({"sold": "x"}, 3, "no column of 0s and 1s"),
        ({"mobile": np.arange(1500) % 2}, 2, "--label: sold, mobile"),
    ],
)
def test_a_log_that_cannot_give_a_model_says_why(cli, tmp_path, shape, code, words):
    done = cli("run", own_log(tmp_path / "log.csv", **{"margin": 1.5} | shape), "--out", tmp_path / "out")
    assert (done.code, words in done.err) == (code, True), done.err
    assert not (tmp_path / "out/recipe.toml").exists()  # more logs get a draft of their own


def test_criteo_logs_that_need_a_flag_are_not_drafted(cli, log, tmp_path):
    lines = Path(log).read_text().splitlines()
    (tmp_path / "numbered.tsv").write_text("".join(f"{at}\t{line}\n" for at, line in enumerate(lines)))
    done = cli("run", tmp_path / "numbered.tsv", "--out", tmp_path / "out")
    assert (done.code, "--skip-columns" in done.err, (tmp_path / "out/recipe.toml").exists()) == (3, True, False)
