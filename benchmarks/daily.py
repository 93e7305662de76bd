"""The daily loop on generated, drifting days: a warm start against retraining, and `predict` on ten times the rows."""

import argparse
import json
import shutil
import sys
import time

import ctrmill
from benchmarks import harness
from ctrmill.jobs.commands.fit import Fitted

FOLDER = harness.SCRATCH / "daily"


def prepare_days(logs: list[str], min_count: int) -> list[str]:
    versions: list[str] = []
    for log in logs:
        start = {"parent": versions[-1]} if versions else {"min_count": min_count}
        versions.append(ctrmill.prepare(log, out=FOLDER / "store", split="0.9,0.1,0", **start).path)
    return versions


def fit(versions: list[str], name: str, **flags: object) -> tuple[Fitted, float]:
    start = time.perf_counter()
    return ctrmill.fit(
        versions, out=FOLDER / name, model="deepfm", tensorboard=False, **flags
    ), time.perf_counter() - start


def warm_start(versions: list[str], next_day: str, rows: int) -> str:
    """Each run keeps the model that was best on its own validation rows. Gives the warm-started run."""
    warm, seconds = fit(versions[:1], "warm-0")
    for day in range(1, len(versions)):
        warm, seconds = fit([versions[day]], f"warm-{day}", warm_start=warm.path, epochs=1)
    lines = []
    for epochs in (1, 3):
        whole, whole_seconds = fit(versions, f"whole-{epochs}", epochs=epochs)
        auc = ctrmill.compare(whole.path, warm.path, next_day).auc
        gap = f"{auc.difference:+.4f} ({auc.low:+.4f} to {auc.high:+.4f})"
        lines.append((f"retraining on all days, epochs = {epochs}", f"{whole_seconds:.1f}", f"{auc.a:.4f}", gap))
    harness.print_table(
        f"DeepFM after {len(versions)} generated days of {rows:,} rows; TensorFlow's start is not timed",
        ("the last day's training", "seconds", "AUC on the next day", "warm start's lead (95% interval)"),
        [("warm start, once over the new day", f"{seconds:.1f}", f"{auc.b:.4f}", ""), *lines],
    )
    return warm.path


def predict(run: str, rows: int) -> None:
    lines = []
    for count in (rows, 10 * rows):
        log = ctrmill.synth(rows=count, out=FOLDER / "score.tsv", seed=1, overwrite=True).path
        command = ["predict", run, log, "--out", FOLDER / "scores.parquet", "--overwrite", "--keep", "C1", "--json"]
        usage = harness.measure([sys.executable, "-c", "from ctrmill.jobs.cli import main; main()", *command])
        scored = json.loads(usage.output)["scored"]
        lines.append((f"{scored:,}", f"{usage.seconds:.1f}", f"{scored / usage.seconds:,.0f}", usage.peak_bytes >> 20))
    harness.print_table("`predict`, start-up included", ("rows", "seconds", "rows/s", "peak MiB"), lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="in each day")
    parser.add_argument("--days", type=int, default=7, help="to train on; one more is held out")
    parser.add_argument("--predict-rows", type=int, default=500_000, help="the smaller of the two sizes")
    options = parser.parse_args()
    shutil.rmtree(FOLDER, ignore_errors=True)
    *logs, next_day = ctrmill.synth(rows=options.rows, days=options.days + 1, out=FOLDER / "days").files
    run = warm_start(prepare_days(logs, max(options.rows // 1000, 1)), next_day, options.rows)
    predict(run, options.predict_rows)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()
