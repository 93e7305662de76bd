"""Saves a run's recipe and model as a SavedModel with four signatures."""

import numpy as np
import pyarrow as pa
import tensorflow as tf

from ctrmill.train.data.fields import Fields
from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.inference.export import inputs
from ctrmill.train.inference.export.examples import ExampleReader, candidates
from ctrmill.train.inference.export.graph import PADDING, ModelGraph, input_specs
from ctrmill.train.inference.export.recipe import GraphEncoder
from ctrmill.train.inference.log_encoder import LogEncoder
from ctrmill.train.inference.scorer import blank

RAW, TEXT, EXAMPLES = "serving_default", "serving_text", "serving_examples"
CANDIDATES = "serving_candidates"


def _encode(encoder: GraphEncoder, fields: Fields, raw: inputs.Raw) -> tuple[Tensors, tf.Tensor]:
    """Give the graph's inputs, and a mask of the rows to score: those with no bad value in a column of ids."""
    encoded = encoder.encode(raw)
    good = tf.reduce_all(encoded.sparse >= 0, 1)
    firsts = np.array([fields.ranges[name][0][0] for name in fields.kept(fields.schema.sparse)], np.int64)
    found = {
        "dense": encoded.dense,
        "vectors": tf.concat([encoded.dense[:, :0], *encoded.vectors], 1),
        "sparse": tf.maximum(encoded.sparse, firsts),
    }
    for at, name in enumerate(fields.lists):
        found[f"list_{at}"] = encoded.lists[name].to_tensor(PADDING)
        good &= tf.reduce_min(encoded.lists[name].to_tensor(0), 1) >= 0
    return {name: tf.ensure_shape(found[name], spec.shape) for name, spec in input_specs(fields).items()}, good


def save(folder: str, logs: LogEncoder, graph: ModelGraph, vocabulary: pa.Table) -> None:
    """Write the SavedModel. Its two halves are saved too, as `_encode` and `_score`, so that each can be checked."""
    recipe, model = logs.recipe, graph.scorer.model
    encoder, reader = GraphEncoder(recipe, logs.manifest, vocabulary, model.fields), ExampleReader(recipe)
    root = tf.train.Checkpoint(
        weights=[weight.value for weight in model.variables],  # with no trace of Keras
        tables=[variable for table in graph.tables.values() for variable in table.variables],
        vocabularies=[encoder.vocabulary, reader.names],
    )

    def score(encoded: Tensors, good: tf.Tensor) -> Tensors:
        return {name: tf.where(good, each, blank(each)) for name, each in root._score(encoded).items()}

    def encode(*given: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        return _encode(encoder, model.fields, inputs.from_columns(recipe, given))

    def score_lists(lists: tf.Tensor) -> Tensors:
        """Score one list of candidates a request. TensorFlow Serving's batching needs one row in and out for each."""
        rows = candidates(lists)
        return {
            name: rows.with_values(each).to_tensor(blank(each)) for name, each in from_examples(rows.values).items()
        }

    from_examples = tf.function(
        lambda examples: score(*_encode(encoder, model.fields, reader.read(examples))),
        [tf.TensorSpec([None], tf.string, "examples")],
        autograph=False,
    )
    raw = inputs.specs(recipe, tf.float64)
    root._score = tf.function(lambda encoded: graph(encoded), [input_specs(model.fields)], autograph=False)
    root._encode = tf.function(encode, raw, autograph=False)
    signatures = {
        RAW: tf.function(lambda *given: score(*root._encode(*given)), raw, autograph=False),
        TEXT: tf.function(lambda *given: score(*encode(*given)), inputs.specs(recipe, tf.string), autograph=False),
        EXAMPLES: from_examples,
        CANDIDATES: tf.function(score_lists, [tf.TensorSpec([None], tf.string, "lists")], autograph=False),
    }
    options = tf.saved_model.SaveOptions(namespace_whitelist=[], experimental_custom_gradients=False)
    tf.saved_model.save(root, folder, signatures, options)
