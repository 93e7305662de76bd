from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import ctrmill


def read(folder, pattern):
    return pd.concat([pd.read_csv(path, dtype=str).assign(file=path.name) for path in sorted(folder.glob(pattern))])


def test_clicks_come_late_and_follow_each_users_history(tmp_path):
    made = ctrmill.synth(rows=20_000, days=2, kind="events", out=tmp_path / "shop")
    folder = tmp_path / "shop"
    assert sorted(made.files) == sorted(str(path) for path in folder.rglob("*.*"))
    assert made.bytes == sum(path.stat().st_size for path in folder.rglob("*.*"))
    clicks = read(folder, "clicks/*").astype({"time": "datetime64[s, UTC]"})
    rows = (
        read(folder, "impressions/*").astype({"time": "datetime64[s, UTC]"}).merge(read(folder, "items.csv"), on="item")
    )
    assert len(rows) == made.rows == rows.request.nunique() == 40_000
    assert set(rows.user.dropna()) <= set(read(folder, "users.csv").user)
    assert clicks.time.is_monotonic_increasing
    assert (clicks.file == (clicks.time.dt.day - 1).map("day_{:03d}.csv".format)).all()

    rows["clicked"] = rows.request.map(clicks.set_index("request").time)
    delays = (rows.clicked - rows.time).dt.total_seconds()
    assert delays.min() >= 0 and (delays > 1800).sum() > 20
    assert (delays <= 1800).mean() == pytest.approx(made.click_rate, abs=0.001)

    memory, familiar = {}, []
    for row in rows.itertuples():
        last = memory.setdefault(row.user, [])[-3:]
        familiar.append(any(category == row.category and time < row.time for category, time in last))
        if pd.notna(row.clicked) and pd.notna(row.user):
            memory[row.user].append((row.category, row.clicked))
    assert 0.68 < roc_auc_score(delays <= 1800, familiar) < made.best_auc


def test_a_seed_gives_the_same_files_and_a_taken_folder_is_refused(tmp_path):
    contents = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        made = ctrmill.synth(rows=500, kind="events", seed=seed, out=tmp_path / name)
        contents.append([Path(path).read_bytes() for path in made.files])
    assert contents[0] == contents[1] != contents[2]
    with pytest.raises(ctrmill.UsageError, match="new or empty folder"):
        ctrmill.synth(rows=500, kind="events", out=tmp_path / "a")
