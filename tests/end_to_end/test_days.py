import numpy as np
import pytest

import ctrmill
from ctrmill.formats.store.versions import open_version
from tests.support import shop


@pytest.mark.slow
@pytest.mark.parametrize(
    "model, settings",
    [("deepfm", {"dropout": 0.5}), ("dcnv2", {"batch_norm": True, "towers": 2, "table_l2": 0.01})],
)
def test_after_a_new_day_and_a_warm_start_with_no_step_every_row_scores_as_before(world, model, settings, tmp_path):
    rows = shop.table(3000, seed=6, items=40)  # new items, in another order of counts, and at other prices
    log = shop.write(tmp_path / "day.csv", shop.changed(rows, price=rows["price"].to_numpy() * 9))
    child, before = world.prepare(log, parent=world.data), world.run(model, **settings)
    assert open_version(child).manifest.ids > open_version(world.data).manifest.ids + 20
    ctrmill.fit([world.data, child], out=tmp_path / "after", warm_start=before, max_steps=0)

    old = ctrmill.predict(before, [world.log, log], out=tmp_path / "before.csv")
    new = ctrmill.predict(tmp_path / "after", [world.log, log], out=tmp_path / "after.csv")
    assert old.unseen["item"] > 0.2 and new.unseen["item"] == 0
    np.testing.assert_allclose(shop.scores(tmp_path / "after.csv"), shop.scores(tmp_path / "before.csv"), atol=1e-6)


@pytest.mark.slow
def test_a_kept_column_that_a_log_with_no_header_lacks_is_named(cli, tmp_path):
    log = ctrmill.synth(rows=200, out=tmp_path / "clicks.tsv").path
    ctrmill.fit(ctrmill.prepare(log, out=tmp_path / "store").path, out=tmp_path / "run", model="lr", max_steps=0)
    done = cli("predict", tmp_path / "run", log, "--out", tmp_path / "scores.csv", "--keep", "label", "--keep", "C1")
    assert done.code == 0 and len(shop.scores(tmp_path / "scores.csv")) == 200
    typo = cli("predict", tmp_path / "run", log, "--out", tmp_path / "typo.csv", "--keep", "c27")
    assert typo.code == 3 and "--keep 'c27'" in typo.err
