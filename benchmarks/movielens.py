"""Test AUC on MovieLens-100K, split by time, with and without the histories and counts that `enrich` adds.

The log is what `ctrmill enrich ml-100k.inter --spec spec.toml` writes, with the spec in benchmarks/sets/movielens.
"""

import argparse
import shutil
from pathlib import Path
from statistics import mean

import ctrmill
from benchmarks.harness import SCRATCH, print_table

SET = Path(__file__).parent / "sets" / "movielens"
RECIPES = {"the joined tables": "plain", "with histories and counts": "recipe"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("enriched")
    parser.add_argument("--seeds", type=int, default=3)
    flags, folder, rows = parser.parse_args(), SCRATCH / "movielens", []
    shutil.rmtree(folder, ignore_errors=True)
    for title, name in RECIPES.items():
        data = ctrmill.prepare(flags.enriched, recipe=SET / f"{name}.toml", split_by="time", out=folder / name)
        runs = [
            ctrmill.fit(data.path, model="deepfm-small-data", seed=seed, out=folder / f"{name}-{seed}")
            for seed in range(flags.seeds)
        ]
        found = [ctrmill.evaluate(run.path).auc for run in runs]
        each = ", ".join(f"{auc:.4f}" for auc in found)
        rows.append((title, f"{mean(run.best.auc for run in runs):.4f}", each, f"{mean(found):.4f}"))
    header = "fields", "validation AUC", "test AUC by seed", "test AUC"
    print_table(f"DeepFM on MovieLens-100K, means of {flags.seeds} seeds", header, rows)
