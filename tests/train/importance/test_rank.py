"""`rank` and `slim` on a few small fields, of which only `x` and `a` say anything."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import ctrmill
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.train import report
from ctrmill.train.data.parts import in_memory, of_split
from ctrmill.train.devices.towers import Towers
from ctrmill.train.importance import gates, methods
from ctrmill.train.importance.methods import METHODS
from ctrmill.train.importance.ranked_model import RankedModel, RankOptions
from ctrmill.train.report.findings import Method
from ctrmill.train.runs.run import Run
from ctrmill.train.runs.sample import sample
from ctrmill.train.tasks.auc import sigmoid
from tests.support.rows import IDS_EACH, SCHEMA, assert_same, rows, version, weights

TRAINING = {"learning_rate": 0.02, "batch_size": 256, "epochs": 3, "tensorboard": False}
DEEP = TRAINING | {"embedding_dim": 4, "hidden_units": [8]}
VALID = rows(2000, 1)


def fit(data, out, model="deepfm", settings=DEEP, **options):
    ctrmill.fit(data.path, out=out, model=model, set=settings, **options)
    return out


def scores(ranked, method):
    return {found.field: found.score for found in ranked.methods[method]}


def top(ranked, method):
    return set(list(scores(ranked, method))[:2])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return version(tmp_path_factory.mktemp("data"), [rows(4000)], [VALID], [rows(500, 2)])


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    return fit(data, tmp_path_factory.mktemp("runs") / "deepfm", settings=DEEP | {"table_l2": 1e-4, "batch_norm": True})


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture(scope="module")
def linear(data, tmp_path_factory):
    return fit(data, tmp_path_factory.mktemp("runs") / "lr", "lr", TRAINING, towers=2, shard_tables=True)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "settings"), [("fm", TRAINING), ("dcnv2", DEEP), ("wide-deep", DEEP)])
def test_other_click_models_are_ranked(data, tmp_path, model, settings):
    run = fit(data, tmp_path / "run", model, settings)
    ranked = ctrmill.rank(run, method=["dropout", "weight", "gradient"], steps=30, penalty=0.005)
    assert top(ranked, "dropout") == {"x", "a"}
    assert all(score > 0 for method in ("weight", "gradient") for score in scores(ranked, method).values())


@pytest.mark.slow
def test_sharded_towers_give_the_scores_worked_out_by_hand(linear):
    ranked = ctrmill.rank(linear, method=list(METHODS), towers=2, steps=30, penalty=0.005)
    assert top(ranked, "dropout") == top(ranked, "cost") == {"x", "a"}
    found = weights(linear, "best")
    table, tags = found["linear"][:, 0], VALID.lists[0]
    terms = dict(zip("xyabc", np.hstack([VALID.dense * found["numeric.linear"], table[VALID.sparse]]).T, strict=True))
    terms["tags"] = np.array([table[ids].mean() if ids else 0 for ids in tags.to_pylist()])
    logits, labels = sum(terms.values()) + found["output.bias"], VALID.labels[:, 0]

    def loss(logits):
        return np.average(np.logaddexp(0, logits) - labels * logits, weights=VALID.weight)

    order = np.random.default_rng(0).permutation(len(VALID))
    gains = {name: loss(logits - term + term[order]) - loss(logits) for name, term in terms.items()}
    assert scores(ranked, "permutation") == pytest.approx(gains, abs=1e-6)
    assert scores(ranked, "weight")["b"] == pytest.approx(np.sqrt(np.mean(table[IDS_EACH : 2 * IDS_EACH] ** 2)))
    errors = (sigmoid(logits) - labels) * VALID.weight / VALID.weight.sum()
    by_id = np.bincount(VALID.sparse[:, 1], errors)[np.unique(VALID.sparse[:, 1])]
    assert scores(ranked, "gradient")["b"] == pytest.approx(np.sqrt(np.mean(by_id**2)), rel=1e-3)
    assert scores(ranked, "gradient")["x"] == pytest.approx(abs(errors @ VALID.dense[:, 0]), rel=1e-3)


def test_the_command_prints_json_and_keeps_earlier_methods_until_the_model_changes(cli, data, run):
    printed = cli("rank", run, "--method", "weight", "--json").json["methods"]
    kernel = weights(run, "best")["deep.0.kernel"].reshape(6, -1)
    expected = dict(zip(SCHEMA.fields, np.sqrt((kernel**2).mean(1)), strict=True))
    assert {entry["field"]: entry["score"] for entry in printed["weight"]} == pytest.approx(expected)
    assert "Higher matters more" in cli("rank", run, "--method", "permutation").out
    opened = Run.open(run)
    assert list(report.ranking(opened).methods) == ["weight", "permutation"]
    opened.record = replace(opened.record, best=replace(opened.best, state=replace(opened.best.state, step=999)))
    assert report.ranking(opened) is None


def test_a_dear_field_loses_its_place(cli, run):
    found = cli("rank", run, "--method", "cost", "--cost", "a=5", "--penalty", 0.005, "--steps", 30, "--json").json
    assert found["penalties"] == {"cost": 0.005}
    assert [entry["field"] for entry in found["methods"]["cost"] if entry["score"] > 0.5] == ["x"]


@pytest.mark.slow
@pytest.mark.parametrize("joint", [False, True])
def test_only_joint_gates_move_the_copy_of_the_model(data, run, joint):
    ranked = RankedModel(Run.open(run), [data], Towers(), RankOptions(steps=100))
    network, before = gates._network(ranked, joint), weights(run, "best")
    unseen = in_memory(rows(30_000, 9))  # on a few rows, used again and again, a joint model learns the noise by heart
    keep = gates._learn(network, unseen, 0.005, np.ones(6), 100)
    assert [name for name, chance in zip(SCHEMA.fields, keep, strict=True) if chance > 0.5] == ["x", "a"]
    after = {name: variable.numpy() for name, variable in network.model.named_weights.items()}
    after |= {name: table.variables[0]["weights"].numpy()[:-1] for name, table in network.tables.items()}
    assert {np.array_equal(before[name], after[name]) for name in before} == {not joint}


def test_held_out_rows_are_not_corrected_for_sampling_and_training_rows_are(data, run, tmp_path, caplog):
    opened = Run.open(run)
    for valid, split, rate in (([VALID], "valid", 1.0), ([], "train", 0.1)):
        sampled = version(tmp_path / split, [rows(50)], valid, [rows(50, 2)], negative_rate=0.1)
        ranked = RankedModel(opened, [sampled], Towers(), RankOptions())
        assert (ranked.split, ranked.model.fields.negative_rate) == (split, rate)
    assert caplog.text.count("no validation rows") == caplog.text.count("expect a noisy ranking") == 1


def test_every_part_gives_its_share_of_the_rows(tmp_path):
    parts = [replace(rows(count), dense=np.full((count, 2), count, np.float32)) for count in (300, 100)]
    batch = sample(of_split([version(tmp_path, parts)], "train"), 40)
    assert batch.dense[:, 0].tolist() == [300] * 30 + [100] * 10


def test_ties_share_a_place_in_the_agreement():
    first, second, flat = (
        Method(meaning="", scores=dict(zip("abc", values, strict=True))) for values in ([3, 2, 1], [5, 5, 0], [1, 1, 1])
    )
    assert methods.correlation(first, second) == pytest.approx(np.sqrt(3) / 2)
    assert methods.correlation(first, flat) is None


@pytest.mark.slow
def test_slim_ranks_first_and_cuts_out_rows_and_inputs(cli, run, tmp_path):
    out = tmp_path / "slim"
    shares = ("--keep-numeric", 0.5, "--keep-categorical", 0.25)
    found = cli("slim", run, "--out", out, *shares, "--method", "permutation", "--max-steps", 0, "--json").json
    assert (set(found["kept"]), set(found["removed"])) == ({"x", "a"}, {"y", "b", "c", "tags"})
    assert "permutation" in report.ranking(Run.open(run)).methods
    before, after = weights(run, "best"), weights(out)
    kept = {"vectors": before["vectors"][:IDS_EACH], "deep.0.kernel": before["deep.0.kernel"][np.r_[0:4, 8:12]]}
    assert_same(kept, {name: after[name] for name in kept})

    again = cli("slim", out, "--out", tmp_path / "slimmer", "--keep", 1, "--method", "weight")
    assert again.code == 0 and "test AUC" in again.out
    assert len(Run.open(tmp_path / "slimmer").record.fields.names) == 1


def test_slim_fine_tunes_slowly_but_hands_on_the_runs_own_pace(data, run, tmp_path):
    ctrmill.slim(run, out=tmp_path / "slim", keep=2, method="weight", max_steps=1, seed=5)
    moved = weights(tmp_path / "slim")["output.bias"] - weights(run, "best")["output.bias"]
    assert 0 < abs(moved).max() < 0.2 * TRAINING["learning_rate"]
    ctrmill.fit(data.path, out=tmp_path / "next", warm_start=tmp_path / "slim", max_steps=0)
    assert Run.open(tmp_path / "next").record.settings == Run.open(run).record.settings | {"seed": 5}


def test_slim_overwrites_only_another_run_and_only_once_the_new_one_is_whole(cli, run, tmp_path):
    out = shutil.copytree(run, tmp_path / "slim")
    command = "slim", run, "--keep", 2, "--method", "weight", "--max-steps", 0, "--overwrite", "--out"
    assert "starts from" in cli(*command, run).err
    assert "over 250,000,000 weights" in cli(*command, out, "--set", "hidden_units=[16384,16384]").err
    (out / "notes.txt").write_text("mine")
    assert "is not empty" in cli(*command, out).err
    assert Run.open(out).record == Run.open(run).record
    (out / "notes.txt").unlink()
    assert cli(*command, out).code == 0
    assert len(Run.open(out).record.fields.names) == 2


def test_slim_ranks_again_on_a_named_dataset_and_leaves_nothing_if_interrupted(run, tmp_path, monkeypatch):
    def interrupt(loop):
        raise KeyboardInterrupt

    ctrmill.rank(run, method="weight")
    other = version(tmp_path / "other", [rows(50, 3)], [rows(60, 4)])
    monkeypatch.setattr("ctrmill.train.engine.loop.Loop.run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ctrmill.slim(run, other.path, out=tmp_path / "runs/slim", keep=2, method="weight")
    assert report.ranking(Run.open(run)).versions == (other.manifest.id,)
    assert not list((tmp_path / "runs").iterdir())


def test_rows_of_one_class_and_rows_that_overflow_give_no_ranking(run, tmp_path):
    plain = rows(50, 3)
    huge = replace(plain, dense=np.full_like(plain.dense, 3e38))
    for name, valid in (("one class", replace(plain, labels=0 * plain.labels)), ("overflows", huge)):
        with pytest.raises(DataError, match=name):
            ctrmill.rank(run, version(tmp_path / "data", [plain], [valid]).path, method="gradient")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rank --method shap", "The methods are: dropout"),
        ("rank --cost z=1", "--cost names 'z'"),
        ("rank --cost a=nan", "FIELD=NUMBER"),
        ("rank --cost a", "FIELD=NUMBER"),
        ("rank --cost a=1 --method weight", "Add --method cost"),
        ("rank --joint --method weight", "use --joint"),
        ("rank --penalty 0", "--penalty must be from"),
        ("rank --steps 0", "--steps must be from"),
        ("slim", "Give either --keep N"),
        ("slim --keep 2 --keep-numeric 1", "Give either --keep N"),
        ("slim --keep 0", "keeps 0 of"),
        ("slim --keep 6", "keeps 6 of"),
        ("slim --keep-numeric 50", "from 0 to 1"),
        ("slim --keep 7", "keeps 7 of"),
        ("slim --keep 2 --set rat=1", "rat"),
        ("slim --keep 2 --max-steps -1", "0 or more"),
        ("slim --keep 2 --method shap", "The methods are"),
    ],
)
def test_bad_flags_are_refused_and_nothing_is_written(cli, trained, tmp_path, arguments, message):
    command, *flags = arguments.split()
    outcome = cli(command, trained, *flags, *(["--out", tmp_path / "out"] if command == "slim" else []))
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "out").exists() and not (trained / "report").exists()


def test_other_labels_and_a_used_folder_are_refused(trained, tmp_path):
    other = version(tmp_path, [rows(10)], schema=replace(SCHEMA, labels=("bought",)))
    with pytest.raises(DataError, match="bought"):
        ctrmill.rank(trained, other.path)
    with pytest.raises(UsageError, match="not empty"):
        ctrmill.slim(trained, out=trained, keep=2)
