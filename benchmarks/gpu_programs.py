"""Writes compiled training steps as StableHLO, with some batches and the losses that they give on this CPU.

`gpu_replay.py` then checks and times them on a GPU machine that has JAX, and need not have TensorFlow. The rows are
generated.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from benchmarks.gpu_replay import table_weights
from benchmarks.steps import SCHEMA, field_sizes
from ctrmill.formats.core.columns.arrays import matrix_lists
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.train.data.events import TRAIN, Events
from ctrmill.train.data.fields import Fields
from ctrmill.train.engine import runtime

if TYPE_CHECKING:
    from ctrmill.train.engine.network import Network

STEPS = 4
LARGE = {"embedding_dim": 16, "hidden_units": [400] * 3, "batch_size": 4096}
# By name: the ids, and the settings. Where the name says so, rows also have a history of 50 items and a second label.
CASES = {
    "DeepFM, 117,581 ids × 8, 3 × 32, batch 1,024": (117_581, {"embedding_dim": 8, "hidden_units": [32] * 3}),
    "DeepFM, 1.6M ids × 16, 3 × 400, batch 4,096": (1_600_000, LARGE),
    "the same, 20M ids": (20_000_000, LARGE),
    "the same, 1.6M ids, bfloat16 tables and products": (
        1_600_000,
        LARGE | {"table_dtype": "bfloat16", "precision": "bfloat16"},
    ),
    "the same, with dropout, batch norm, L2, clipping": (
        1_600_000,
        LARGE | {"dropout": 0.2, "batch_norm": True, "table_l2": 1e-5, "clip_norm": 1.0},
    ),
    **{name: (1_600_000, LARGE | {"architecture": name}) for name in ("dcnv2", "finalmlp", "dlrm")},
    "din, with a history": (1_600_000, LARGE | {"architecture": "din"}),
    "ple, with a history": (1_600_000, LARGE | {"architecture": "ple", "hidden_units": [128]}),
    "auto, as for 45M rows": (1_600_000, {"architecture": "auto"}),
    "sasrec, 100,000 items": (100_000, {"architecture": "sasrec"}),
}


def rows(count: int, sizes: np.ndarray, history: bool, seed: int) -> Batch:
    random, starts = np.random.default_rng(seed), np.cumsum(sizes) - sizes
    sparse = (sizes ** random.random((count, 26))).astype(np.int64) - 1 + starts
    dense = random.random((count, 13), np.float32).round(1)
    items = (sizes[-1] ** random.random(count * 50)).astype(np.int64) - 1 + starts[-1]
    lists = (pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32) * 50, items),) * history
    return Batch((random.random((count, 1 + history)) < dense[:, :1] / 2).astype(np.int32), dense, sparse, lists)


def network_of(fields: Fields, values: dict) -> "Network":
    from ctrmill.train.devices.towers import Towers
    from ctrmill.train.engine.network import Network
    from ctrmill.train.models import registry

    if (name := values.get("architecture")) in ("auto", "sasrec"):
        own = registry.BUILT_IN[name].suggested(fields, 45_000_000, True) | documents.read_toml(name, "train.models")
        values = own | {"compile": True, "table_learning_rate": None}
    settings = registry.check_settings({"architecture": "deepfm", "compile": True, "learning_rate": 0.002} | values)
    return Network(partial(registry.build, settings, fields), Towers(1, "cpu"))


def retrieval_case(items: int, values: dict) -> tuple["Network", list[Batch]]:
    network = network_of(Fields(schema=Schema((), (), ("item",)), ids=items, item_fields=("item",)), values)
    random = np.random.default_rng(0)
    taken = np.append(np.arange(items), (items ** random.random(items)).astype(np.int64) - 1)
    columns = {"user": random.integers(items // 10, size=len(taken)).astype(str), "item": taken.astype(str)}
    columns |= {"time": random.random(len(taken)), "item_ids": matrix_lists(taken[:, None])}
    table = pa.table(columns | {"item_weights": matrix_lists(np.ones((len(taken), 1), np.float32))})
    (users,) = network.model.learn_from(Events.gather([(TRAIN, table)]))
    examples, size = network.model.make_examples(next(users.read()), random), network.model.batch_examples
    return network, [examples.slice(size * (step % 2), size * (step % 2 + 1)) for step in range(STEPS)]


def click_case(ids: int, values: dict, history: bool) -> tuple["Network", list[Batch]]:
    sizes = field_sizes(ids)
    ranges = {
        field: ((int(end - size), int(end)),)
        for field, size, end in zip(SCHEMA.sparse, sizes, np.cumsum(sizes), strict=True)
    }
    schema = Schema(("label", "second"), SCHEMA.dense, SCHEMA.sparse, lists=("history",)) if history else SCHEMA
    shares = {"history": SCHEMA.sparse[-1]} if history else {}
    fields = Fields(
        schema=schema, ids=ids, ranges=ranges | {own: ranges[of] for own, of in shares.items()}, shares=shares
    )
    if values.get("architecture") == "auto":
        fields = replace(fields, knots=dict.fromkeys(SCHEMA.dense, tuple(np.linspace(0, 1, 11))))
    network = network_of(fields, values)
    return network, [rows(network.settings.batch_size, sizes, history, seed % 2) for seed in range(STEPS)]


def write(name: str, path: Path) -> None:
    import tensorflow as tf

    case = retrieval_case if "sasrec" in name else partial(click_case, history="history" in name)
    network, batches = case(*CASES[name])
    settings = network.settings
    tables = {each.handle.ref(): part for table in network.tables.values() for part, each in table.variables[0].items()}
    owners = {each.handle.ref(): each for table in network.tables.values() for each in table.variables[0].values()}
    owners |= {each.handle.ref(): each for each in network.dense().values()}
    for table in network.tables.values():
        weights = table.variables[0]["weights"]
        weights.assign(tf.cast(table_weights(weights.shape), weights.dtype))

    staged = [network.stage(batch, True) for batch in batches * 2][STEPS:]  # by now, all are padded alike
    traced = network._trace("train", "replay", staged[0], (None,))
    arrays, state = {}, []
    for at, captured in enumerate(traced.captured_inputs):
        value = owners.get(captured.ref(), captured)
        part = tables.get(captured.ref())
        state.append({"shape": list(value.shape), "dtype": value.dtype.name, "table": part})
        if not part:
            arrays[f"state {at}"] = value.numpy()
    arguments = [tf.TensorSpec([5], tf.float64), *map(tf.TensorSpec.from_tensor, staged[0].tensors)]
    whole = tf.function(lambda *given: traced(*given)[0], jit_compile=True, autograph=False)
    program = whole.experimental_get_compiler_ir(*(tf.zeros(each.shape, each.dtype) for each in arguments))("stablehlo")
    losses = []
    for step, batch in enumerate(staged):
        arrays[f"scalars {step}"] = np.array(
            [*network.now, settings.learning_rate, settings.learning_rate, 1 / batch.weight]
        )
        inputs = [tensor.numpy() for tensor in batch.tensors if tensor.shape.num_elements()]  # XLA drops empty ones
        arrays |= {f"batch {step % 2} {at}": values for at, values in enumerate(inputs)}
        losses.append(float(network.step(batch).loss))
    about = {
        "name": name,
        "rows": settings.batch_size,
        "inputs": len(inputs),
        "state": state,
        "losses": losses,
    }
    np.savez_compressed(path, about=json.dumps(about), program=np.frombuffer(program.encode(), np.uint8), **arrays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="*", type=int, default=range(len(CASES)), help="their places, from 0")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    runtime.start()
    for case in flags.cases:
        write(list(CASES)[case], flags.out / f"{case:02d}.npz")
