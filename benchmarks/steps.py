"""Times training steps, each kind in a process of its own. Ours reads generated parts from disk as it goes."""

import json
import os
import sys
import time
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice

import numpy as np

from benchmarks.harness import SCRATCH, in_release, measure
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.records import parts
from ctrmill.formats.store.manifest import Manifest, Split
from ctrmill.formats.store.versions import MANIFEST, Version, commit
from ctrmill.train.engine import runtime

SCHEMA = Schema(labels=("label",), dense=tuple(f"I{n}" for n in range(13)), sparse=tuple(f"C{n}" for n in range(26)))
PARTS, PART_ROWS = 4, 250_000
WARM_UP = 20  # steps that are not timed; a multiple of `log_every`, so that a GPU has finished them
FBGEMM_PYTHON = os.environ.get("FBGEMM_PYTHON", "out/fbgemm/bin/python")  # `make fbgemm` installs it


@dataclass(frozen=True)
class Case:
    ids: int
    steps: int
    settings: dict = field(default_factory=dict)
    engine: str = "ours"
    towers: int = 1
    shard: bool = False
    released: bool = False  # run it in the last release's source

    def run(self) -> dict:
        """`milliseconds` a step, the process's `peak_bytes`, and whatever else the engine reports."""
        dataset(self.ids)
        program = (*(in_release() if self.released else ()), sys.executable, "-m", "benchmarks.steps")
        if self.engine == "fbgemm":
            program = (FBGEMM_PYTHON, "-m", "benchmarks.fbgemm_step")
        given = {key: value for key, value in asdict(self).items() if key != "released"}
        usage = measure([*program, json.dumps(given | {"sizes": field_sizes(self.ids).tolist()})])
        return json.loads(usage.output) | {"peak_bytes": usage.peak_bytes}


def in_turns(cases: list[Case], runs: int) -> list[dict]:
    """For each case, its run of median time. Single runs vary widely, so the cases take turns."""
    found = zip(*([case.run() for case in cases] for _ in range(runs)), strict=True)
    return [sorted(own, key=lambda run: run["milliseconds"])[runs // 2] for own in found]


def field_sizes(ids: int) -> np.ndarray:
    """Spread evenly in log."""
    shares = np.geomspace(4, ids, 26)
    return np.maximum(shares * (ids - 26 * 3) // shares.sum(), 3).astype(np.int64)


def dataset(ids: int) -> Version:
    """Criteo-shaped rows, in which each field follows Zipf's law."""
    root, name = SCRATCH.absolute() / "steps", f"{ids:016x}"
    if (root / name / MANIFEST).exists():
        return Version.at(str(root / name))
    sizes, random, written = field_sizes(ids), np.random.default_rng(0), []
    for index in range(PARTS):
        sparse = (sizes ** random.random((PART_ROWS, 26))).astype(np.int64) - 1 + np.cumsum(sizes) - sizes
        dense = random.random((PART_ROWS, 13), np.float32)
        batch = Batch((random.random((PART_ROWS, 1)) < dense[:, :1] / 2).astype(np.int32), dense, sparse)
        part = parts.part_name("train", index, SCHEMA, "tfrecord")
        written.append(parts.write_part(str(root / name), part, [batch], SCHEMA, "tfrecord"))
    splits = {"train": Split(tuple(written)), "valid": Split(), "test": Split()}
    return commit(str(root), Manifest(id=name, format="tfrecord", schema=SCHEMA, ids=ids, encoding=name, splits=splits))


def build_loop(case: Case):
    from ctrmill.train.data.fields import Fields
    from ctrmill.train.data.parts import of_split
    from ctrmill.train.devices.towers import Towers
    from ctrmill.train.engine.loop import Loop
    from ctrmill.train.engine.network import Network
    from ctrmill.train.models import registry

    settings = registry.check_settings({"architecture": "deepfm"} | case.settings)
    build = partial(registry.build, settings, Fields(schema=SCHEMA, ids=case.ids))
    network = Network(build, Towers(case.towers, cluster=True), shard=case.shard, epoch_rows=PARTS * PART_ROWS)
    return Loop(network, of_split([dataset(case.ids)], "train"), max_steps=WARM_UP + case.steps)


def ours(case: Case) -> dict:
    import tensorflow as tf

    loop, marks = build_loop(case), []
    network = loop.network
    network.randomise()
    loop.after_step = lambda total: marks.append((total.seconds, total.waiting))
    loop.run()
    seconds, waiting = np.subtract(marks[-1], marks[WARM_UP - 1])
    first = [variable for table in network.tables.values() for variable in table.variables[0].values()]
    return {
        "milliseconds": 1000 * seconds / case.steps,
        "waiting": waiting / seconds,
        "compiled": network.compiled,
        "devices": str(network.towers),
        "table_bytes": sum(variable.shape.num_elements() * variable.dtype.size for variable in first),
        "gpu_bytes": tf.config.experimental.get_memory_info("GPU:0")["peak"] if network.towers.on_gpu else None,
    }


def feed(case: Case) -> dict:
    """All but the step: reading, checking digests, shuffling, finding distinct ids, and staging tensors."""
    with closing(build_loop(case).batches()) as batches:
        ends = [time.perf_counter() for _ in islice(batches, WARM_UP + case.steps)]
    return {"milliseconds": 1000 * (ends[-1] - ends[WARM_UP - 1]) / case.steps}


def products(case: Case) -> dict:
    """The hidden layers' matrix products alone: for each, one forward and two back."""
    import tensorflow as tf

    sizes, rows = (
        [13 + 26 * case.settings["embedding_dim"], *case.settings["hidden_units"]],
        case.settings["batch_size"],
    )
    values = [tf.random.normal((rows, size)) for size in sizes]
    kernels = [tf.random.normal((sizes[index], sizes[index + 1])) for index in range(len(sizes) - 1)]

    @tf.function
    def multiply(values, kernels):
        return [
            (x @ kernel, tf.matmul(x, y, transpose_a=True), tf.matmul(y, kernel, transpose_b=True))
            for x, y, kernel in zip(values, values[1:], kernels, strict=False)
        ]

    for steps in (WARM_UP, case.steps):
        began = time.perf_counter()
        for _ in range(steps):
            last = multiply(values, kernels)
        last[-1][-1][0, 0].numpy()  # waits for a GPU
    return {"milliseconds": 1000 * (time.perf_counter() - began) / case.steps}


if __name__ == "__main__":
    runtime.start()
    given = Case(**{key: value for key, value in json.loads(sys.argv[1]).items() if key != "sizes"})
    print(json.dumps({"ours": ours, "feed": feed, "products": products}[given.engine](given)))
