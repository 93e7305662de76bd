"""Test AUC on MovieLens-100K, split by time, with and without the histories and counts that `enrich` adds.

The log is what `ctrmill enrich ml-100k.inter --spec spec.toml` writes, with the spec in benchmarks/sets/movielens.
"""

import argparse
import hashlib
import json
import shutil
from pathlib import Path
from statistics import mean

import pyarrow.parquet as pq

import ctrmill
from benchmarks.harness import SCRATCH, print_table

SET = Path(__file__).parent / "sets" / "movielens"
RECIPES = {"the joined tables": "plain", "with histories and counts": "recipe"}
SPARK_SQL = "1b65dd9a7aea98cdb9737b91fb3a1296"  # the `digest` of what 0.2.0's `enrich`, which ran on Spark SQL, wrote


def digest(enriched: str) -> str:
    table = pq.read_table(enriched)
    text = json.dumps([(list(map(str, table.schema.types)), table.to_pydict())])
    return hashlib.sha256(text.encode()).hexdigest()[:32]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("enriched")
    parser.add_argument("--seeds", type=int, default=3)
    flags, folder, rows = parser.parse_args(), SCRATCH / "movielens", []
    assert digest(flags.enriched) == SPARK_SQL, f"{flags.enriched} differs from what Spark SQL gave for this spec."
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
