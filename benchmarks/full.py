"""As many generated rows as Criteo's Kaggle set has: `prepare`, then one epoch of `deepfm`, with their defaults."""

import argparse
import json
import os
from pathlib import Path

from benchmarks.harness import measure, print_table
from benchmarks.prepare import CTRMILL, figures, fresh, generate

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=45_840_617)
    rows = parser.parse_args().rows
    log, out = generate(rows), fresh()
    preparing = measure([*CTRMILL, "prepare", log, "--out", f"{out}/store", "--json"])
    size = os.path.getsize(log)
    os.unlink(log)
    fitting = measure([*CTRMILL, "fit", f"{out}/store", "--out", f"{out}/run", "--epochs", 1, "--json"])
    version, run = json.loads(preparing.output), json.loads(fitting.output)
    assert sum(version["rows"].values()) == rows
    stored = sum(path.stat().st_size for path in Path(version["path"]).rglob("*") if path.is_file())
    table = [
        ("prepare", *figures(rows, preparing), f"{version['ids']:,} ids, {stored / 1e9:.1f} GB"),
        ("fit, with 4 validations", *figures(version["rows"]["train"], fitting), f"AUC {run['best']['auc']:.4f}"),
    ]
    print_table(
        f"{rows:,} rows in {size / 1e9:.1f} GB of text, start-up included",
        ("command", "seconds", "rows/s", "peak GB", "result"),
        table,
    )
    fresh()
