"""The settings that click models share, besides those of training."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata.documents import omit_default
from ctrmill.train.data.fields import Fields
from ctrmill.train.layers import context
from ctrmill.train.layers.dense import Mlp, Owners
from ctrmill.train.layers.interaction import CrossNetwork
from ctrmill.train.settings import Limit, Positive, Precision, Settings, Size, within
from ctrmill.train.tasks.task import TargetLoss

MAX_DIM, MAX_LAYERS, MAX_UNITS, MAX_INIT_RANGE = 1024, 64, 16_384, 1000


def _units(least: int) -> Limit:
    rule = f"{least} to {MAX_LAYERS} sizes, each from 1 to {MAX_UNITS}"
    return Limit(rule, lambda units: least <= len(units) <= MAX_LAYERS and all(1 <= n <= MAX_UNITS for n in units))


Units = Annotated[tuple[int, ...], _units(1)]  # the sizes of some layers
OptionalUnits = Annotated[tuple[int, ...], _units(0)]
Layers = Annotated[int, within(1, MAX_LAYERS)]  # a number of layers or of experts


@dataclass(frozen=True, kw_only=True)
class ClickSettings(Settings):
    label: str | None = None  # the label or target to predict; unset: the first label, or else the first target
    target_loss: TargetLoss | dict[str, TargetLoss] = "squared"  # one for all targets, or by target
    huber_delta: Positive = 1.0  # the error, in standard deviations, past which Huber's loss grows linearly
    # numbers also get embeddings, between up to so many quantiles
    number_knots: Annotated[int, within(5, 256)] | None = omit_default(None)
    # a category seen n times is replaced by the rare id with a chance of this / (this + n), which trains that id
    rare_prior: Annotated[float, within(0, 1000)] = omit_default(0.0)
    # "listwise" adds a softmax over each group to the rows' own loss. It needs a `group` in the recipe
    loss: Literal["pointwise", "listwise"] = omit_default("pointwise")


@dataclass(frozen=True, kw_only=True)
class ModelSettings(ClickSettings):
    """The settings of docs/training.md, such as `learning_rate`, and the defaults of `Model.add_table`.

    For settings of your own, subclass it as a `@dataclass(frozen=True, kw_only=True)`. Settings files and --set then
    take them, their types are checked, and the run stores them.
    """

    embedding_dim: Size = 16  # the width of embeddings, up to 1,024
    embedding_dims: dict[str, int] = field(default_factory=dict)  # widths by field, such as `{user = 32}`
    # other fields' widths: this × ids^¼, rounded up to a multiple of 4, at most `embedding_dim`
    embedding_dim_factor: Positive | None = None
    init_range: float = 0.01  # embeddings start uniform within ± this

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(0 < self.init_range <= MAX_INIT_RANGE, "init_range", f"above 0 and at most {MAX_INIT_RANGE}")
        in_range = all(1 <= dim <= MAX_DIM for dim in self.embedding_dims.values())
        self.require(in_range, "embedding_dims", f"from 1 to {MAX_DIM} for each field")

    def dims(self, fields: Fields) -> dict[str, int]:
        """The width of each categorical field's embeddings. Fields that share their ids have one width."""
        known, given = fields.schema.sparse + fields.schema.lists, dict[str, int]()
        for name, dim in self.embedding_dims.items():
            if name not in known:
                raise UsageError(f"embedding_dims names '{name}'. The fields with ids are: {', '.join(known)}.")
            if given.setdefault(owner := fields.shares.get(name, name), dim) != dim:
                raise UsageError(f"The fields that share the ids of '{owner}' share a table. Give them one width.")

        def by_rule(name: str) -> int:
            if self.embedding_dim_factor is None:
                return self.embedding_dim
            ids = fields.first_sizes.get(name) or fields.num_ids(name)
            return min(4 * math.ceil(min(self.embedding_dim_factor * ids**0.25, MAX_DIM) / 4), self.embedding_dim)

        return {name: given.get(fields.shares.get(name, name)) or by_rule(name) for name in fields.categorical}


@dataclass(frozen=True, kw_only=True)
class DeepSettings(ModelSettings):
    hidden_units: Units = (400, 400, 400)  # the sizes of the hidden layers
    dropout: float | tuple[float, ...] = 0.0  # after each hidden layer: one rate for all, or one each
    batch_norm: bool = False  # after each hidden layer, with statistics over the whole batch
    layer_norm: bool = omit_default(False)  # the same, with each row's own statistics; `batch_norm` replaces it
    precision: Precision = "float32"  # of the hidden layers' products in training; weights stay float32
    scoring_precision: Precision = "float32"  # the same, in validation and scoring

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(len(self.dropouts) == len(self.hidden_units), "dropout", "one rate, or one for each hidden layer")
        self.require(all(0 <= rate < 1 for rate in self.dropouts), "dropout", "at least 0 and below 1")

    @property
    def dropouts(self) -> tuple[float, ...]:
        return self.dropout if isinstance(self.dropout, tuple) else (self.dropout,) * len(self.hidden_units)

    def product_type(self) -> Precision:
        """Give the type of the hidden layers' products in the pass that is being traced: training or scoring."""
        return self.precision if context.current().training else self.scoring_precision

    def mlp(self, name: str, inputs: Owners, units: tuple[int, ...] | None = None) -> Mlp:
        """Layers of `hidden_units`; or of other `units`, which all take the last of the dropout rates."""
        dropouts = self.dropouts if units is None else self.dropouts[-1:] * len(units)
        units = self.hidden_units if units is None else units
        norm: Literal["batch", "layer"] | None = "batch" if self.batch_norm else "layer" if self.layer_norm else None
        return Mlp(inputs, units, dropouts, norm, self.product_type, name)

    def plain_mlp(self, name: str, inputs: Owners, units: tuple[int, ...]) -> Mlp:
        """Make hidden layers with no dropout and no normalisation."""
        return Mlp(inputs, units, [0.0] * len(units), None, self.product_type, name)


@dataclass(frozen=True, kw_only=True)
class CrossSettings(DeepSettings):
    cross_layers: Layers = 3  # how many
    # each layer's matrix is the product of two this thin; unset: full matrices
    cross_rank: Annotated[int, within(1, MAX_UNITS)] | None = None

    def cross_network(self, columns: Owners) -> CrossNetwork:
        return CrossNetwork(columns, self.cross_layers, self.cross_rank, self.product_type)
