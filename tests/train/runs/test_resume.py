"""Stopping and going on, in real processes that are really killed."""

import shutil
import signal
from pathlib import Path

import pytest

import ctrmill
from ctrmill.train.runs import journal
from ctrmill.train.runs.run import Run
from tests.support.rows import assert_same, rows, version, weights
from tests.support.trainers import RANDOM, SETTINGS, Trainer


def history(folder):
    return [{key: value for key, value in entry.items() if key != "rows_per_second"} for entry in journal.read(folder)]


@pytest.fixture(scope="module")
def unbroken(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    ctrmill.fit(data.path, out=out, set=RANDOM, max_steps=20)
    return out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sent", "when", "code", "saved"),
    [
        (signal.SIGKILL, "after 7", -9, 6),
        (signal.SIGKILL, "step-9/vectors.weights.0.npy", -9, 6),
        (signal.SIGTERM, "after 6", 143, 8),
    ],
)
def test_a_killed_run_resumes_to_the_same_weights(data, unbroken, tmp_path, sent, when, code, saved):
    found, errors = Trainer(data, tmp_path, RANDOM, "--max-steps", 20, sent=sent, when=when).finish()
    assert found == code, errors
    assert Run.open(tmp_path).record.last.state.step == saved
    assert ctrmill.fit(data.path, out=tmp_path, resume=True, max_steps=20).steps == 20
    assert_same(weights(tmp_path), weights(unbroken))
    assert Run.open(tmp_path).record == Run.open(unbroken).record
    assert history(tmp_path) == history(unbroken)
    assert len(list((tmp_path / "checkpoints").iterdir())) <= 2


@pytest.mark.slow
def test_a_run_resumes_under_other_towers_and_sharding(data, plain, tmp_path):
    ctrmill.fit(data.path, out=tmp_path, set=SETTINGS, max_steps=7, towers=2, shard_tables=True)
    ctrmill.fit(data.path, out=tmp_path, resume=True, max_steps=20, towers=2)
    assert_same(weights(tmp_path), plain, 2e-5)


def test_a_run_is_never_overwritten_or_resumed_on_other_terms(cli, data, unbroken, tmp_path):
    other, before = version(tmp_path, [rows(30, 8)]), (unbroken / "run.json").read_bytes()
    assert "Add --resume" in cli("fit", data.path, "--out", unbroken).err
    assert "batch_size was 64, not 32" in cli("fit", data.path, "--out", unbroken, "--resume", "--batch-size", 32).err
    outcome = cli("fit", other.path, "--out", unbroken, "--resume")
    assert outcome.code == 3
    assert data.manifest.id in outcome.err
    assert other.manifest.id in outcome.err
    assert (unbroken / "run.json").read_bytes() == before


@pytest.mark.parametrize(
    "damage", [lambda old: old[:200] + bytes([old[200] ^ 1]) + old[201:], lambda old: old[:-9], lambda old: b""]
)
def test_a_damaged_checkpoint_is_named(cli, data, unbroken, tmp_path, damage):
    run = Path(shutil.copytree(unbroken, tmp_path / "run"))
    file = run / "checkpoints" / "step-20" / "vectors.momentum.0.npy"
    file.write_bytes(damage(file.read_bytes()))
    outcome = cli("fit", data.path, "--out", run, "--resume")
    assert outcome.code == 3
    assert f"{file} is missing or damaged" in outcome.err
