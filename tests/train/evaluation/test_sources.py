"""`evaluate` on raw logs and frames, and by any field."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import ctrmill
from ctrmill.train.evaluation import columns
from tests.support import shop

ROWS = shop.table(1500, seed=1)  # those of `world.later`
CLICKS = ROWS["click"].to_numpy()


@pytest.fixture(scope="module")
def run(world):
    return world.run(dropout=0.5)


@pytest.fixture(scope="module")
def stored(world, tmp_path_factory):
    return ctrmill.prepare(world.later, out=tmp_path_factory.mktemp("later"), vocabulary=world.data, split="0,0,1").path


def segments(found, by):
    return {segment.value: segment for segment in found.tasks["click"].segments if segment.by == by}


def test_raw_logs_frames_and_stored_rows_give_scikit_learns_figures_in_each_segment(world, run, stored):
    scores = ctrmill.predict(run, world.later)["score"].to_numpy()
    items = np.array([item or "" for item in ROWS["item"].to_pylist()])
    tagged = np.array(["y" in tags.split("|") for tags in ROWS["tags"].to_pylist()])
    tagged &= np.array(ROWS["tags"]) != "y||z|x"  # which keeps only its last two items
    for data in (world.later, ROWS.to_pandas(), stored):
        found = ctrmill.evaluate(run, data, by=["item", "tags"])
        assert (found.by, found.report) == (("item", "tags"), None)
        assert found.auc == pytest.approx(roc_auc_score(CLICKS, scores), abs=1e-4)
        assert set(segments(found, "item")) == set(items)
        for value, segment in segments(found, "item").items():
            assert segment.auc == pytest.approx(roc_auc_score(CLICKS[items == value], scores[items == value]), abs=2e-3)
        assert segments(found, "tags")["y"].rows == tagged.sum()


def test_numbers_are_divided_at_their_deciles_in_their_own_units(world, run, stored):
    prices = ROWS["price"].to_numpy()
    first = np.nanquantile(prices, 0.1, method="lower")
    raw = segments(ctrmill.evaluate(run, world.later, by="price"), "price")
    assert len(raw) == 11 and raw[""].rows == np.isnan(prices).sum()
    assert raw[f"under {first:g}"].rows == np.sum(prices < first)
    encoded = segments(ctrmill.evaluate(run, stored, by="price"), "price")
    assert [own.rows for name, own in encoded.items() if name.endswith(" or missing")] == [raw[""].rows]
    assert sum(segment.rows for segment in encoded.values()) == 1500


@pytest.mark.parametrize("sample", [10_000, 1000])
def test_deciles_are_of_all_rows_and_in_order_though_the_log_is_sorted(world, run, tmp_path, monkeypatch, sample):
    monkeypatch.setattr(columns, "SAMPLE", sample)
    monkeypatch.setattr("ctrmill.train.inference.scorer.BATCH_ROWS", 256)
    prices = np.where(np.arange(3000) % 3, np.arange(3000) / 10 + 1, np.nan)  # a third are missing
    rows = shop.changed(shop.table(3000), price=prices)
    logs = [shop.write(tmp_path / f"{start}.csv", rows[start : start + 1000]) for start in (0, 1000, 2000)]
    stored = ctrmill.prepare(logs, out=tmp_path / "store", vocabulary=world.data, split="0,0,1", shuffle=False).path
    for data in (logs, stored):
        *ranges, missing = segments(ctrmill.evaluate(run, data, by="price"), "price").values()
        assert [each.rows for each in ranges] == pytest.approx([200] * 10, abs=1 if sample > 2000 else 60)
        starts = [float(each.value.split()[0]) for each in ranges[1:]]
        assert starts == sorted(starts) and missing.rows == 1000


def test_a_column_that_the_recipe_lacks_serves_in_raw_logs_only(world, run, stored, cli):
    assert cli("evaluate", run, world.later, "--gauc", "id", "--json").json["tasks"]["click"]["gauc_skipped"] == 1500
    refused = cli("evaluate", run, stored, "--by", "id")
    assert refused.code == 2 and "Give the raw logs" in refused.err
    refused = cli("evaluate", run, world.later, "--by", "city")
    assert refused.code in (2, 3) and "city" in refused.err


@pytest.mark.parametrize("command", ["evaluate", "compare", "predict", "rank", "slim"])
def test_every_command_that_scores_refuses_a_gpu_that_is_absent(world, run, cli, tmp_path, command, monkeypatch):
    monkeypatch.setattr("tensorflow.config.get_visible_devices", lambda kind: [])
    words = {
        "evaluate": [world.later],
        "compare": [run, world.later],
        "predict": [world.later, "--out", tmp_path / "scores.csv"],
        "rank": [],
        "slim": ["--keep", 3, "--out", tmp_path / "slim"],
    }
    done = cli(command, run, *words[command], "--device", "gpu")
    assert done.code == 2 and "can use no GPU" in done.err


def test_bad_rows_and_logs_that_were_trained_on_are_named(world, run, cli, tmp_path):
    log = shop.write(tmp_path / "log.csv", shop.changed(shop.table(300), click=[7] + [0, 1] * 149 + [0]))
    done = cli("evaluate", run, log, "--json")
    assert (done.json["rows"], done.json["rejected"], "line 2" in done.err) == (299, 1, True)
    assert cli("evaluate", run, world.log, "--json").json["seen"] == [str(world.log)]
    assert cli("evaluate", run, world.log, "--split", "valid").code == 2
