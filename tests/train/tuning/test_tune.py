import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

import ctrmill
from ctrmill.formats.core.metadata import documents
from ctrmill.train.models import registry
from ctrmill.train.runs import checkpoints
from ctrmill.train.settings import RETRIEVAL_MODELS
from ctrmill.train.tuning import space, study
from tests.support import media
from tests.support.rows import assert_same, weights
from tests.support.trainers import FORKS

FIXED = {"batch_size": 100, "epochs": 2, "tensorboard": False}
SEARCH = {"learning_rate": {"low": 0.003, "high": 0.3, "log": True}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    recipe = {"labels": ["click"], "label_values": {"click": ["f", "t"]}, "vectors": [{"fields": ["title"]}]}
    return ctrmill.prepare(
        media.save(folder / "log.parquet", media.rows(1000)), recipe=recipe, out=folder / "data"
    ).path


def tune(data, out, **flags):
    return ctrmill.tune(data, out=out, **{"model": "lr", "set": FIXED, "search": SEARCH} | flags)


@pytest.mark.parametrize("model", [name for name in documents.presets("train.models") if name != "word2vec"])
def test_every_preset_has_a_default_space(model):
    found = space.load(
        None, registry.check_settings(documents.read_toml(model, "train.models")), ["learning_rate"]
    ).values
    assert ("history" if model in RETRIEVAL_MODELS else "table_l2") in found and "learning_rate" not in found


def test_a_real_setting_is_drawn_between_whole_ends():
    ends = {"low": 1, "high": 4}
    base = registry.check_settings({"architecture": "dcnv2"})
    found = space.load({"table_l2": ends, "cross_layers": ends}, base, []).distributions
    assert [type(each).__name__ for each in found.values()] == ["FloatDistribution", "IntDistribution"]


@pytest.mark.slow
def test_a_search_starts_from_the_default_model_and_ends_no_worse(data, tmp_path):
    tuned = ctrmill.tune(data, out=tmp_path / "search", trials=2, epochs=1)
    plain = ctrmill.fit(data, out=tmp_path / "plain", epochs=1).best
    assert (tuned.trials[0].value, "rare_prior" in tuned.trials[1].settings) == (pytest.approx(plain.logloss), True)
    assert tuned.valid.auc >= plain.auc and tuned.valid.logloss <= plain.logloss


@pytest.mark.slow
def test_the_best_run_is_kept_and_its_settings_train_it_again(data, tmp_path, cli):
    tuned = tune(data, tmp_path / "search", trials=3)
    assert [trial.state for trial in tuned.trials] == ["complete"] * 3 and tuned.trials[0].settings == {}
    assert tuned.valid.auc == tuned.best.value == max(trial.value for trial in tuned.trials)
    assert tuned.best.value > tuned.trials[0].value
    ctrmill.fit(data, out=tmp_path / "again", model=tuned.settings_file)
    assert_same(weights(tmp_path / "again"), weights(tmp_path / "search/best"), 1e-7)
    assert tune(data, tmp_path / "search", trials=3) == tuned
    with pytest.raises(ctrmill.UsageError, match="a search with other settings"):
        tune(data, tmp_path / "search", seed=1)

    tested = ctrmill.evaluate(tmp_path / "again").auc
    (tmp_path / "search/trials/0/run.json").write_text("{")
    listed = ctrmill.runs(tmp_path)
    assert listed.unreadable == (str(tmp_path / "search/trials/0"),)
    assert [run.valid["auc"] for run in listed.runs] == sorted(
        [*(trial.value for trial in tuned.trials[1:]), tuned.best.value, tuned.best.value], reverse=True
    )
    again = next(run for run in listed.runs if run.path.endswith("again"))
    assert (again.settings, again.test["auc"], again.data) == (tuned.best.settings, tested, (Path(data).name,))
    assert f"{tested:.4f}" in cli("runs", tmp_path).out


@pytest.mark.slow
def test_bad_trials_fail_or_are_pruned_and_the_search_goes_on(data, tmp_path, monkeypatch):
    monkeypatch.setattr(study, "RANDOM_TRIALS", 1)
    (tmp_path / "lr.toml").write_text('architecture = "lr"\nlearning_rate = 0.1')
    for name, rates in (("failed", [-1.0, 0.1]), ("pruned", [1e-9])):
        tuned = tune(data, tmp_path / name, model=tmp_path / "lr.toml", search={"learning_rate": rates}, trials=3)
        bad = [trial for trial in tuned.trials if trial.settings.get("learning_rate") == rates[0]]
        assert bad and {trial.state for trial in bad} == {name} and tuned.best.value > 0.8
        assert not (tmp_path / name / "trials" / str(bad[0].number)).exists()


@pytest.mark.slow
def test_two_processes_share_a_study_and_a_killed_ones_trial_is_taken_over(data, tmp_path):
    out, slow = tmp_path / "search", FIXED | {"epochs": 12}
    flags = {"out": out, "model": "lr", "set": slow, "search": SEARCH, "trials": 2}
    (other := FORKS.Process(target=ctrmill.tune, args=[data], kwargs=flags)).start()
    try:
        while not any(out.glob("trials/0/checkpoints/step-*")):
            assert other.is_alive()
            time.sleep(0.01)
        os.kill(other.pid, signal.SIGSTOP)
        assert [trial.state for trial in tune(data, out, set=slow, trials=2).trials] == ["unfinished", "complete"]
    finally:
        other.kill()
        other.join()
    tuned = tune(data, out, set=slow, trials=2)
    assert [(trial.number, trial.state) for trial in tuned.trials] == [(0, "complete"), (1, "complete")]
    assert tuned.trials[0].value == ctrmill.fit(data, out=tmp_path / "whole", model="lr", set=slow).best.auc


@pytest.mark.slow
def test_a_full_disk_costs_no_trial_and_minutes_end_the_search_once_one_is_complete(data, tmp_path):
    full = mock.patch.object(checkpoints, "save", side_effect=OSError("No space left on device."))
    with full, pytest.raises(ctrmill.UsageError, match=r"stopped\. No space"):
        tune(data, tmp_path, trials=2)
    assert [trial.state for trial in tune(data, tmp_path, minutes=1e-6).trials] == ["complete"]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"learning_rat": [0.1]}, "did you mean 'learning_rate'"),
        ({"learning_rate": 0.1}, "a list of choices"),
        ({"learning_rate": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"epochs": [1, 2]}, "--set fixes it"),
        ({"monitor": ["auc", "logloss"]}, "measured alike"),
    ],
)
def test_a_bad_space_is_refused_before_any_work(data, tmp_path, search, message):
    with pytest.raises(ctrmill.UsageError, match=message):
        tune(data, tmp_path / "search", search=search)
    assert not list(tmp_path.iterdir())
