"""What slimming costs and gains on real Criteo logs, by each method of ranking and by chance.

    python -m benchmarks.ranking TRAIN VALID TEST [--seeds 3]

Each seed trains a model, and then removes 3 of its 13 numeric and 11 of its 26 categorical fields in each way.
"""

import argparse
import shutil
from collections import defaultdict

import numpy as np

import ctrmill
from benchmarks.harness import SCRATCH, print_table
from ctrmill.train.runs.run import Run

SHARES = (10 / 13, 15 / 26)
DRAWS = 3  # random removals a seed


def one_seed(dataset, folder, seed, settings):
    """Yields each way's name, with the figures before and after."""
    ctrmill.fit(
        dataset, out=folder / "full", model="deepfm", seed=seed, set=["patience=3", *settings], tensorboard=False
    )
    ranked = ctrmill.rank(folder / "full", seed=seed)

    from ctrmill.train.devices.towers import Towers
    from ctrmill.train.importance import slimming  # TensorFlow has been started quietly by now
    from ctrmill.train.runs.request import TrainRequest

    run, random = Run.open(folder / "full"), np.random.default_rng(seed)
    quotas = slimming.quotas(run, None, SHARES)
    orders = [(name, [found.field for found in scores]) for name, scores in ranked.methods.items()]
    orders += [("random", random.permutation(run.record.fields.names).tolist()) for _ in range(DRAWS)]
    ways = [(name, slimming.losers(order, quotas)) for name, order in orders] + [("none (fine-tuning alone)", [])]
    runs = [
        slimming.fine_tune(
            TrainRequest(versions=run.versions(), out=folder / f"slim-{index}", warm_start=run, drop=removed)
        )
        for index, (_, removed) in enumerate(ways)
    ]
    before, *afters = slimming.compare([run, *runs], run.versions(), Towers())
    for (name, _), after in zip(ways, afters, strict=True):
        yield name, before, after


def row(name, pairs):
    def gain(key):
        return f"{np.mean([getattr(after, key) / getattr(before, key) for before, after in pairs]) - 1:+.0%}"

    changes = [after.auc - before.auc for before, after in pairs]
    spread = f"{min(changes):+.4f} to {max(changes):+.4f}"
    auc = np.mean([after.auc for _, after in pairs])
    return name, f"{auc:.4f}", f"{np.mean(changes):+.4f}", spread, gain("bytes"), gain("rows_per_second")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for split in ("train", "valid", "test"):
        parser.add_argument(split, help=f"Criteo logs for the {split} split")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--min-count", type=int, default=10)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of the model")
    options = parser.parse_args()

    folder = SCRATCH / "ranking"
    shutil.rmtree(folder / "runs", ignore_errors=True)
    dataset = ctrmill.prepare(
        options.train, valid=options.valid, test=options.test, out=folder / "data", min_count=options.min_count
    )
    found = defaultdict(list)
    for seed in range(options.seeds):
        for name, before, after in one_seed(dataset.path, folder / "runs" / str(seed), seed, options.set):
            found[name].append((before, after))
    full = [before for before, _ in found["dropout"]]
    print_table(
        f"25 of 39 fields kept, over {options.seeds} seeds. With all: test AUC {np.mean([f.auc for f in full]):.4f}, "
        f"{full[0].parameters:,} parameters, {np.mean([f.rows_per_second for f in full]):,.0f} rows/s scored",
        ("removed by", "test AUC", "change", "range", "size", "rows/s"),
        [row(name, pairs) for name, pairs in found.items()],
    )


if __name__ == "__main__":
    main()
