"""Saves a run's recipe and model as a SavedModel with four signatures."""

from typing import Any

import pyarrow as pa
import tensorflow as tf

from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.inference.export import inputs
from ctrmill.train.inference.export.examples import ExampleReader, candidates
from ctrmill.train.inference.export.graph import ModelGraph, input_specs
from ctrmill.train.inference.export.recipe import GraphEncoder
from ctrmill.train.inference.log_encoder import LogEncoder
from ctrmill.train.inference.scorer import blank

RAW, TEXT, EXAMPLES = "serving_default", "serving_text", "serving_examples"
CANDIDATES = "serving_candidates"


def save(folder: str, logs: LogEncoder, graph: ModelGraph, vocabulary: pa.Table) -> None:
    """Write the SavedModel. Its two halves are saved too, as `_encode` and `_score`, so that each can be checked."""
    recipe, model = logs.recipe, graph.scorer.model
    encoder, reader = GraphEncoder(recipe, logs.manifest, vocabulary, model.fields), ExampleReader(recipe)
    encode_raw = inputs.traced_once(recipe, encoder.encode)
    root = tf.train.Checkpoint(
        weights=[weight.value for weight in model.variables],  # with no trace of Keras
        tables=[variable for table in graph.tables.values() for variable in table.variables],
        vocabularies=[encoder.vocabulary, reader.names],
    )

    def score(encoded: Tensors, good: tf.Tensor) -> Tensors:
        return {name: tf.where(good, each, blank(each)) for name, each in root._score(encoded).items()}

    def encode(*given: tf.Tensor) -> Any:
        return encode_raw(inputs.from_columns(recipe, given))

    def score_lists(lists: tf.Tensor) -> Tensors:
        """Score one list of candidates a request. TensorFlow Serving's batching needs one row in and out for each."""
        rows = candidates(lists)
        return {
            name: rows.with_values(each).to_tensor(blank(each)) for name, each in from_examples(rows.values).items()
        }

    from_examples = tf.function(
        lambda examples: score(*encode_raw(reader.read(examples))),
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
