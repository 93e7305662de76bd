"""Loads a SavedModel from its files, and holds it to what `predict` gives."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ctrmill.formats.core import terminal
from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.errors import CtrmillError, UsageError
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.groups import Lists, Numbers
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.log import Log, LogFile, Reading
from ctrmill.formats.logs.rows import Verdicts, convert
from ctrmill.formats.records.parts import rebatch
from ctrmill.train.data import parts
from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.inference.export import probes
from ctrmill.train.inference.export.servable import EXAMPLES, RAW, input_names
from ctrmill.train.inference.predictor import Predictor, score_columns
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.metrics import sigmoid

TOLERANCE = 1e-5
STORED_ROWS = 2048


@dataclass(frozen=True)
class Checked:
    raw_rows: int
    stored_rows: int  # 0 if the store is gone
    difference: float  # the largest, between scores


def _encode(predictor: Predictor, raw: dict[str, list[Any]], numbers: pa.DataType) -> Batch:
    """What `predict` makes of a log that holds these columns."""
    recipe = predictor.recipe.unlabelled()
    columns = {
        name: pa.array(values, numbers if name in recipe.numeric else pa.string()) for name, values in raw.items()
    }
    log = Log(LogFile("", 0, Reading()), recipe, tuple(raw))
    return predictor.encode(Block(convert(columns, log, Verdicts(len(next(iter(raw.values())))), 0)))


def _example(row: dict[str, Any], recipe: Recipe) -> bytes:
    example = tf.train.Example()
    for name, value in row.items():
        rule = recipe.rules[name]
        if isinstance(rule, Numbers):
            example.features.feature[name].float_list.value.append(value)
        elif value:
            items = value.split(rule.separator) if isinstance(rule, Lists) else [value]
            example.features.feature[name].bytes_list.value.extend(item.encode() for item in items)
    return bytes(example.SerializeToString())


def _stored(run: Run) -> Batch | None:
    try:
        versions = run.versions()
    except UsageError:
        terminal.log.info("The run's dataset is gone, so the export is checked on raw values alone.")
        return None
    return next(rebatch(parts.read(parts.of_split(versions[-1:], "train")), STORED_ROWS), None)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise CtrmillError(f"The export failed its check, so nothing was published: {fault}. This is a bug in ctrmill.")


def _difference(predictor: Predictor, batch: Batch, scores: Tensors, rows: str) -> float:
    columns = score_columns(predictor.model.tasks)
    expected = sigmoid(predictor.logits(batch))[:, list(columns.values())]
    largest = float(np.abs(np.stack([scores[name] for name in columns], 1) - expected).max())
    _require(largest <= TOLERANCE, f"its scores for {rows} differ from those of `predict` by up to {largest:.2g}")
    return largest


def _require_arrays(found: Tensors, expected: dict[str, Any]) -> None:
    for name, array in found.items():
        slack = 2e-6 if name == "dense" else 0  # a logarithm's last bit may tip the rounding
        same = array.shape == expected[name].shape and np.allclose(array, expected[name], slack, slack)
        _require(same, f"it encodes '{name}' otherwise than `prepare` does")


def check(folder: str, run: Run, predictor: Predictor, vocabulary: pa.Table) -> Checked:
    loaded, recipe = tf.saved_model.load(folder), predictor.recipe
    raw = probes.draw(recipe, predictor.manifest.statistics, vocabulary)
    inputs = {
        name: tf.constant(raw[field], tf.float64 if field in recipe.numeric else tf.string)
        for field, name in input_names(raw).items()
    }
    batch = _encode(predictor, raw, pa.float64())
    arrays = loaded._encode(*inputs.values())
    _require_arrays(arrays, predictor.model.input_layout.arrays(batch))
    differences = [_difference(predictor, batch, loaded.signatures[RAW](**inputs), "raw values")]

    rows = zip(*raw.values(), strict=True)
    examples = tf.constant([_example(dict(zip(raw, row, strict=True)), recipe) for row in rows])
    scores = loaded.signatures[EXAMPLES](examples=examples)
    differences.append(_difference(predictor, _encode(predictor, raw, pa.float32()), scores, "Examples"))

    if stored := _stored(run):
        own = predictor.model.input_layout.arrays(stored)
        scores = loaded._score({name: tf.cast(own[name], array.dtype) for name, array in arrays.items()})
        differences.append(_difference(predictor, stored, scores, "stored rows"))
    return Checked(len(batch), len(stored or ()), max(differences))
