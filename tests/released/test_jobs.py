"""The stores, runs, search and nightly folder that `keep_jobs.py` wrote with earlier releases open, and can go on."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.released import keep_enriched
from tests.released.keep_jobs import MODELS, SEARCH, next_night, prepare_both
from tests.support.stores import stored_manifest


@pytest.fixture(params=sorted(Path(__file__).parent.glob("jobs-*.zip")), ids=lambda path: path.stem)
def kept(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path)
    return tmp_path, json.loads((tmp_path / "expected.json").read_text())


def test_versions_verify_and_the_same_request_gives_the_same_ids_and_rows(kept):
    folder, expected = kept
    for name, again in zip(expected["versions"], prepare_both(folder, folder / "again"), strict=True):
        assert ctrmill.verify_version(folder / "store" / name).version == again.version
        then, now = map(stored_manifest, (folder / "store" / name, again.path))
        assert (now["encoding"], now["splits"]) == (then["encoding"], then["splits"])
    assert then["numbering"] == 1  # so the child has forgotten values


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_run_scores_and_resumes_as_it_did(kept, name):
    folder, expected = kept
    plugin = [folder / "plugin.py"] if name == "kept-plugin" else []
    ctrmill.predict(folder / name, folder / "day_2.csv", out=folder / "now.parquet", plugin=plugin)
    then, now = (pq.read_table(folder / f"{file}.parquet").drop("reason").to_pydict() for file in (name, "now"))
    assert now == {column: pytest.approx(scores, rel=1e-4, abs=1e-5) for column, scores in then.items()}
    resumed = ctrmill.fit(folder / "store", out=folder / name, resume=True, max_steps=14).valid
    assert (resumed.rmse or resumed.logloss) == pytest.approx(expected["resumed"][name], rel=1e-3)


def test_stored_findings_are_listed_and_drawn(kept):
    folder, expected = kept
    assert ctrmill.runs(folder / "warm").runs[0].test["auc"] == pytest.approx(expected["auc"])
    ctrmill.rank(folder / "warm", method=["weight"])  # which draws the page again
    assert f"{expected['auc']:.4f}" in (folder / "warm" / "report.html").read_text()


@pytest.mark.slow
def test_a_search_goes_on(kept):
    folder, _ = kept
    first = (folder / "search" / "trials" / "0" / "run.json").read_bytes()
    tuned = ctrmill.tune(folder / "store", out=folder / "search", trials=3, **SEARCH)
    assert len(tuned.trials) == 3
    assert (folder / "search" / "trials" / "0" / "run.json").read_bytes() == first


@pytest.mark.slow
def test_a_nightly_job_does_its_next_day_and_rolls_back(kept):
    folder, expected = kept
    (night,) = next_night(folder).nights
    # A night's version now keeps its held-out rows, and so has another id. The request of that time gives the old one.
    version = open_version(folder / "nightly/store" / night.version).manifest
    flags = {"parent": folder / "nightly/store" / version.parent, "split_by": version.settings["split_by"]}
    plain = ctrmill.prepare(version.inputs[0].path, out=folder / "again", **flags)
    found = {key: getattr(night, key) for key in expected["night"]} | {"version": plain.version, "ids": plain.ids}
    assert found == pytest.approx(expected["night"], abs=1e-4)
    assert plain.rows == {name: split.rows for name, split in version.splits.items()}
    assert [ctrmill.rollback(folder / "nightly" / "serving").restored for _ in range(2)] == [2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("enriched-*.zip")), ids=lambda path: path.stem)
def test_a_nightly_job_that_enriches_does_its_next_day(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_text())["night"]
    # 0.2.0 took the clicks to be whole up to the last event. A click on no request now has to show that they are.
    shown, clicks = (tmp_path / "later" / log / keep_enriched.LAST_DAY for log in ("impressions", "clicks"))
    clicks.write_text(f"{clicks.read_text()}none,{shown.read_text().splitlines()[-1].split(',')[1]}\n")
    assert keep_enriched.next_night(tmp_path) == pytest.approx(expected, abs=1e-4)


def test_gc_spares_the_data_of_its_runs(kept):
    folder, expected = kept
    ctrmill.prepare(folder / "day_2.csv", recipe=folder / "recipe.toml", out=folder / "store")
    kept = {each.version: each.reason for each in ctrmill.gc_versions(folder / "store", keep=1).kept}
    assert kept[expected["versions"][1]].startswith("needed by the run")
