"""Test AUC of the architectures, beside published figures. Every setting is in benchmarks/sets/.

A run that is already in the work folder is resumed, so a finished one is not trained again.
"""

import argparse
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ctrmill
from benchmarks.harness import SCRATCH, print_table

SETS = Path(__file__).parent / "sets"

# By set: the table's title; and for each settings file, the published test AUC of each task.
TABLES: dict[str, tuple[str, dict[str, dict[str, float]]]] = {
    "frappe": (
        "Frappe, beside BARS",
        {
            "lr": {"label": 0.9356},
            "fm": {"label": 0.9671},
            "deepfm": {"label": 0.9842},
            "dcnv2": {"label": 0.9845},
            "finalmlp": {"label": 0.9861},
        },
    ),
    "census": ("Census-Income, beside the PLE paper", {"ple": {"high_income": 0.9522, "never_married": 0.9945}}),
    "history": ("Generated histories", {"mean-pooling": {}, "din": {}}),
    "movielens": ("MovieLens-100K", {"mean-pooling": {}, "din": {}}),
}


def write_histories(path: Path, rows: int = 150_000, length: int = 50, groups: int = 100, each: int = 5) -> None:
    """Items fall in hidden groups. The label is 1 if one item of the history is another of the candidate's group."""
    random = np.random.default_rng(0)
    group, member, label = (random.integers(0, count, rows) for count in (groups, each, 2))
    others = (group[:, None] + random.integers(1, groups, (rows, length))) % groups
    history = others * each + random.integers(0, each, (rows, length))
    alike = group * each + (member + random.integers(1, each, rows)) % each
    planted = np.flatnonzero(label)
    history[planted, random.integers(0, length, len(planted))] = alike[planted]
    lists = pa.ListArray.from_arrays(np.arange(rows + 1) * length, history.ravel())
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"label": label, "item": group * each + member, "history": lists}), path)


def prepare(name: str, logs: list[Path], folder: Path) -> str:
    recipe, store = SETS / name / "recipe.toml", folder / "data"
    if name == "history":
        write_histories(generated := folder / "histories.parquet")
        return ctrmill.prepare(generated, recipe=recipe, out=store).path
    if name == "movielens":
        return ctrmill.prepare(logs, recipe=recipe, split_by="time", out=store).path
    train, valid, test = logs
    return ctrmill.prepare(train, valid=valid, test=test, recipe=recipe, out=store).path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=TABLES)
    parser.add_argument("logs", nargs="*", type=Path, help="train, valid and test; for movielens, the enriched log")
    parser.add_argument("--work", type=Path, default=SCRATCH / "models")
    parser.add_argument("--seeds", type=int, default=3)
    flags, rows = parser.parse_args(), []
    (title, models), folder = TABLES[flags.set], flags.work / flags.set
    data = prepare(flags.set, flags.logs, folder)
    for model, published in models.items():
        settings = SETS / flags.set / f"{model}.toml"
        runs = [
            ctrmill.fit(data, out=folder / f"{model}-{seed}", model=settings, seed=seed, resume=True)
            for seed in range(flags.seeds)
        ]
        tests = [ctrmill.evaluate(run.path).tasks for run in runs]
        for task in tests[0]:
            valid, test = mean(run.tasks[task].auc for run in runs), [found[task].auc for found in tests]
            name = f"`{model}`" + (f", {task}" if len(tests[0]) > 1 else "")
            beside = [f"{published[task]:.4f}", f"{mean(test) - published[task]:+.4f}"] if published else []
            rows.append((name, f"{valid:.4f}", ", ".join(f"{auc:.4f}" for auc in test), f"{mean(test):.4f}", *beside))
    header = "model", "validation AUC", "test AUC by seed", "test AUC", "published", "difference"
    print_table(f"{title}, means of {flags.seeds} seeds", header[: len(rows[0])], rows)


if __name__ == "__main__":
    main()
