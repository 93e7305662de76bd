"""As many generated rows as Criteo's Kaggle set has: one epoch of `deepfm`, with its defaults."""

import argparse
import json
import os

from benchmarks.harness import measure, print_table
from benchmarks.prepare import CTRMILL, KAGGLE_ROWS, figures, fresh, generate

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=KAGGLE_ROWS)
    rows = parser.parse_args().rows
    log, out = generate(rows), fresh()
    preparing = measure([*CTRMILL, "prepare", log, "--out", f"{out}/store", "--json"])
    size = os.path.getsize(log)
    os.unlink(log)
    fitting = measure(
        [*CTRMILL, "fit", f"{out}/store", "--out", f"{out}/run", "--model", "deepfm", "--epochs", 1, "--json"]
    )
    version, run = json.loads(preparing.output), json.loads(fitting.output)
    assert sum(version["rows"].values()) == rows
    table = [("fit, with 4 validations", *figures(version["rows"]["train"], fitting), f"AUC {run['best']['auc']:.4f}")]
    print_table(
        f"{rows:,} rows in {size / 1e9:.1f} GB of text, start-up included",
        ("command", "seconds", "rows/s", "peak GB", "result"),
        table,
    )
    fresh()
