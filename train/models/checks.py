"""Refuses, by name, a layer whose results would depend on the towers or the batch, or be lost from a checkpoint."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.embeddings import hashing
from ctrmill.train.embeddings.tables import Tensors
from ctrmill.train.layers import context, naming, stock
from ctrmill.train.models import probe
from ctrmill.train.models.click import Model

_FEWER_ROWS = 3

# By a pattern for the type of an op: what a layer that has one does, and what to do about it.
_FORBIDDEN = {
    r"Random|TruncatedNormal|Multinomial": "draws random numbers of its own, which would differ between towers and "
    "after a resume. Use keras.layers.Dropout, or leave the noise out",
    r"PyFunc": "runs Python inside the graph, which an export cannot hold. Write it in TensorFlow ops",
    r"LookupTable": "keeps a lookup table, which checkpoints do not hold. Map values to ids in the recipe",
    r"Assign\w*Variable|ResourceScatter": "changes its own state as it runs, which would differ between towers. "
    "Only keras.layers.BatchNormalization may",
    r"^Print": "prints as it runs, which can stall the towers. Use --watch",
}


def _refuse(model: Model, name: str, layer: Any, fault: str) -> NoReturn:
    subject = f"its layer '{name}' ({type(layer).__name__})" if name else "its `call`"
    raise UsageError(f"Model '{model.settings.architecture}' cannot be used: {subject} {fault}.")


def _training(rows: int) -> context.Pass:
    """With batch normalisation frozen, so that no row should affect another."""
    keys = hashing.row_keys(tf.range(rows), tf.constant(0), 0)
    return context.Pass(training=True, keys=keys, present=tf.ones([rows]))


def require_tasks(model: Model) -> None:
    fields, names = model.fields, [task.name for task in model.tasks]
    if not names or len(set(names)) < len(names):
        raise UsageError(f"A model needs at least one task, each with a name of its own, not {names}.")
    for task in model.tasks:
        if strays := {*task.labels, task.given} - {*fields.labels, None}:
            raise UsageError(
                f"Task '{task.name}' names the label '{strays.pop()}'. The labels are: {', '.join(fields.labels)}."
            )
        if fields.negative_rate < 1 and not model.corrects(task):
            raise UsageError(
                f"Negatives of '{fields.labels[0]}' were sampled, so scores for '{task.labels[0]}' could not be "
                "corrected. Prepare with that label first, or with no sampling."
            )


def require_logits(model: Model, logits: tf.Tensor) -> None:
    if tuple(logits.shape) != (probe.ROWS, len(model.tasks)):
        shapes = f"{list(logits.shape)} for {probe.ROWS} rows, and not [{probe.ROWS}, {len(model.tasks)}]"
        _refuse(model, "", model, f"gives logits of shape {shapes}. Give one column for each task")
    if not np.isfinite(logits).all():
        _refuse(model, "", model, "gives logits that are not finite for ordinary rows. Does it allow for empty lists?")


def _require_names(model: Model) -> None:
    names = Counter([*(spec.name for spec in model.tables), *(name for name, _ in naming.weights(model))])
    if twice := [name for name, count in names.items() if count > 1]:
        raise UsageError(f"Two weights of the model are named '{twice[0]}'. Give each layer and table its own name.")
    if not model.trainable_names:
        raise UsageError("The model has no table and no weight that can learn. Keep its layers as attributes of it.")


@contextmanager
def _calls(model: Model) -> Iterator[list[tuple[str, Any, Any]]]:
    """Lists each call of a layer as it ends, with the layer's name and its first output. Ops get a scope by layer."""
    calls: list[tuple[str, Any, Any]] = []
    layers = [(name, layer, vars(layer).get("call")) for name, layer in naming.layers(model)]

    def call(index: int, inner: Any, *arguments: Any, **options: Any) -> Any:
        with tf.name_scope(f"ctrmill_layer_{index}"):
            outputs = inner(*arguments, **options)
        calls.append((*layers[index][:2], tf.nest.flatten(outputs)[0]))
        return outputs

    for index, (_, layer, _) in enumerate(layers):
        object.__setattr__(layer, "call", partial(call, index, layer.call))
    try:
        yield calls
    finally:
        for _, layer, own in layers:
            vars(layer).update(call=own) if own else vars(layer).pop("call")


def _require_plain_ops(model: Model) -> None:
    layers, given, this = list(naming.layers(model)), probe.inputs(model), _training(probe.ROWS)

    def forward() -> tf.Tensor:
        with context.using(this):
            return model.forward(given)

    before = {id(weight) for weight in model.weights}
    try:
        with _calls(model):
            graph = tf.function(forward, autograph=False).get_concrete_function().graph
    except ValueError as error:
        if "tf.function only supports singleton tf.Variables" not in str(error):
            raise
        _refuse(model, "", model, "makes new layers or weights each time. Make them in `__init__`")
    written = graph.as_graph_def()
    nodes = [*written.node, *(node for function in written.library.function for node in function.node_def)]
    for pattern, fault in _FORBIDDEN.items():
        for node in (node for node in nodes if re.search(pattern, node.op)):
            _refuse(model, *layers[int(("0", *re.findall(r"ctrmill_layer_(\d+)", node.name))[-1])], fault)
    for name, layer in reversed(layers):
        if layer._losses or layer.activity_regularizer:
            _refuse(model, name, layer, "adds a loss on its outputs, which would count padding. Regularise its kernel")
    known = {id(weight.value) for weight in model.weights if id(weight) in before}
    for stray in (variable for variable in graph.variables if id(variable) not in known):
        owner = next((pair for pair in layers if any(each is stray for each in vars(pair[1]).values())), layers[0])
        fix = "Make layers in `__init__` and keep them as attributes, and make weights with `add_weight`"
        _refuse(model, *owner, f"uses '{stray.name}', which is not one of the model's weights. {fix}")


def _outputs(model: Model, given: Tensors, training: bool) -> list[tuple[str, Any, Any]]:
    with _calls(model) as calls, context.using(_training(len(given["dense"])) if training else context.Pass()):
        model.forward(given)
    return calls


def _close(first: Any, second: Any) -> bool:
    slack = 1e-4 if first.dtype == tf.float32 else 0.05
    return bool(np.allclose(tf.cast(first, tf.float32), tf.cast(second, tf.float32), 10 * slack, slack))


def _require_rows_apart(model: Model) -> None:
    for training in (False, True):
        whole = _outputs(model, probe.inputs(model), training)
        fewer = _outputs(model, probe.inputs(model, _FEWER_ROWS), training)
        for (name, layer, output), (_, _, part) in zip(whole, fewer, strict=True):
            by_row = tuple(output.shape) == (probe.ROWS, *part.shape[1:]) and part.shape[0] == _FEWER_ROWS
            if by_row and not _close(output[:_FEWER_ROWS], part):
                _refuse(model, name, layer, "makes a row's result depend on other rows. Treat each row on its own")
    padded = _outputs(model, probe.inputs(model, padding=2), True)
    for (name, layer, output), (_, _, longer) in zip(whole, padded, strict=True):
        if output.shape == longer.shape and not _close(output, longer):
            fix = "Apply the mask that `features.sequence` gives"
            _refuse(model, name, layer, f"gives another result when a list has more padding. {fix}")


def require_sound(model: Model) -> None:
    """For a user's model, once its layers are built. The built-in ones are held to this in the tests."""
    _require_names(model)
    for name, layer, output in _outputs(model, probe.inputs(model), False):
        if (stock.is_dropout(layer) or stock.is_batch_norm(layer)) and output.shape[0] != probe.ROWS:
            _refuse(model, name, layer, "is given a tensor whose first axis is not the rows. Keep that axis first")
    _require_plain_ops(model)
    _require_rows_apart(model)
