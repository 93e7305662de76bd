"""Test AUC of `ctrmill run` with no settings, beside untuned LightGBM and CatBoost, on public sets.

Each set is a folder of CSV files with a 0/1 column `label`. With train.csv, valid.csv and test.csv, it is run once for
each seed. With all.csv alone it is cross-validated: each of five folds tests once, and has a seed of its own.
The trees stop early on the same validation rows. They take as categories the text columns, and those that the set's
categories.txt names. ctrmill is told only the label.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.harness import SCRATCH, measure, print_table

WORK = SCRATCH / "defaults"
SPLITS = "train", "valid", "test"
FOLDS = 5
PATIENCE = 50  # trees with no gain


def trials(folder: Path, seeds: int) -> Iterator[tuple[int, list[Path]]]:
    """Each seed, with its three files."""
    if not (folder / "all.csv").exists():
        yield from ((seed, [folder / f"{split}.csv" for split in SPLITS]) for seed in range(seeds))
        return
    rows = pd.read_csv(folder / "all.csv", dtype=str, keep_default_na=False)
    tenth = np.random.default_rng(0).permutation(len(rows)) % (2 * FOLDS)
    for fold in range(FOLDS):
        test, valid = tenth // 2 == fold, tenth == (2 * fold + 2) % (2 * FOLDS)
        paths = [WORK / f"{split}.csv" for split in SPLITS]
        for path, chosen in zip(paths, (~test & ~valid, valid, test), strict=True):
            rows[chosen].to_csv(path, index=False)
        yield fold, paths


def ours(paths: list[Path], seed: int) -> dict[str, float]:
    shutil.rmtree(WORK / "out", ignore_errors=True)
    train, valid, test = paths
    flags = "--valid", valid, "--test", test, "--label", "label", "--seed", seed, "--out", WORK / "out", "--json"
    usage = measure([Path(sys.executable).with_name("ctrmill"), "run", train, *flags])
    found = json.loads(usage.output)
    measured = found["evaluate"]
    rows = found["prepare"]["rows"]["train"]
    return {"auc": measured["auc"], "calibration": measured["calibration"], "seconds": usage.seconds, "rows": rows}


def trees(peer: str, paths: list[Path], categories: list[str], seed: int) -> float:
    """The peer's test AUC."""
    frames = [pd.read_csv(path, dtype=dict.fromkeys(categories, str), low_memory=False) for path in paths]
    labels = [frame.pop("label") for frame in frames]
    coded = [name for name, column in frames[0].items() if not pd.api.types.is_numeric_dtype(column)]
    frames = [frame.astype(dict.fromkeys(coded, object)).fillna(dict.fromkeys(coded, "")) for frame in frames]
    if peer == "CatBoost":
        from catboost import CatBoostClassifier

        model = CatBoostClassifier(early_stopping_rounds=PATIENCE, random_seed=seed, allow_writing_files=False)
        model.fit(frames[0], labels[0], coded, eval_set=(frames[1], labels[1]), verbose=False)
        return roc_auc_score(labels[2], model.predict_proba(frames[2])[:, 1])
    import lightgbm

    for name in coded:
        known = pd.Index(frames[0][name].unique())
        for frame in frames:
            frame[name] = pd.Categorical.from_codes(known.get_indexer(frame[name]), known)
    train, valid = (lightgbm.Dataset(frame, label) for frame, label in zip(frames[:2], labels, strict=False))
    stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
    settings = {"objective": "binary", "seed": seed, "verbose": -1}
    model = lightgbm.train(settings, train, 2000, valid_sets=[valid], callbacks=[stopping])
    return roc_auc_score(labels[2], model.predict(frames[2]))


def compare(folder: Path, seeds: int, catboost_seeds: int) -> tuple[float, list[str]]:
    """The gain over LightGBM, and the set's row of the table."""
    named = folder / "categories.txt"
    categories, runs, peers = named.read_text().split() if named.exists() else [], [], {"LightGBM": [], "CatBoost": []}
    for seed, paths in trials(folder, seeds):
        runs.append(ours(paths, seed))
        peers["LightGBM"].append(trees("LightGBM", paths, categories, seed))
        if seed < catboost_seeds or (folder / "all.csv").exists():
            peers["CatBoost"].append(trees("CatBoost", paths, categories, seed))
        print(folder.name, seed, runs[-1], peers, file=sys.stderr, flush=True)
    auc, calibration, rows = (mean(run[key] for run in runs) for key in ("auc", "calibration", "rows"))
    gain, seconds = auc - mean(peers["LightGBM"]), max(run["seconds"] for run in runs)
    theirs = [f"{mean(found):.4f}" if found else "" for found in peers.values()]
    cells = f"{rows:,.0f}", f"{auc:.4f}", *theirs, f"{gain:+.4f}", f"{calibration:.3f}", f"{seconds:.0f}"
    return gain, [folder.name, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", type=Path, help="a folder that holds a folder for each set")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--catboost-seeds", type=int, default=3, help="it takes longer than the other two together")
    flags = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    found = [compare(folder, flags.seeds, flags.catboost_seeds) for folder in sorted(flags.sets.iterdir())]
    rows = [*(row for _, row in found), ["mean", *[""] * 4, f"{mean(gain for gain, _ in found):+.4f}", "", ""]]
    header = "set", "training rows", "ctrmill", "LightGBM", "CatBoost", "over LightGBM", "calibration", "most seconds"
    print_table("Test AUC with no settings", header, rows)


if __name__ == "__main__":
    main()
