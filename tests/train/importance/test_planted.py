"""`rank` and `slim` on generated Criteo-shaped logs, where each field's role is known."""

from pathlib import Path

import numpy as np
import pytest
from scipy.stats import spearmanr

import ctrmill
from ctrmill.formats.synthetic.criteo import WORLD
from ctrmill.train.importance.methods import DEFAULT_METHODS
from ctrmill.train.runs.run import Run
from tests.support import generated
from tests.support.rows import assert_same, weights

pytestmark = pytest.mark.slow

NEEDED = {*WORLD.roles.strong, *WORLD.roles.pair}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    manifest, batch = generated.encoded(folder, "criteo", 80_000, "criteo", min_count=10)
    assert {field.name: field.ids for field in manifest.fields}["C7"] > 1000 and "C7" in WORLD.roles.noise
    splits = batch.slice(0, 64_000), batch.slice(64_000, 72_000), batch.slice(72_000, 80_000)
    data = generated.stored(folder / "data", manifest, *splits)
    ctrmill.fit(
        data,
        out=folder / "run",
        model="deepfm",
        batch_size=256,
        epochs=2,
        set={"learning_rate": 0.002},
        tensorboard=False,
    )
    return folder / "run"


@pytest.fixture(scope="module")
def ranked(run):
    before = weights(run, "best")
    (test_part,) = run.parent.glob("data/*/test/*")
    hidden = test_part.rename(run.parent / "hidden_units")  # ranking would fail if it read this
    found = ctrmill.rank(run, steps=60)
    hidden.rename(test_part)
    assert_same(before, weights(run, "best"))
    return found


@pytest.mark.parametrize("method", DEFAULT_METHODS)
def test_every_noise_field_is_below_every_strong_one_and_the_pair(ranked, method):
    scores = {found.field: found.score for found in ranked.methods[method]}
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    assert min(scores[name] for name in NEEDED) > max(scores[name] for name in WORLD.roles.noise)


def test_the_chosen_penalty_separates_the_gates(ranked):
    scores = {found.field: found.score for found in ranked.methods["dropout"]}
    assert min(scores[name] for name in NEEDED) > 0.8
    assert np.median([scores[name] for name in WORLD.roles.noise]) < 0.2


def test_agreement_is_spearmans_and_is_in_the_report(ranked):
    columns = {name: [s.score for s in sorted(own, key=lambda s: s.field)] for name, own in ranked.methods.items()}
    assert len(ranked.agreement) == 3
    for pair in ranked.agreement:
        assert pair.correlation == pytest.approx(spearmanr(columns[pair.first], columns[pair.second]).statistic)
    assert all(meaning.split("'")[-1] in Path(ranked.report).read_text() for meaning in ranked.meanings.values())


def test_slimming_to_the_needed_fields_keeps_the_auc(run, ranked, tmp_path):
    slimmed = ctrmill.slim(run, out=tmp_path / "slim", keep=len(NEEDED))
    assert set(slimmed.kept) == NEEDED == set(Run.open(slimmed.path).record.fields.names)
    assert slimmed.after.auc > slimmed.before.auc - 0.005
    assert slimmed.after.parameters == sum(weight.size for weight in weights(slimmed.path).values())
    assert slimmed.before.bytes == sum(weight.nbytes for weight in weights(run).values()) > 10 * slimmed.after.bytes
    assert ctrmill.evaluate(slimmed.path).auc == slimmed.after.auc
