"""Writes the requests that TensorFlow Serving replays as it loads a model, so that no user's request is the first."""

from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf
from google.protobuf.wrappers_pb2 import BytesValue

from ctrmill.train.embeddings.tables import Tensors

NAME = "assets.extra/tf_serving_warmup_requests"
ROWS = 8


def _field(number: int, content: bytes) -> bytes:
    """Serialise a protobuf field of text or a message. This spares a dependency on TensorFlow Serving's classes."""
    return bytes([number << 3 | 2]) + bytes(BytesValue(value=content).SerializeToString()[1:])


def write(folder: str, requests: Mapping[str, Tensors]) -> None:
    """Write a `PredictionLog` for each signature, with the first rows of its inputs."""
    Path(folder, NAME).parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(Path(folder, NAME))) as writer:
        for signature, inputs in requests.items():
            request = _field(1, _field(3, signature.encode()))  # model_spec.signature_name
            for name, values in inputs.items():
                tensor = tf.make_tensor_proto(values[:ROWS].numpy(), values.dtype).SerializeToString()
                request += _field(2, _field(1, name.encode()) + _field(2, tensor))  # an entry of `inputs`
            writer.write(_field(6, _field(1, request)))  # predict_log.request
