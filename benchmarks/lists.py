"""Test NDCG@10 of `ctrmill run`, with no settings and with the listwise loss, beside LightGBM's LambdaMART.

Each set is a folder with train.csv, valid.csv and test.csv. They have a `grade`, a `query` whose rows stand together,
and numbers. LambdaMART has its defaults, and stops early on the same validation rows. ctrmill is told only the target.
scikit-learn measures all the scores, with gains of 2^grade - 1, over the queries that have a relevant row.
"""

import argparse
import shutil
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import ndcg_score

import ctrmill
from benchmarks.harness import SCRATCH, print_table

WORK = SCRATCH / "lists"
SPLITS = "train", "valid", "test"
PATIENCE = 50  # trees with no gain


def ndcg(rows: pd.DataFrame, scores: np.ndarray) -> float:
    lists = (own for _, own in rows.assign(score=scores).groupby("query") if own.grade.any())
    return np.mean([ndcg_score([2.0**own.grade - 1], [own.score], k=10) if len(own) > 1 else 1 for own in lists])


def ours(paths: list[Path], seed: int, settings: dict[str, str]) -> float:
    shutil.rmtree(WORK, ignore_errors=True)
    train, valid, test = paths
    done = ctrmill.run(train, valid=valid, test=test, target="grade", seed=seed, set=settings, out=WORK)
    found = ndcg(pd.read_csv(test), np.asarray(ctrmill.predict(done.fit.path, test)["score"]))
    assert abs(found - done.evaluate.tasks["grade"]["ndcg@10"]) < 1e-4, "`evaluate` disagrees with scikit-learn"
    return found


def lambdamart(paths: list[Path]) -> float:
    frames = [pd.read_csv(path) for path in paths]
    numbers = [frame.drop(columns=["grade", "query"]) for frame in frames]
    train, valid = (
        lightgbm.Dataset(own, frame.grade, group=frame.groupby("query", sort=False).size())
        for own, frame in zip(numbers[:2], frames, strict=False)
    )
    settings, stopping = (
        {"objective": "lambdarank", "eval_at": 10, "verbose": -1},
        lightgbm.early_stopping(PATIENCE, verbose=False),
    )
    model = lightgbm.train(settings, train, 2000, valid_sets=[valid], callbacks=[stopping])
    return ndcg(frames[2], model.predict(numbers[2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, nargs="+", help="a folder for each set, or for each fold of one")
    parser.add_argument("--seed", type=int, default=0)
    flags, found = parser.parse_args(), {}
    for folder in flags.sets:
        paths = [folder / f"{split}.csv" for split in SPLITS]
        found[folder.name] = *(ours(paths, flags.seed, own) for own in ({}, {"loss": "listwise"})), lambdamart(paths)
        print(folder.name, found[folder.name], file=sys.stderr, flush=True)
    found["mean"] = np.mean([*found.values()], 0)
    rows = ([name, *(f"{each:.4f}" for each in own)] for name, own in found.items())
    print_table("Test NDCG@10", ("set", "no settings", 'loss = "listwise"', "LambdaMART"), rows)


if __name__ == "__main__":
    main()
