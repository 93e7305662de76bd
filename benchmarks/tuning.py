"""`tune` from plain DeepFM on a sample of Criteo's Kaggle set, which is not part of this repository."""

import argparse
from statistics import mean

import ctrmill
from benchmarks.harness import SCRATCH, print_table

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=f"{__doc__} Searches that are in {SCRATCH}/tuning go on or are reused."
    )
    for split in ("train", "valid", "test"):
        parser.add_argument(split)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=3)
    flags, folder, rows = parser.parse_args(), SCRATCH / "tuning", []
    data = ctrmill.prepare(flags.train, valid=flags.valid, test=flags.test, recipe="criteo-bars", out=folder / "data")
    for seed in range(flags.seeds):
        tuned = ctrmill.tune(data.path, out=folder / str(seed), model="deepfm", trials=flags.trials, seed=seed)
        plain = ctrmill.evaluate(folder / str(seed) / "trials" / "0").auc
        pruned = sum(trial.state == "pruned" for trial in tuned.trials)
        rows.append((seed, pruned, plain, tuned.valid.auc, ctrmill.evaluate(tuned.path).auc))
    rows.append(("mean", "", *(mean(row[at] for row in rows) for at in (2, 3, 4))))
    header = ("seed", "trials pruned", "test AUC of the preset", "validation AUC of the best", "its test AUC")
    print_table(f"{flags.trials} trials", header, [(*row[:2], *(f"{auc:.4f}" for auc in row[2:])) for row in rows])
