"""DeepFM's test AUC on Frappe, which is not part of this repository, with float32 and with bfloat16 tables."""

import argparse
import shutil
from pathlib import Path
from statistics import mean

import ctrmill
from benchmarks.harness import SCRATCH, print_table

SETTINGS = Path(__file__).parent / "sets" / "frappe"

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for split in ("train", "valid", "test"):
        parser.add_argument(split)
    parser.add_argument("--seeds", type=int, default=3)
    flags, folder, rows = parser.parse_args(), SCRATCH / "frappe", []
    shutil.rmtree(folder, ignore_errors=True)
    data = ctrmill.prepare(flags.train, valid=flags.valid, test=flags.test, recipe=SETTINGS / "recipe.toml", out=folder)
    for dtype in ("float32", "bfloat16"):
        model = {"model": SETTINGS / "deepfm.toml", "set": {"table_dtype": dtype}}
        runs = [
            ctrmill.fit(data.path, out=folder / f"{dtype}-{seed}", seed=seed, **model) for seed in range(flags.seeds)
        ]
        found = [ctrmill.evaluate(run.path).auc for run in runs]
        each = ", ".join(f"{auc:.4f}" for auc in found)
        rows.append((dtype, f"{mean(run.best.auc for run in runs):.4f}", f"{mean(found):.4f}", each))
    print_table(
        f"DeepFM on Frappe, means of {flags.seeds} seeds", ("tables", "validation AUC", "test AUC", "by seed"), rows
    )
