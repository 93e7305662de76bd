"""Times training steps, ours or Keras's, in a process of their own, on generated parts that are read from disk."""

import json
import sys
import time
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np

from benchmarks.harness import SCRATCH, measure
from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.schema import Schema
from ctrmill.formats.records import parts
from ctrmill.formats.store.manifest import Manifest, Split
from ctrmill.formats.store.versions import MANIFEST, Version, commit
from ctrmill.train.engine import runtime

SCHEMA = Schema(labels=("label",), dense=tuple(f"I{n}" for n in range(13)), sparse=tuple(f"C{n}" for n in range(26)))
PARTS, PART_ROWS = 4, 250_000


@dataclass(frozen=True)
class Case:
    ids: int
    steps: int
    settings: dict = field(default_factory=dict)
    engine: str = "ours"
    towers: int = 1
    shard: bool = False

    def run(self) -> dict:
        """`milliseconds` a step, the process's `peak_bytes`, and whatever else the engine reports."""
        dataset(self.ids)
        usage = measure([sys.executable, "-m", "benchmarks.steps", json.dumps(asdict(self))])
        return json.loads(usage.output) | {"peak_bytes": usage.peak_bytes}


def dataset(ids: int) -> Version:
    """Criteo-shaped rows. Fields' sizes are spread evenly in log, and each field follows Zipf's law."""
    root, name = SCRATCH.absolute() / "steps", f"{ids:016x}"
    if (root / name / MANIFEST).exists():
        return Version.at(str(root / name))
    shares = np.geomspace(4, ids, 26)
    sizes = np.maximum(shares * (ids - 26 * 3) // shares.sum(), 3).astype(np.int64)
    random, written = np.random.default_rng(0), []
    for index in range(PARTS):
        sparse = (sizes ** random.random((PART_ROWS, 26))).astype(np.int64) - 1 + np.cumsum(sizes) - sizes
        dense = random.random((PART_ROWS, 13), np.float32)
        batch = Batch((random.random((PART_ROWS, 1)) < dense[:, :1] / 2).astype(np.int32), dense, sparse)
        part = parts.part_name("train", index, SCHEMA, "tfrecord")
        written.append(parts.write_part(str(root / name), part, [batch], SCHEMA, "tfrecord"))
    splits = {"train": Split(tuple(written)), "valid": Split(), "test": Split()}
    return commit(str(root), Manifest(id=name, format="tfrecord", schema=SCHEMA, ids=ids, encoding=name, splits=splits))


def ours(case: Case) -> dict:
    import tensorflow as tf

    from ctrmill.train import models
    from ctrmill.train.data import feed
    from ctrmill.train.data.shape import Shape
    from ctrmill.train.engine.loop import Loop
    from ctrmill.train.engine.network import Network
    from ctrmill.train.engine.towers import Towers

    version, towers = dataset(case.ids), Towers(case.towers)
    settings = models.check_settings({"architecture": "deepfm"} | case.settings)
    network = Network(partial(models.build, settings, Shape.of(version.manifest)), towers, shard=case.shard)
    network.randomise()
    loop = Loop(network, feed.sources([version], "train"), max_steps=case.steps + 1)
    loop.run()
    first = [variable for table in network.tables.values() for variable in table.variables[0].values()]
    on_gpu = "GPU" in towers.devices[0]
    return {
        "milliseconds": 1000 * loop.total.seconds / loop.total.steps,
        "waiting": loop.total.waiting / loop.total.seconds,
        "table_bytes": sum(variable.shape.num_elements() * variable.dtype.size for variable in first),
        "gpu_bytes": tf.config.experimental.get_memory_info("GPU:0")["peak"] if on_gpu else None,
    }


def keras_adam(case: Case) -> dict:
    """The same DeepFM as it is usually written: Embedding layers, `model.fit`, and `tf.data` with batched parsing."""
    import keras
    import tensorflow as tf
    from keras import layers, ops

    width, batch_size = case.settings["width"], case.settings["batch_size"]

    class Numeric(layers.Layer):
        def __init__(self, width):
            super().__init__()
            self.vectors = self.add_weight(shape=(13, width), initializer="random_uniform")

        def call(self, numbers):
            return numbers[:, :, None] * self.vectors

    dense, sparse = keras.Input((13,)), keras.Input((26,), dtype="int64")
    first, vectors = (
        ops.concatenate([Numeric(k)(dense), layers.Embedding(case.ids, k)(sparse)], 1) for k in (1, width)
    )
    second = 0.5 * (ops.square(ops.sum(vectors, 1)) - ops.sum(ops.square(vectors), 1))
    deep = layers.Flatten()(vectors)
    for units in case.settings["hidden"]:
        deep = layers.Dense(units, "relu")(deep)
    model = keras.Model([dense, sparse], layers.Dense(1)(ops.concatenate([layers.Flatten()(first), second, deep], 1)))
    model.compile(keras.optimizers.Adam(), keras.losses.BinaryCrossentropy(from_logits=True))

    def parse(records):
        kinds = {"label": (1, tf.int64), "dense": (13, tf.float32), "sparse": (26, tf.int64)}
        found = tf.io.parse_example(
            records, {name: tf.io.FixedLenFeature([n], kind) for name, (n, kind) in kinds.items()}
        )
        return (found["dense"], found["sparse"]), found["label"]

    version, ends = dataset(case.ids), []
    records = tf.data.TFRecordDataset([f"{version.path}/{part.path}" for part in version.parts]).repeat()
    batches = records.batch(batch_size, drop_remainder=True).map(parse, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter()))
    model.fit(batches, steps_per_epoch=case.steps + 2, callbacks=[clock], shuffle=False, verbose=0)
    return {"milliseconds": 1000 * (ends[-1] - ends[1]) / case.steps}


def products(case: Case) -> dict:
    """The hidden layers' matrix products alone: for each, one forward and two back."""
    import tensorflow as tf

    sizes, rows = [39 * case.settings["width"], *case.settings["hidden"]], case.settings["batch_size"]
    values = [tf.random.normal((rows, size)) for size in sizes]
    kernels = [tf.random.normal((sizes[index], sizes[index + 1])) for index in range(len(sizes) - 1)]

    @tf.function
    def multiply(values, kernels):
        return [
            (x @ kernel, tf.matmul(x, y, transpose_a=True), tf.matmul(y, kernel, transpose_b=True))
            for x, y, kernel in zip(values, values[1:], kernels, strict=False)
        ]

    ends = []
    for _ in range(case.steps + 2):
        multiply(values, kernels)[-1][-1][0, 0].numpy()
        ends.append(time.perf_counter())
    return {"milliseconds": 1000 * (ends[-1] - ends[1]) / case.steps}


if __name__ == "__main__":
    runtime.start()
    given = Case(**json.loads(sys.argv[1]))
    print(json.dumps({"ours": ours, "keras": keras_adam, "products": products}[given.engine](given)))
