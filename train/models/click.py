"""The base class of click models, ours and users': named features in, and one logit for each task out."""

import inspect
import re
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import ClassVar, get_args

import keras
import numpy as np
import tensorflow as tf

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.store.versions import Version
from ctrmill.train.data import whole_groups
from ctrmill.train.data.fields import Fields, IdRanges
from ctrmill.train.data.order import Share
from ctrmill.train.data.rare_ids import RareIds
from ctrmill.train.embeddings.tables import Arrays, TableSpec, Tensors
from ctrmill.train.layers import context
from ctrmill.train.layers.dense import FieldDense, Owners, add_field_weight
from ctrmill.train.layers.features import Features, Section
from ctrmill.train.models.base import BaseModel
from ctrmill.train.models.inputs import InputLayout
from ctrmill.train.models.settings import MAX_DIM, MAX_INIT_RANGE, ClickSettings, ModelSettings
from ctrmill.train.settings import Precision, TableDevice
from ctrmill.train.tasks import kinds
from ctrmill.train.tasks.ranked import RankedKind
from ctrmill.train.tasks.task import Task


class Model(BaseModel):
    """A Keras layer from a batch's `Features` to logits, [B, `logits_count`], in the order of `self.tasks`.

    In `__init__`, call `add_table` and make your layers. In `call`, apply them. There is one task to begin with: the
    `label` setting, or else the data's first label or target. A label's loss is its cross-entropy. A target's
    column is in standard deviations from its mean, and is turned into the target's own units for you.

    Logits are on the scale of the unsampled logs. Where negatives were sampled only the loss is shifted, so the scores
    need no correction.
    """

    SETTINGS: ClassVar[type[ClickSettings]] = ModelSettings
    settings: ClickSettings

    def __init__(self, settings: ClickSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        if not (known := kinds.predictable(fields)):
            others = " For users' events, give --model sasrec, two-tower or covisit." * bool(fields.schema.keys)
            raise UsageError(f"{settings.architecture} needs a label or a target, and this dataset has none.{others}")
        if settings.label not in (None, *known):
            raise UsageError(f"There is no label '{settings.label}'. {kinds.choices(fields)}")
        if isinstance(settings.target_loss, dict) and (strays := settings.target_loss.keys() - fields.targets):
            raise UsageError(f"target_loss names '{strays.pop()}', which is no target. {kinds.choices(fields)}")
        self.input_layout = InputLayout(fields)
        self._rare_ids: RareIds | None = None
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
        With the setting `number_knots`, numbers count among those fields.

        The other arguments default to the settings `embedding_dim`, `init_range`, `table_dtype` and `table_device`.
        With no `dim`, the settings may give fields widths of their own. A learned matrix then maps each such field to
        `embedding_dim`, unless `project` is False. Returns the fields in the order of `Features.stacked`.
        """
        settings, layout, known = self.settings, self.input_layout, self.fields.embedded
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
        sections, numbers = [], tuple(field for field in self.fields.numeric if field in names)
        names = tuple(field for field in names if field not in numbers)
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
        if numbers:
            sections.append(self._number_section(TableSpec(name, IdRanges(()), dim, (), init_range, fields=numbers)))
        layout.tables[name] = tuple(sections)
        return tuple(field for section in sections for field in section.spec.fields)

    def _number_section(self, spec: TableSpec) -> Section:
        """The part of a table that embeds numbers. It is small, so it is an ordinary weight, with the table's L2."""
        assert self.settings.number_knots
        axes, reach = (spec.fields, self.settings.number_knots - 1, spec.dim), spec.init_range / 2
        start = keras.initializers.RandomUniform(-reach, reach) if reach else "zeros"
        weight = add_field_weight(self, f"numeric.{spec.name}.ramps", axes, start)
        weight.regularizer = keras.regularizers.L2(self.settings.table_l2 / 2) if self.settings.table_l2 else None
        return Section(spec, ramps=weight)

    def read_counts(self, version: Version) -> None:
        if self.settings.rare_prior:
            self._rare_ids = RareIds(version, self.settings.rare_prior, self.settings.seed)

    def with_noise(self, share: Share) -> Share:
        return self._rare_ids(share) if self._rare_ids else share

    def add_inputs(self, fields: Sequence[str] | None = None) -> Owners:
        """Add the table for layers that take `[features.dense, features.concatenated()]`.

        Each field keeps its own width. Returns the field of each of those input columns.
        """
        self.add_table("vectors", fields=fields, project=False)
        return self.input_layout.dense_columns + self.input_layout.columns("vectors")

    def call(self, features: Features) -> tf.Tensor:
        """Compute the logits: [B, `logits_count`], or [B] for one. Like any Keras layer, it may take `training`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `call(self, features)`")

    def logits_layer(self, inputs: Owners, name: str = "output", task: int = 0) -> FieldDense:
        """Make the dense layer that gives one task's logits, with its bias at the best constant guess."""
        kind = self.task_kinds[task]
        return FieldDense(inputs, kind.width, kind.prior(), name)

    @property
    def logits_count(self) -> int:
        """How many columns the logits have: one for each task, but one for each class of a label of several."""
        return sum(kind.width for kind in self.task_kinds)

    @property
    def prior_logits(self) -> list[float]:
        """For each column of the logits, the best constant guess. An output whose bias starts here is calibrated."""
        return [logit for kind in self.task_kinds for logit in kind.prior()]

    @property
    def prior_logit(self) -> float:
        """The first of `prior_logits`."""
        return self.prior_logits[0]

    @property
    def table_specs(self) -> Sequence[TableSpec]:
        return [spec for spec in self.input_layout.specs if spec.inputs]

    def arrays(self, batch: Batch) -> Arrays:
        """Give the layout's arrays, with each task's `labels` and `task_weights`, [B, T].

        For a listwise loss, each row also has the number of its `group`, and each ranked task has `gains.<index>`, [B].
        """
        found = np.column_stack([(kind.truths(batch) - kind.mean) / kind.spread for kind in self.task_kinds])
        counted = ~np.isnan(found)
        labels = np.where(counted, found, 0).astype(np.float32)
        weights = counted * np.array([task.weight for task in self.tasks], np.float32)
        arrays = self.input_layout.arrays(batch) | {"labels": labels, "task_weights": weights}
        if ranked := self._listwise_tasks:
            arrays["group"] = groups = whole_groups.numbers(batch)
            for at, kind in ranked.items():
                arrays[f"gains.{at}"] = kind.list_gains(kind.truths(batch), groups).astype(np.float32)
        return arrays

    @property
    def _listwise_tasks(self) -> dict[int, RankedKind]:
        bound = enumerate(self.task_kinds if self.is_listwise else ())
        return {at: kind for at, kind in bound if isinstance(kind, RankedKind)}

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
        """Tell whether `sampled_logits` can correct this task for sampled negatives."""
        first = self.fields.labels[0]
        return task.given == first or (task.labels, task.given) == ((first,), None)

    def sampled_logits(self, logits: tf.Tensor) -> tf.Tensor:
        """Shift the logits to the scale of the training rows, where negatives of the first label were dropped."""
        offset = self.fields.sampling_offset
        offsets = [0.0 if kind.task.given else offset for kind in self.task_kinds for _ in range(kind.width)]
        return logits + offsets if offset else logits

    def row_losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        bound, logits, labels = self.task_kinds, self.sampled_logits(logits), inputs["labels"]
        own_logits = tf.split(logits, [kind.width for kind in bound], 1) if bound[1:] else [logits]
        pieces = zip(bound, tf.split(labels, len(bound), 1) if bound[1:] else [labels], own_logits, strict=True)
        losses = tf.concat([kind.loss(truths, own, self.settings) for kind, truths, own in pieces], 1)
        total = tf.reduce_sum(losses * inputs["task_weights"], 1)
        for at, kind in self._listwise_tasks.items():
            own = inputs["task_weights"][:, at]
            total += own * kind.list_loss(
                inputs[f"gains.{at}"], own_logits[at][:, 0], own * inputs["weight"], inputs["group"]
            )
        return total
