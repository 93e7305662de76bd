import gzip
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import ctrmill
from ctrmill.formats.synthetic import criteo
from ctrmill.formats.synthetic.writer import BLOCK, SyntheticLog
from tests.support.generated import probabilities

NUMBERS, CATEGORIES = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
ROWS = 60_000


def read(path):
    names = ["label", *NUMBERS, *CATEGORIES]
    return pd.read_csv(path, sep="\t", names=names, dtype=dict.fromkeys(CATEGORIES, "category"))


def explained(labels, *columns):
    """The share of the labels' variance that the columns' joint values explain, less what chance would."""
    cells = labels.groupby([column.astype(object).fillna("") for column in columns])
    freedom = len(labels) - cells.ngroups
    return 1 - ((labels - cells.transform("mean")) ** 2).sum() / freedom / labels.var()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    result = ctrmill.synth(rows=ROWS, out=tmp_path_factory.mktemp("synth") / "logs.tsv", seed=3)
    return result, read(result.path)


def test_rows_have_criteos_shape(made):
    result, rows = made
    text = Path(result.path).read_text()
    assert re.fullmatch(r"([01](\t(-?\d+)?){13}(\t([0-9a-f]{8})?){26}\n)+", text[: text.index("\n", 200_000) + 1])
    assert (len(rows), len(text)) == (result.rows, result.bytes)
    assert 235 < result.bytes / ROWS < 250
    assert result.click_rate == rows.label.mean() == pytest.approx(0.25, abs=0.01)
    assert [name for name in NUMBERS if rows[name].min() < 0] == ["I2"]
    for field in (*criteo.COUNTS, *criteo.CATEGORIES):
        assert rows[field.name].isna().mean() == pytest.approx(field.missing, abs=0.01)
    assert (rows.C9.nunique(), rows.C6.nunique()) == (3, 24)
    assert rows.C3.nunique() > ROWS / 3
    assert rows.C3.value_counts().iloc[0] > 1000


def test_true_probabilities_match_the_labels_and_give_the_best_auc(made):
    result, rows = made
    truth = probabilities(SyntheticLog("criteo", ROWS, 3))["label"]
    assert result.best_auc == pytest.approx(roc_auc_score(rows.label, truth), abs=1e-5)
    deciles = pd.qcut(truth, 10)
    assert (rows.label - truth).groupby(deciles).mean().abs().max() < 0.02


def test_fields_play_the_roles_that_are_reported(made):
    result, rows = made
    assert sorted(result.strong + result.pair + result.weak + result.noise) == sorted(NUMBERS + CATEGORIES)
    assert "C3" in result.noise

    def alone(name):
        column = rows[name]
        if name in NUMBERS:
            return explained(rows.label, np.log1p(column.abs()).round())
        return explained(rows.label, column.where(column.map(column.value_counts()).astype(float) >= 200))

    assert min(map(alone, result.strong)) > 0.012
    assert max(map(alone, result.noise + result.pair)) < 0.001
    assert explained(rows.label, *(rows[name] for name in result.pair)) > 0.05


def test_bytes_depend_on_the_seed_but_not_on_cores_size_or_gzip(made, tmp_path, monkeypatch):
    whole = Path(made[0].path).read_bytes()
    monkeypatch.setattr(pa, "cpu_count", lambda: 5)
    ctrmill.synth(rows=BLOCK + 7, out=tmp_path / "short.tsv.gz", seed=3)
    short = gzip.decompress((tmp_path / "short.tsv.gz").read_bytes())
    assert short == b"".join(whole.splitlines(keepends=True)[: BLOCK + 7])
    ctrmill.synth(rows=5, out=tmp_path / "other.tsv", seed=4)
    assert (tmp_path / "other.tsv").read_bytes().splitlines()[0] not in short


def test_days_drift_and_bring_new_values(made, cli, tmp_path):
    result = cli("synth", "--rows", 8000, "--days", 3, "--seed", 3, "--out", tmp_path / "days", "--json").json
    assert result["files"] == [str(path) for path in sorted((tmp_path / "days").iterdir())]
    assert result["rows"] == 24_000
    first, _, third = map(read, result["files"])
    assert first.C3.astype(object).equals(made[1].C3[:8000].astype(object))
    common = third.C2.value_counts().index[:40]
    assert 0 < len(set(common) - set(made[1].C2)) < 10
    field, ranks = criteo.CATEGORIES[13], np.arange(24)
    near, far = (np.corrcoef(field.effect(ranks, 0, 24), field.effect(ranks, day, 24))[0, 1] for day in (1, 20))
    assert far < 0.8 < near < 1
    assert abs(field.shares(1, 20) - field.shares(1, 0)) > 0.05


def test_funnel_converts_only_after_a_click_and_its_clicks_are_a_biased_sample(tmp_path):
    result = ctrmill.synth(rows=ROWS, out=tmp_path / "shop.tsv", kind="funnel")
    rows, truth = pd.read_csv(result.path, sep="\t"), probabilities(SyntheticLog("funnel", ROWS))
    assert sorted(rows.columns[2:]) == sorted(result.strong + result.weak + result.noise)
    assert rows.tags.str.count(r"\|").max() == 3
    assert rows.groupby("user").segment.nunique().max() == 1
    clicked = rows.click == 1
    assert not rows.conversion[~clicked].any()
    assert rows.click.mean() == pytest.approx(truth["click"].mean(), abs=0.005)
    assert result.conversion_rate == pytest.approx(truth["conversion"][clicked].mean(), abs=0.015)
    assert result.conversion_rate > 2 * truth["conversion"].mean()
    best = roc_auc_score(rows.conversion[clicked], truth["conversion"][clicked])
    assert result.best_conversion_auc == pytest.approx(best, abs=1e-4)


def test_nothing_is_overwritten_unasked(cli, tmp_path):
    out = tmp_path / "logs.tsv"
    out.write_text("mine")
    for flags in (["--out", out], ["--out", tmp_path, "--overwrite"], ["--out", tmp_path, "--days", 2, "--overwrite"]):
        assert cli("synth", "--rows", 1, *flags).code == 2
    assert (list(tmp_path.iterdir()), out.read_text()) == ([out], "mine")
    assert cli("synth", "--rows", 1, "--out", out, "--overwrite", "--json").json["best_auc"] is None
    assert out.read_text().count("\t") == 39


@pytest.mark.parametrize("flag", [("--rows", 0), ("--days", 0), ("--days", 1001), ("--seed", -1), ("--kind", "x")])
def test_a_bad_flag_is_named(cli, tmp_path, flag):
    outcome = cli("synth", "--rows", 1, "--out", tmp_path / "logs", *flag)
    assert (outcome.code, flag[0] in outcome.err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("days", [None, 2])
def test_a_failure_leaves_nothing_behind(tmp_path, monkeypatch, days):
    block = SyntheticLog._block

    def fail_late(log, start, compress):
        if start or log.day:
            raise OSError("disk full")
        return block(log, start, compress)

    monkeypatch.setattr(SyntheticLog, "_block", fail_late)
    with pytest.raises(OSError, match="disk full"):
        ctrmill.synth(rows=10 if days else BLOCK + 1, out=tmp_path / "logs", days=days)
    assert not list(tmp_path.iterdir())
