"""The base class of click models, ours and users': named features in, and one logit for each task out."""

import inspect
import math
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import ClassVar, get_args

import keras
import numpy as np
import tensorflow as tf

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.embeddings.tables import Arrays, TableSpec, Tensors
from ctrmill.train.layers import context
from ctrmill.train.layers.dense import Owners, add_field_weight
from ctrmill.train.layers.features import Features, Section
from ctrmill.train.models.base import BaseModel
from ctrmill.train.models.inputs import InputLayout
from ctrmill.train.models.settings import MAX_DIM, MAX_INIT_RANGE, ClickSettings, ModelSettings
from ctrmill.train.settings import Precision, TableDevice
from ctrmill.train.tasks.task import Task, choices, outcomes, scales


class Model(BaseModel):
    """A Keras layer from a batch's `Features` to logits, [B, T], with one column for each of `self.tasks`.

    In `__init__`, call `add_table` and make your layers. In `call`, apply them. There is one task to begin with: the
    `label` setting, or else the data's first label or target. A label's loss is its binary cross-entropy. A target's
    column is in spreads from its mean, and is turned into the target's own units for you.

    Logits are on the scale of the unsampled logs. Where negatives were sampled only the loss is shifted, so the scores
    need no correction.
    """

    SETTINGS: ClassVar[type[ClickSettings]] = ModelSettings
    settings: ClickSettings

    def __init__(self, settings: ClickSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        if not (known := fields.labels + fields.targets):
            raise UsageError(f"{settings.architecture} needs a label or a target, and this dataset has none.")
        if settings.label not in (None, *known):
            raise UsageError(f"There is no label '{settings.label}'. {choices(fields)}")
        if isinstance(settings.target_loss, dict) and (strays := settings.target_loss.keys() - fields.targets):
            raise UsageError(f"target_loss names '{strays.pop()}', which is no target. {choices(fields)}")
        self.input_layout = InputLayout(fields)
        self.tasks = (Task(settings.label or known[0]),)

    def add_table(
        self,
        name: str = "embeddings",
        dim: int | None = None,
        fields: Sequence[str] | None = None,
        *,
        init_range: float | None = None,
        dtype: Precision | None = None,
        device: TableDevice | None = None,
        project: bool = True,
    ) -> tuple[str, ...]:
        """Add an embedding table, with a row for each id of some categorical `fields`: by default, all of them.

        The other arguments default to the settings `embedding_dim`, `init_range`, `table_dtype` and `table_device`.
        With no `dim`, the settings may give fields widths of their own. A learned matrix then maps each such field to
        `embedding_dim`, unless `project` is False. Returns the fields in the order of `Features.stacked`.
        """
        settings, layout, known = self.settings, self.input_layout, self.fields.categorical
        dims = settings.dims(self.fields) if dim is None and isinstance(settings, ModelSettings) else {}
        dim = getattr(settings, "embedding_dim", 1) if dim is None else dim
        init_range = getattr(settings, "init_range", 0.0) if init_range is None else init_range
        dtype, device = dtype or settings.table_dtype, device or settings.table_device
        names = known if fields is None else (fields,) if isinstance(fields, str) else tuple(fields)
        for holds, rule in (
            (
                re.fullmatch(r"[A-Za-z]\w{0,99}", name, re.ASCII),
                "a name is letters, digits and _, and starts with a letter",
            ),
            (name not in layout.tables, "another table has that name"),
            (1 <= dim <= MAX_DIM, f"dim must be from 1 to {MAX_DIM}, not {dim}"),
            (0 <= init_range <= MAX_INIT_RANGE, f"init_range must be from 0 to {MAX_INIT_RANGE}, not {init_range}"),
            (dtype in get_args(Precision), f"dtype must be 'float32' or 'bfloat16', not {dtype!r}"),
            (device in get_args(TableDevice), f"device must be 'tower' or 'cpu', not {device!r}"),
            (len(set(names)) == len(names), "a field is named twice"),
            (set(names) <= set(known), f"its fields must be among {', '.join(known)}, not {set(names) - set(known)}"),
        ):
            if not holds:
                raise UsageError(f"Cannot add table '{name}': {rule}.")
        sections = []
        for width in sorted({dims.get(field, dim) for field in names}) or [dim]:
            own = tuple(field for field in names if dims.get(field, dim) == width)
            arrays, stored = layout.arrays_for(own), name if width == dim else f"{name}.dim{width}"
            own = tuple(field for array in arrays for field in layout.id_arrays[array])
            spec = TableSpec(stored, self.fields.id_ranges(own), int(width), arrays, init_range, dtype, device, own)
            if project and width != dim:
                start = keras.initializers.RandomNormal(0, width**-0.5)  # keeps the size of an embedding's entries
                sections.append(Section(spec, add_field_weight(self, f"{stored}.projection", [own, width, dim], start)))
            else:
                sections.append(Section(spec))
        layout.tables[name] = tuple(sections)
        return tuple(field for section in sections for field in section.spec.fields)

    def add_inputs(self, fields: Sequence[str] | None = None) -> Owners:
        """For layers that take `[features.dense, features.concatenated()]`: add their table, in which each field keeps
        its own width. Returns the field of each input column.
        """
        self.add_table("vectors", fields=fields, project=False)
        return self.input_layout.dense_columns + self.input_layout.columns("vectors")

    def call(self, features: Features) -> tf.Tensor:
        """The logits: [B, T], or [B] for one task. As in any Keras layer, it may also take `training`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `call(self, features)`")

    @property
    def prior_logits(self) -> list[float]:
        """For each task, the logit of its label's rate, or 0 for a target. An output that starts here is calibrated."""

        def prior(task: Task) -> float:
            if task.is_target(self.fields):
                return 0.0
            label = self.fields.labels.index(task.labels[0])
            rate = self.fields.label_rates[label] if self.fields.label_rates else 0.5
            return math.log(rate / (1 - rate)) - self.fields.sampling_offset

        return [*map(prior, self.tasks)]

    @property
    def prior_logit(self) -> float:
        """The main task's."""
        return self.prior_logits[0]

    @property
    def table_specs(self) -> Sequence[TableSpec]:
        return [spec for spec in self.input_layout.specs if spec.inputs]

    def arrays(self, batch: Batch) -> Arrays:
        """The layout's arrays, with each task's `labels` and `task_weights`, [B, T]."""
        found, (means, spreads) = outcomes(self.tasks, self.fields, batch), scales(self.tasks, self.fields)
        counted = ~np.isnan(found)
        labels = np.where(counted, (found - means) / spreads, 0).astype(np.float32)
        weights = counted * np.array([task.weight for task in self.tasks], np.float32)
        return self.input_layout.arrays(batch) | {"labels": labels, "task_weights": weights}

    def forward(self, inputs: Tensors) -> tf.Tensor:
        layout, fields = self.input_layout, self.fields
        given: Mapping[str, tf.Tensor] = inputs
        if fields.rescaled and fields.numeric:  # a missing number is stored as 0, on any scale
            factors, offsets = np.array([fields.rescaled.get(name, (1, 0)) for name in fields.numeric], np.float32).T
            dense = tf.where(inputs["dense"] == 0, 0.0, inputs["dense"] * factors + offsets)
            given = ChainMap({"dense": dense}, inputs)  # no copy, since `probe` notes which inputs are read
        features = Features(given, self.fields, layout.tables, layout.id_arrays)
        keyword = list(inspect.signature(type(self).call).parameters)[1]  # Keras takes only tensors by position
        logits = tf.cast(self(**{keyword: features}, training=context.current().training), tf.float32)
        return context.note("logits", logits[:, None] if logits.shape.rank == 1 else logits)

    def corrects(self, task: Task) -> bool:
        """Whether `sampled_logits` is right for the task."""
        first = self.fields.labels[0]
        return task.given == first or (task.labels, task.given) == ((first,), None)

    def sampled_logits(self, logits: tf.Tensor) -> tf.Tensor:
        """The logits of the training rows, from which negatives of the first label may have been dropped."""
        offset = self.fields.sampling_offset
        return logits + [0.0 if task.given else offset for task in self.tasks] if offset else logits

    def row_losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        logits, labels = self.sampled_logits(logits), inputs["labels"]
        losses = tf.math.softplus(logits) - labels * logits
        if any(real := [task.is_target(self.fields) for task in self.tasks]):
            # Huber's loss is e²/2 up to an error of δ, and a straight line beyond. Squared loss has no such bound.
            errors = tf.abs(logits - labels)
            within = tf.minimum(errors, [*map(self._huber_delta, self.tasks)])
            losses = tf.where(real, within * (errors - within / 2), losses)
        return tf.reduce_sum(losses * inputs["task_weights"], 1)

    def _huber_delta(self, task: Task) -> float:
        setting = self.settings.target_loss
        loss = task.loss or (setting.get(task.labels[0]) if isinstance(setting, dict) else setting)
        return self.settings.huber_delta if loss == "huber" else math.inf
