"""`daily` over generated days whose items come and go, beside a lineage that forgets nothing."""

import argparse
import shutil
import time
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tomli_w

import ctrmill
from benchmarks.harness import SCRATCH, print_table

FOLDER = SCRATCH / "nights"
NEW_ITEMS, LIFETIME, USERS = 300, 4, 2000  # an item's share of the rows falls by e every LIFETIME days
RECIPE = {"labels": ["click"], "min_count": 3, "categories": [{"fields": ["user", "item"]}]}
FIT = {"model": "deepfm", "epochs": 1, "batch_size": 256, "set": {"learning_rate": 0.003, "tensorboard": False}}
FORGET_AFTER = 7


def day(number: int, rows: int) -> pa.Table:
    random, effects = np.random.default_rng(number), np.random.default_rng(2**20).normal(size=1 << 20)
    born = number + 100 - random.exponential(LIFETIME, rows).clip(max=100).astype(int)
    item, user = born * NEW_ITEMS + random.integers(NEW_ITEMS, size=rows), random.integers(USERS, size=rows)
    clicks = random.logistic(size=rows) < effects[item] + effects[-1 - user] - 1
    return pa.table({"click": clicks.astype(int), "user": user, "item": item})


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def forgetting(days: int, rows: int) -> list[tuple[float, ...]]:
    """For each night: ids, the store's bytes, all the job's bytes, seconds, and test AUC."""
    job = {"logs": "days", "out": "work", "prepare": {"recipe": RECIPE, "forget_after": FORGET_AFTER}, "fit": FIT}
    (FOLDER / "job.toml").write_text(tomli_w.dumps(job))
    found = []
    for number in range(days):
        pq.write_table(day(number, rows), FOLDER / "days" / f"{number}.parquet")
        began = time.perf_counter()
        try:
            (night,) = ctrmill.daily(FOLDER / "job.toml").nights
        except ctrmill.GateError as refused:  # a 95% interval holds back a sound model now and then
            (night,) = refused.result.nights
            print(f"{night.day} was {night.status}: {night.reason}")
        seconds = time.perf_counter() - began
        found.append((night.ids, size(FOLDER / "work/store"), size(FOLDER / "work"), seconds, night.auc))
    return found


def remembering(days: int) -> list[tuple[int, float]]:
    """The same steps with no forgetting, gate or export: ids and test AUC."""
    version, run, found = None, None, []
    for number in range(days):
        log, out = FOLDER / "days" / f"{number}.parquet", FOLDER / "whole"
        version = ctrmill.prepare(log, recipe=RECIPE, parent=version and version.path, split_by="last-rows", out=out)
        run = ctrmill.fit(version.path, out=FOLDER / "whole-runs" / str(number), warm_start=run, **FIT).path
        found.append((version.ids, ctrmill.evaluate(run).auc))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=60, help="a multiple of 6")
    parser.add_argument("--rows", type=int, default=20_000, help="in each day")
    flags = parser.parse_args()
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "days").mkdir(parents=True)
    ours, whole, step, table = forgetting(flags.days, flags.rows), remembering(flags.days), flags.days // 6, []
    for start in range(0, flags.days, step):
        ids, store, work, seconds, auc = map(mean, zip(*ours[start : start + step], strict=True))
        all_ids, all_auc = map(mean, zip(*whole[start : start + step], strict=True))
        figures = f"{ids:,.0f}", f"{store / 1e6:.2f}", f"{work / 1e6:.2f}", f"{seconds:.1f}", f"{auc:.4f}"
        table.append((f"{start + 1} to {start + step}", *figures, f"{all_ids:,.0f}", f"{all_auc:.4f}"))
    header = "nights", "ids", "store, MB", "all files, MB", "seconds", "test AUC", "ids if none is forgotten", "its AUC"
    print_table(f"Means over nights of {flags.rows:,} rows, with forget_after = {FORGET_AFTER}", header, table)
