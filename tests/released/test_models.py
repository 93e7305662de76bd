"""The stores and runs that `keep_models.py` wrote with earlier releases: their ids, bytes and scores all still hold."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ctrmill
from tests.released.keep_models import MODELS, prepare_all
from tests.support.networks import assert_export_graph_scores_alike
from tests.support.stores import stored_manifest

RUNS = [*MODELS, "slim-deepfm", "slim-wide-deep"]


@dataclass
class Kept:
    folder: Path
    pyarrow: str
    versions: dict
    runs: dict
    cosines: dict


@pytest.fixture(params=sorted(Path(__file__).parent.glob("models-*.zip")), ids=lambda path: path.stem)
def kept(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return Kept(tmp_path, **json.loads((tmp_path / "expected.json").read_text()))


def test_every_version_verifies(kept):
    assert {name: ctrmill.verify_version(kept.folder / name).version for name in kept.versions} == kept.versions


@pytest.mark.spark_session
@pytest.mark.parametrize("on_spark", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_same_request_gives_the_same_id_encoding_and_bytes(kept, on_spark, request, monkeypatch):
    if on_spark:
        spark = request.getfixturevalue("spark")
        monkeypatch.setattr("ctrmill.etl.engines.choice.running_session", lambda: spark)
    for name, made in prepare_all(kept.folder, kept.folder / "again").items():
        assert made.version == kept.versions[name]
        paths = kept.folder / name / made.version, Path(made.path)
        then, now = map(stored_manifest, paths)
        same = {"encoding", "recipe", "settings", "statistics", "fields", "schema", "ids"}
        if name != "parquet" or pa.__version__ == kept.pyarrow:  # a Parquet file names the library that wrote it
            same.add("splits")
        assert {key: now[key] for key in same} == {key: then[key] for key in same}
        assert pq.read_table(paths[0] / "vocabulary.parquet") == pq.read_table(paths[1] / "vocabulary.parquet")


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_scores_warm_starts_and_resumes_as_it_did(kept, name):
    run, expected = kept.folder / name, kept.runs[name]
    ctrmill.predict(run, kept.folder / "day_2.csv", out=kept.folder / "now.parquet")
    then, now = (pq.read_table(kept.folder / f"{file}.parquet").drop("reason").to_pydict() for file in (name, "now"))
    assert now == {column: pytest.approx(scores, abs=1e-5) for column, scores in then.items()}
    assert_export_graph_scores_alike(run, 1e-5)

    grown = kept.folder / ("sampled" if name == "esmm" else "child")
    warm = ctrmill.fit(grown, out=kept.folder / "warm", warm_start=run, max_steps=3, set={"streams": 1})
    assert warm.valid.logloss == pytest.approx(expected["warm_logloss"], abs=1e-4)
    resumed = ctrmill.fit(kept.folder / expected["data"], out=run, resume=True, max_steps=14)
    assert resumed.valid.logloss == pytest.approx(expected["resumed_logloss"], abs=1e-4)
    assert ctrmill.evaluate(run, split="valid").logloss == pytest.approx(resumed.best.logloss, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepfm", "slim-wide-deep"])
def test_a_run_exports(kept, name):
    """All runs have one recipe, whole or slimmed. Each one's own half of an export is checked above."""
    exported = ctrmill.export(kept.folder / name, out=kept.folder / "serving")
    assert exported.stored_rows
    assert exported.difference < 1e-5


def test_word2vec_keeps_its_vectors_resumes_warm_starts_and_exports(kept):
    def cosines(run):
        return {each.token: each.cosine for each in ctrmill.similar(run, "w1").neighbours}

    run, data = kept.folder / "word2vec", kept.folder / "words"
    assert cosines(run) == pytest.approx(kept.cosines["stored"], abs=1e-5)
    assert ctrmill.export(run, out=kept.folder / "vectors").width == 4
    ctrmill.fit(data, out=kept.folder / "warm", warm_start=run, max_steps=0)
    assert cosines(kept.folder / "warm") == pytest.approx(kept.cosines["stored"], abs=1e-5)
    ctrmill.fit(data, out=run, resume=True, max_steps=14)
    assert cosines(run) == pytest.approx(kept.cosines["resumed"], abs=1e-4)
