"""What earlier releases stored, each in a folder that `keep.py` wrote, opens whole in this one."""

import html
import json
import shutil
from pathlib import Path

import pyarrow.csv
import pytest

import ctrmill


@pytest.fixture(params=sorted(Path(__file__).parent.glob("layout-*")), ids=lambda path: path.name)
def kept(request, tmp_path):
    folder = Path(shutil.copytree(request.param, tmp_path / "kept"))
    return folder, json.loads((folder / "expected.json").read_text())


def test_versions_verify_and_hold_the_same_rows_in_every_format(kept):
    folder, expected = kept
    first, second = (folder / "data" / name for name in expected["versions"])
    assert ctrmill.show_version(second).parent == first.name
    for version in (first, second, folder / "ofrecord", folder / "text"):
        assert ctrmill.verify_version(version).rows
    rows = ctrmill.read_batches(first).read_all()
    assert len(rows) == 160
    assert (
        ctrmill.read_batches(folder / "ofrecord").read_all() == ctrmill.read_batches(folder / "text").read_all() == rows
    )


def test_a_day_can_be_added(kept):
    folder, expected = kept
    added = ctrmill.prepare(folder / "days" / "day_002.tsv", out=folder / "data", parent=folder / "data")
    assert (added.parent, added.ids) == (expected["versions"][1], expected["third_day_ids"])


def test_a_run_scores_as_it_did_and_resumes(kept):
    folder, expected = kept
    assert ctrmill.evaluate(folder / "run").logloss == pytest.approx(expected["logloss"], abs=1e-5)
    stored = json.loads((folder / "run" / "report" / "ranking.json").read_text())["methods"]["weight"]
    assert stored["meaning"] in html.unescape((folder / "run" / "report.html").read_text())
    ctrmill.predict(folder / "run", folder / "days" / "day_002.tsv", out=folder / "now.csv")
    then, now = (pyarrow.csv.read_csv(folder / name)["score"].to_pylist() for name in ("scores.csv", "now.csv"))
    assert now == pytest.approx(then, abs=1e-5)
    versions = [folder / "data" / name for name in expected["versions"]]
    resumed = ctrmill.fit(versions, out=folder / "run", resume=True, max_steps=15)
    assert resumed.valid.logloss == pytest.approx(expected["resumed_logloss"], abs=1e-4)
