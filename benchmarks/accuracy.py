"""Test AUC on a sample of Criteo's Kaggle set, which is not part of this repository."""

import argparse
import shutil
from statistics import mean

import ctrmill
from benchmarks.harness import SCRATCH, print_table

CHOICES = (("criteo", "deepfm"), ("criteo-bars", "deepfm-small-data"))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for split in ("train", "valid", "test"):
        parser.add_argument(split)
    logs, folder, rows = parser.parse_args(), SCRATCH / "accuracy", []
    shutil.rmtree(folder, ignore_errors=True)
    for recipe, model in CHOICES:
        version = ctrmill.prepare(logs.train, valid=logs.valid, test=logs.test, recipe=recipe, out=folder / recipe)
        runs = [ctrmill.fit(version.path, out=folder / f"{model}-{seed}", model=model, seed=seed) for seed in range(3)]
        found = [ctrmill.evaluate(run.path).auc for run in runs]
        each = ", ".join(f"{auc:.4f}" for auc in found)
        rows.append((recipe, model, f"{mean(run.best.auc for run in runs):.4f}", f"{mean(found):.4f}", each))
    print_table("Means of 3 seeds", ("recipe", "model", "validation AUC", "test AUC", "by seed"), rows)
