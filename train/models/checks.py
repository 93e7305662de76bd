"""Refuses, by name, a layer whose results would depend on the towers or the batch, or be lost from a checkpoint."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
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
from ctrmill.train.tasks.label import Label
from ctrmill.train.tasks.ranked import RankedKind

_FEWER_ROWS = 3
_RESERVED = "forward arrays row_losses sampled_logits corrects read_counts check_rows named_weights trainable_names"

Call = tuple[str, Any, Any]  # a layer's name, the layer, and its first output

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


def _training(rows: int | tf.Tensor, trained: Iterable[Any] = ()) -> context.Pass:
    """Make a training pass. With no `trained` weights, batch normalisation is frozen, so rows are independent."""
    keys = hashing.row_keys(tf.range(rows), tf.constant(0), 0)
    return context.Pass(training=True, trained=frozenset(map(id, trained)), keys=keys, present=tf.ones([rows]))


def require_interface(model: Model) -> None:
    """Refuse a model that redefines a name which the trainer uses."""
    for name in _RESERVED.split():
        if name in vars(model) or getattr(type(model), name) is not getattr(Model, name):
            advice = "Compute the logits in `call`" if name == "forward" else "Choose another name"
            raise UsageError(f"{type(model).__name__} redefines `{name}`, which the trainer uses. {advice}.")


def require_tasks(model: Model) -> None:
    """Refuse tasks that the data, its sampling or the setting `monitor` does not suit."""
    if not model.tasks:
        raise UsageError("A model needs at least one task.")
    main, fields, monitor = model.task_kinds[0], model.fields, model.settings.monitor
    # The presets name a label's metrics, so with any other kind those stand for its own first metric.
    if monitor not in (metric.key for metric in (*main.metrics, *Label.metrics) if metric.sign):
        own = " or ".join(metric.key for metric in main.metrics if metric.sign)
        raise UsageError(f"monitor is {monitor}, but '{main.task.name}' is a {main.noun}. Use {own}.")
    if model.is_listwise and not any(isinstance(kind, RankedKind) for kind in model.task_kinds):
        raise UsageError(
            'loss = "listwise" needs a 0/1 label or a target whose rows are in groups. Put group = "COLUMN" at the top '
            "of the recipe, and prepare the logs again."
        )
    for task in model.tasks:
        if fields.negative_rate < 1 and not model.corrects(task):
            raise UsageError(
                f"Negatives of '{fields.labels[0]}' were sampled, so scores for '{task.labels[0]}' could not be "
                "corrected. Prepare with that label first, or with no sampling."
            )


def require_logits(model: Model, logits: tf.Tensor) -> None:
    if tuple(logits.shape) != (probe.ROWS, columns := model.logits_count):
        shapes = f"{list(logits.shape)} for {probe.ROWS} rows, and not [{probe.ROWS}, {columns}]"
        _refuse(model, "", model, f"gives logits of shape {shapes}. Give `self.logits_count` columns")
    if not np.isfinite(logits).all():
        _refuse(model, "", model, "gives logits that are not finite for ordinary rows. Allow for empty lists")


def _require_weights(model: Model, twin: Model) -> None:
    """Refuse a model whose two copies share weights, or differ in names or constants. Each tower builds one."""
    theirs = set(map(id, twin.weights))
    for name, layer in reversed(list(naming.layers(model))):
        if any(id(weight) in theirs for weight in layer.weights):
            _refuse(model, name, layer, "is shared by every copy of the model. Make it in `__init__`")
        if layer.compute_dtype == "float16":
            _refuse(model, name, layer, "computes in float16, where small gradients vanish. Use dtype='mixed_bfloat16'")
        if any(weight.dtype != "float32" for weight in layer.trainable_weights):
            _refuse(model, name, layer, "has weights that are not float32. Use dtype='mixed_bfloat16'")
    if strays := sorted(model.named_weights.keys() - twin.named_weights.keys()):
        raise UsageError(f"The weight '{strays[0]}' gets another name each time it is made. Give its layer a `name`.")
    names = Counter([*(spec.name for spec in model.table_specs), *(name for name, _ in naming.weights(model))])
    if twice := [name for name, count in names.items() if count > 1]:
        raise UsageError(f"Two weights of the model are named '{twice[0]}'. Give each layer and table its own name.")
    if not model.trainable_names:
        raise UsageError("The model has no table and no weight that can learn. Keep its layers as attributes of it.")
    for name, weight in twin.named_weights.items():
        weight.assign(model.named_weights[name].value)
    if not np.allclose(probe.logits(model), probe.logits(twin), 1e-4, 1e-5):
        _refuse(model, "", model, "uses a constant that differs each time the model is made. Make it with `add_weight`")


@contextmanager
def _calls(model: Model) -> Iterator[list[Call]]:
    """Lists each call of a layer as it ends, with the layer's name and its first output. Ops get a scope by layer."""
    calls: list[Call] = []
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
    layers, specs = list(naming.layers(model)), probe.signature(probe.inputs(model))

    def forward(given: Tensors) -> tf.Tensor:
        with context.using(_training(tf.shape(given["dense"])[0])):
            return model.forward(given)

    before = {id(weight) for weight in model.weights}
    with _calls(model):
        graph = tf.function(forward, autograph=False).get_concrete_function(specs).graph
    written = graph.as_graph_def()
    nodes = [*written.node, *(node for function in written.library.function for node in function.node_def)]
    for pattern, fault in _FORBIDDEN.items():
        for node in (node for node in nodes if re.search(pattern, node.op)):
            _refuse(model, *layers[int(("0", *re.findall(r"ctrmill_layer_(\d+)", node.name))[-1])], fault)
    for name, layer in reversed(layers):
        on_weights = sum(weight.regularizer is not None for weight in layer.trainable_weights)
        if len(layer.losses) > on_weights or layer.activity_regularizer:
            _refuse(model, name, layer, "adds a loss on its outputs, which would count padding. Regularise its kernel")
    known = {id(weight.value) for weight in model.weights if id(weight) in before}
    for stray in (variable for variable in graph.variables if id(variable) not in known):
        owner = next((pair for pair in layers if any(each is stray for each in vars(pair[1]).values())), layers[0])
        fix = "Make layers in `__init__` and keep them as attributes, and make weights with `add_weight`"
        _refuse(model, *owner, f"uses '{stray.name}', which is not one of the model's weights. {fix}")


def _outputs(model: Model, given: Tensors, this: context.Pass) -> list[Call]:
    with _calls(model) as calls, context.using(this):
        model.forward(given)
    return calls


def _paired(first: list[Call], second: list[Call]) -> Iterator[tuple[str, Any, Any, Any]]:
    """Pair each layer's outputs in two passes. A layer in a loop, such as a GRU's cell, may have no pair."""
    for name, layer in {name: layer for name, layer, _ in first}.items():
        ours, theirs = ([output for own, _, output in calls if own == name] for calls in (first, second))
        if len(ours) == len(theirs) and all(hasattr(output, "numpy") for output in ours + theirs):
            yield from ((name, layer, *pair) for pair in zip(ours, theirs, strict=True))


def _close(first: Any, second: Any, slack: float) -> bool:
    """Tell whether two tensors agree within `slack`, in the part where their shapes overlap."""
    overlap = tuple(map(slice, map(min, first.shape, second.shape)))
    first, second = (np.asarray(each, np.float32)[overlap] for each in (first, second))
    return bool(np.allclose(first, second, 10 * slack, slack))


def _require_rows_apart(model: Model, slack: float) -> None:
    for training in (False, True):
        whole, fewer = (
            _outputs(model, probe.inputs(model, rows), _training(rows) if training else context.Pass())
            for rows in (probe.ROWS, _FEWER_ROWS)
        )
        for name, layer, output, part in _paired(whole, fewer):
            by_row = tuple(output.shape) == (probe.ROWS, *part.shape[1:]) and part.shape[0] == _FEWER_ROWS
            if by_row and not _close(output, part, slack):
                _refuse(model, name, layer, "makes a row's result depend on other rows. Treat each row on its own")


def _require_masks(model: Model, slack: float) -> None:
    """Refuse a model whose logits change when lists have more padding, and name the first layer that differs."""
    usual, padded = (
        _outputs(model, probe.inputs(model, padding=padding), _training(probe.ROWS, model.weights))
        for padding in (0, 5)
    )
    differing = [(name, layer) for name, layer, one, other in _paired(usual, padded) if not _close(one, other, slack)]
    if differing and differing[-1][1] is model:
        fix = "Give it the mask that `features.sequence` returns"
        _refuse(model, *differing[0], f"gives another result when a list has more padding. {fix}")


def require_sound(model: Model, twin: Model) -> None:
    """Run all the checks on a user's built model. `twin` is a second copy, whose weights they change."""
    fault = "makes new layers or weights each time. Make them in `__init__`"
    with tf.variable_creator_scope(lambda *_, **__: _refuse(model, "", model, fault)):
        calls = _outputs(twin, probe.inputs(twin), context.Pass())
    for name, layer, output in calls:
        if (stock.is_dropout(layer) or naming.is_batch_norm(layer)) and output.shape[0] != probe.ROWS:
            _refuse(model, name, layer, "is given a tensor whose first axis is not the rows. Keep that axis first")
    _require_plain_ops(twin)
    _require_weights(model, twin)
    random = np.random.default_rng(0)
    for weight in twin.trainable_weights:  # a weight that starts at zero would hide what comes before it
        weight.assign_add(random.normal(0, 0.1, weight.shape).astype(np.float32))
    slack = stock.tolerance(twin)
    _require_rows_apart(twin, slack)
    _require_masks(twin, slack)


def require_compilable(model: Model) -> None:
    """Refuse a model that XLA cannot compile, forward or back."""

    def gradients(given: Tensors) -> list[tf.Tensor]:
        with tf.GradientTape() as tape, context.using(_training(probe.ROWS)):
            logits = model.forward(given)
        found = tape.gradient(logits, [weight.value for weight in model.trainable_weights])
        return [logits, *(tf.convert_to_tensor(each) for each in found if each is not None)]

    try:
        tf.function(gradients, jit_compile=True, autograph=False).experimental_get_compiler_ir(probe.inputs(model))()
    except (ValueError, tf.errors.OpError) as error:
        _refuse(model, "", model, f"cannot be compiled. Use --set compile=false. XLA said: {str(error).strip():.300}")
