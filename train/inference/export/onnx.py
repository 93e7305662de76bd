"""Saves a `ModelGraph` as an ONNX model. ONNX has no ops for a recipe's text, so it takes encoded rows."""

import logging
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.embeddings.tables import Arrays
from ctrmill.train.inference.export.graph import ModelGraph, input_specs
from ctrmill.train.inference.export.origin import GRAPHS

NAME = GRAPHS["onnx"]
OPSET = 18
MAX_BYTES = 2000 << 20  # one protobuf message holds the weights


def save(folder: str, graph: ModelGraph) -> None:
    import tf2onnx

    dense = sum(weight.value.shape.num_elements() * 4 for weight in graph.scorer.model.variables)
    if dense + sum(table.bytes for table in graph.tables.values()) > MAX_BYTES:
        raise UsageError(f"An ONNX file holds {MAX_BYTES >> 20:,} MB of weights. Add --quantize, or use a SavedModel.")
    specs, log = input_specs(graph.scorer.model.fields), logging.getLogger("tf2onnx")
    function = tf.function(lambda *given: graph(dict(zip(specs, given, strict=True))), autograph=False)
    log.setLevel(logging.CRITICAL)  # it logs the ops that it cannot convert, and goes on. `load` names them
    tf2onnx.convert.from_function(function, list(specs.values()), OPSET, output_path=str(Path(folder, NAME)))


def load(folder: str) -> Callable[[Arrays], Arrays]:
    """Open the saved model in onnxruntime, as a function of its inputs. Raises `UsageError` if it cannot run there."""
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    try:
        session = onnxruntime.InferenceSession(str(Path(folder, NAME)), providers=["CPUExecutionProvider"])
    except (state.Fail, state.InvalidGraph, state.NotImplemented) as error:
        raise UsageError(f"This model has no ONNX form, so export it as a SavedModel: {error!s:.400}") from None
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))
