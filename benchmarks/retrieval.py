"""Accuracy and speed of the retrieval models, beside RecTools' SASRec; and of the index, beside exact search.

`accuracy` and `speed` take logs with the columns user, item and time. `index` generates its own.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import SCRATCH, measure, print_table

WORK = SCRATCH / "retrieval"
CTRMILL = Path(sys.executable).with_name("ctrmill")


def run(logs: Path, model: str, *more: object) -> tuple[dict, float]:
    flags = (
        "--recipe",
        "sequences",
        "--split-by",
        "last-events",
        "--out",
        WORK / logs.stem / model,
        "--overwrite",
        "--json",
    )
    usage = measure([CTRMILL, "run", logs, "--model", model, *flags, *more])
    return json.loads(usage.output), usage.seconds


def accuracy(flags: argparse.Namespace) -> None:
    keys, rows = ("hr@10", "ndcg@10", "coverage@10"), []
    for model in flags.models:
        found, seconds = run(flags.logs, model)
        (task,) = found["evaluate"]["tasks"].values()
        rows = rows or [["popularity", *(f"{task['popularity'][key]:.4f}" for key in keys), ""]]
        rows.append([model, *(f"{task[key]:.4f}" for key in keys), f"{seconds:.0f}"])
    print_table(
        f"{flags.logs.stem}: each user's last event", ["model", "HR@10", "NDCG@10", "coverage", "seconds"], rows
    )


def speed(flags: argparse.Namespace) -> None:
    """Both models have 2 blocks of width 64, histories of 200, and a softmax over all items."""
    ours = run(flags.logs, "sasrec", "--epochs", 2, "--set", "history=200")[0]["fit"]["rows_per_second"]
    theirs = float(measure([flags.python, "benchmarks/rectools_sasrec.py", flags.logs]).output.split()[-1])
    rows = ["ctrmill", f"{ours:,.0f}"], ["RecTools", f"{theirs:,.0f}"]
    print_table(f"SASRec on {flags.logs.stem}", ["program", "events trained on, a second"], rows)


def generate(items: int, path: Path) -> None:
    """Each user takes ten items of two topics. Every item is taken, and a topic's first ones most often."""
    random, topics = np.random.default_rng(0), items // 500
    users = np.arange(items * 3).reshape(-1, 10) // 10
    own = random.integers(topics, size=(len(users), 2))
    topic = np.take_along_axis(own, random.integers(2, size=users.shape), 1).ravel()
    taken = topic * 500 + (500 * random.random(users.size) ** 3).astype(int)
    for each in range(0, topics, 100):  # the first 500 events of a topic take each of its items once
        places = np.flatnonzero((topic >= each) & (topic < each + 100))
        places = places[np.argsort(topic[places], kind="stable")]
        ranks = np.arange(len(places)) - np.searchsorted(topic[places], topic[places])
        taken[places[ranks < 500]] = (topic[places] * 500 + ranks)[ranks < 500]
    columns = {"user": users.ravel(), "item": taken, "time": random.random(users.size), "topic": topic}
    pq.write_table(pa.table(columns), path)


def index(flags: argparse.Namespace) -> None:
    import ctrmill
    from ctrmill.train.data.events import Events, stored_events
    from ctrmill.train.retrieval import retriever
    from ctrmill.train.retrieval.best import Best
    from ctrmill.train.runs.run import Run

    WORK.mkdir(parents=True, exist_ok=True)
    generate(flags.items, WORK / "million.parquet")
    rule = {"by": "user", "order": "time", "item": "item", "item_fields": ["topic"]}
    recipe = {"categories": [{"fields": ["item", "topic"]}], "sequences": rule}
    data = ctrmill.prepare(WORK / "million.parquet", recipe=recipe, split="1,0,0", out=WORK / "store").path
    settings = {"negatives": 512, "batch_size": 4000, "history": 10}
    run = Run.open(ctrmill.fit(data, out=WORK / "million", model="two-tower", set=settings, epochs=1, resume=True).path)
    model = retriever.load(run)
    everyone = Events.gather(stored_events(run.versions()), model.catalogue).so_far()
    users, rows = everyone.take(np.arange(2000)), []
    queries = model.user_vectors(users)
    _ = model.search
    start = time.perf_counter()
    model.use_index(everyone.take(np.arange(2000, 2500)))
    building = time.perf_counter() - start
    for size, count in ((2000, 2000), (1, 200)):
        found, seconds = [], []
        for search in (model.search.exact, model.search.offer):
            best = Best(users.take(np.arange(count)), 100, model.allowed, False)
            search(np.arange(0), queries[:0], best)
            start = time.perf_counter()
            for own in np.arange(count).reshape(-1, size):
                search(own, queries[own], best)
            found, seconds = [*found, best.items], [*seconds, (time.perf_counter() - start) / count]
        recall = np.mean([np.isin(*pair) for pair in zip(*found, strict=True)])
        times = (f"{1000 * each:.3f}" for each in seconds)
        rows.append([f"{size:,}", *times, f"{seconds[0] / seconds[1]:.0f}", f"{recall:.1%}"])
    header = "users at once", "exact, ms a user", "index, ms a user", "times as fast", "of the exact best 100"
    print_table(f"{len(model.catalogue):,} generated items; the index takes {building:.0f} s to build", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["accuracy", "speed", "index"])
    parser.add_argument("logs", type=Path, nargs="?")
    parser.add_argument("models", nargs="*", default=["covisit", "two-tower", "sasrec"])
    parser.add_argument("--python", default="out/rectools/bin/python", help="of an environment with RecTools")
    parser.add_argument("--items", type=int, default=1_000_000)
    flags = parser.parse_args()
    {"accuracy": accuracy, "speed": speed, "index": index}[flags.part](flags)


if __name__ == "__main__":
    main()
