"""An export's latency for one user and many candidates, and its size with rounded tables. The data is generated."""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf

import ctrmill
from benchmarks.harness import SCRATCH, print_table

ITEMS, HISTORY, CANDIDATES, ROWS = 100_000, 50, 500, 20_000
USER, ITEM = ["user", "city", "device"], ["item", "brand", "shop"]
RECIPE = {
    "labels": ["click"],
    "min_count": 1,
    "numbers": [{"fields": ["price"]}],
    "categories": [{"fields": USER + ITEM}],
    "lists": [{"fields": ["history"], "shares": "item"}],
}


def rows(count: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(count)
    found = {name: random.integers(ITEMS if name in ("user", "item") else 100, size=count) for name in USER + ITEM}
    history = ["|".join(map(str, items)) for items in random.integers(ITEMS, size=(count, HISTORY))]
    texts = {name: values.astype(str) for name, values in found.items()}
    return texts | {"price": random.lognormal(size=count), "history": np.array(history)}


def milliseconds(signature, requests: list[dict[str, tf.Tensor]], calls: int) -> np.ndarray:
    """[requests, calls]. The requests take turns, so that a noisy moment slows them alike."""
    found = np.empty((len(requests), calls + 20))
    for call in range(calls + 20):
        for at, request in enumerate(requests):
            start = time.perf_counter()
            signature(**request)["score"].numpy()
            found[at, call] = 1000 * (time.perf_counter() - start)
    return found[:, 20:]


def latency(data: str, folder: Path, calls: int) -> None:
    candidates, table = rows(CANDIDATES), []
    shared = candidates | {name: candidates[name][:1] for name in (*USER, "history")}
    repeated = {name: np.resize(values, CANDIDATES) for name, values in shared.items()}
    requests = [{name: tf.constant(values) for name, values in each.items()} for each in (repeated, shared)]
    for model in ("deepfm", "din"):
        run = ctrmill.fit(data, out=folder / model, model=model, max_steps=2).path
        loaded = tf.saved_model.load(ctrmill.export(run, out=folder / f"{model}-export").path)
        times = np.percentile(milliseconds(loaded.signatures["serving_default"], requests, calls), [50, 99], axis=1)
        table.append((model, *(f"{p50:.2f}, {p99:.2f}" for p50, p99 in times.T), f"{times[0, 0] / times[0, 1]:.1f}"))
    title = (
        f"One user with {HISTORY} items of history, and {CANDIDATES} candidates: p50 and p99 of {calls} calls, in ms"
    )
    print_table(title, ("model", "user sent with each candidate", "user sent once", "times as fast"), table)


def sizes(data: str, folder: Path) -> None:
    table = []
    for dim in (16, 64):
        run = ctrmill.fit(data, out=folder / f"dim-{dim}", model="deepfm", set={"embedding_dim": dim}, max_steps=2).path
        found = [ctrmill.export(run, out=folder / "sizes", quantize=kind).bytes for kind in (None, "float16", "int8")]
        table.append((dim, *(f"{size / 1e6:.1f}" for size in found), f"{found[0] / found[2]:.1f}"))
    header = ("embedding_dim", "float32", "float16", "int8", "times smaller")
    print_table("A whole DeepFM export with its vocabulary, in MB", header, table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=500)
    flags, folder = parser.parse_args(), SCRATCH / "serving"
    shutil.rmtree(folder, ignore_errors=True)
    log = pa.table(rows(ROWS) | {"click": np.arange(ROWS) % 2})
    data = ctrmill.prepare(log, recipe=RECIPE, out=folder / "data").path
    latency(data, folder, flags.calls)
    sizes(data, folder)
