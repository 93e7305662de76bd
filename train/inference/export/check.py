"""Loads an export from its files, and checks that it scores as `predict` does."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch, rebatch
from ctrmill.formats.core.errors import CtrmillError, UsageError
from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import Lists
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying.blocks import to_block
from ctrmill.formats.logs.reading.raw_rows import RawRows
from ctrmill.formats.store.versions import Version
from ctrmill.train.data import parts
from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.inference.export import inputs, onnx
from ctrmill.train.inference.export.graph import inputs_of
from ctrmill.train.inference.export.origin import Checked
from ctrmill.train.inference.export.servable import CANDIDATES, EXAMPLES, RAW, TEXT
from ctrmill.train.inference.log_encoder import LogEncoder
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.runs.run import Run

TOLERANCE = 1e-5
STORED_ROWS = 2048

Probes = dict[str, list[Any]]  # by column


def _encode(logs: LogEncoder, raw: Probes, numbers: pa.DataType) -> Batch:
    """Encode these columns as `predict` would from a log whose numeric fields are of the type `numbers`."""
    recipe = logs.recipe.unlabelled()
    types = {"number": pa.float64(), "vector": pa.list_(pa.float32())}
    columns = {
        name: pa.array(raw[name], numbers if _as_floats(name, recipe) else types.get(kind, pa.string()))
        for name, kind in inputs.columns(recipe).items()
    }
    return logs.encode(to_block(RawRows.of_columns(columns), recipe))


def _as_floats(name: str, recipe: Recipe) -> bool:
    """Whether an Example gets the column as floats. A time's digits would be lost that way."""
    return name in recipe.numeric and not any(name in group.fields for group in recipe.times)


def _examples(raw: Probes, recipe: Recipe) -> list[bytes]:
    examples = [tf.train.Example() for _ in next(iter(raw.values()))]
    for name, kind in inputs.columns(recipe).items():
        rule, floats = recipe.rules.get(name), _as_floats(name, recipe)
        for example, value in zip(examples, raw[name], strict=True):
            feature = example.features.feature[name]
            if floats or kind == "vector":
                feature.float_list.value.extend([value] if floats else value)
            elif isinstance(rule, Lists):
                items = (re.sub(cells.BRACKETS, "", value) if rule.brackets else value).split(rule.separator)
                feature.bytes_list.value.extend(item.encode() for item in items)
            elif value != "":
                feature.bytes_list.value.append(str(value).encode())
    return [bytes(example.SerializeToString()) for example in examples]


def requests(raw: Probes, recipe: Recipe) -> dict[str, Tensors]:
    """Spell the same raw rows as the inputs of each signature."""

    def spelled(values: list[Any], spec: tf.TensorSpec) -> tf.Tensor:
        return tf.constant(list(map(str, values)) if spec.dtype == tf.string else values, spec.dtype)

    found = {
        signature: {
            spec.name: spelled(raw[name], spec) for name, spec in zip(raw, inputs.specs(recipe, number), strict=True)
        }
        for signature, number in ((RAW, tf.float64), (TEXT, tf.string))
    }
    examples = _examples(raw, recipe)
    lists = [tf.train.BytesList(value=[each]).SerializeToString() for each in examples]  # one candidate, and no context
    return found | {EXAMPLES: {"examples": tf.constant(examples)}, CANDIDATES: {"lists": tf.constant(lists)}}


def own_versions(run: Run) -> list[Version]:
    """Give the run's dataset versions, or none if they are gone."""
    try:
        return run.versions()
    except UsageError:
        terminal.log.info("The run's dataset is gone, so the export is checked on raw values alone.")
        return []


def _stored(versions: list[Version]) -> Batch | None:
    return next(rebatch(parts.read(parts.of_split(versions[-1:], "train")), STORED_ROWS), None)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise CtrmillError(f"The export failed its check, so nothing was published: {fault}. This is a bug in ctrmill.")


def _difference(scorer: Scorer, batch: Batch, served: Tensors, rows: str) -> float:
    """Give the largest difference between `served` and `predict`'s scores. Raises if it is over the tolerance."""
    logits, largest = scorer.logits(batch), 0.0
    spreads = {name: kind.spread for kind, own in scorer.outputs_by_task(tf.constant(logits)) for name in own}
    for name, tensor in scorer.outputs(logits).items():
        if tensor.dtype.is_floating:
            expected, found = tensor.numpy().astype(np.float64), np.ravel(served[name])
            same = found.shape == expected.shape and (np.isnan(found) == np.isnan(expected)).all()
            _require(same, f"it scores other {rows}")
            errors = np.abs(found - expected) / np.maximum(spreads[name], np.abs(expected))
            largest = max(largest, float(np.nan_to_num(errors).max()))
    _require(largest <= TOLERANCE, f"its scores for {rows} differ from those of `predict` by up to {largest:.2g}")
    return largest


def _require_arrays(found: Tensors, expected: dict[str, Any]) -> None:
    for name, array in found.items():
        slack = 2e-6 if name == "dense" else 0  # a logarithm's last bit may tip the rounding
        same = array.shape == expected[name].shape and np.allclose(array, expected[name], slack, slack)
        _require(same, f"it encodes '{name}' otherwise than `prepare` does")


def check_saved_model(
    folder: str, logs: LogEncoder, scorer: Scorer, versions: list[Version], raw: Probes, asked: dict[str, Tensors]
) -> Checked:
    """Check the ids and every signature's scores, on raw and stored rows. Raises `CtrmillError`."""
    loaded, fields = tf.saved_model.load(folder), logs.fields
    batch = _encode(logs, raw, pa.float64())
    _require_arrays(loaded._encode(*asked[RAW].values())[0], inputs_of(batch, fields))
    batches = {RAW: batch, TEXT: batch} | dict.fromkeys((EXAMPLES, CANDIDATES), _encode(logs, raw, pa.float32()))
    differences = [
        _difference(scorer, rows, loaded.signatures[name](**asked[name]), f"rows in {name}")
        for name, rows in batches.items()
    ]
    if stored := _stored(versions):
        differences.append(_difference(scorer, stored, loaded._score(inputs_of(stored, fields)), "stored rows"))
    return Checked(len(batch), len(stored or ()), max(differences))


def check_onnx(folder: str, logs: LogEncoder, scorer: Scorer, versions: list[Version], raw: Probes) -> Checked:
    score, batch, stored = onnx.load(folder), _encode(logs, raw, pa.float64()), _stored(versions)
    differences = (
        _difference(scorer, rows, score(inputs_of(rows, logs.fields)), "rows in onnxruntime")
        for rows in (batch, stored)
        if rows
    )
    return Checked(len(batch), len(stored or ()), max(differences))
