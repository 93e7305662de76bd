"""The settings that click models share, besides those of training."""

from dataclasses import dataclass

from ctrmill.train.layers import context
from ctrmill.train.layers.dense import Mlp, Owners
from ctrmill.train.settings import Precision, Settings

MAX_DIM, MAX_UNITS, MAX_INIT_RANGE = 1024, 16_384, 1000


@dataclass(frozen=True, kw_only=True)
class ClickSettings(Settings):
    label: str | None = None  # to predict; unset: the first


@dataclass(frozen=True, kw_only=True)
class ModelSettings(ClickSettings):
    """The settings of docs/training.md, such as `learning_rate`, and the defaults of `Model.add_table`.

    For settings of your own, subclass it as a `@dataclass(frozen=True, kw_only=True)`. Settings files and --set then
    take them, their types are checked, and the run stores them.
    """

    embedding_dim: int = 16
    init_range: float = 0.01  # embeddings start uniform within ± this

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(1 <= self.embedding_dim <= MAX_DIM, "embedding_dim", f"from 1 to {MAX_DIM}")
        self.require(0 < self.init_range <= MAX_INIT_RANGE, "init_range", f"above 0 and at most {MAX_INIT_RANGE}")


@dataclass(frozen=True, kw_only=True)
class DeepSettings(ModelSettings):
    hidden_units: tuple[int, ...] = (400, 400, 400)
    dropout: float | tuple[float, ...] = 0.0  # after each hidden layer: one rate for all, or one each
    batch_norm: bool = False
    precision: Precision = "float32"  # of the hidden layers' products in training; weights stay float32
    scoring_precision: Precision = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        units = self.hidden_units
        sizes_fit = 1 <= len(units) <= 64 and all(1 <= size <= MAX_UNITS for size in units)
        self.require(sizes_fit, "hidden_units", f"1 to 64 sizes, each from 1 to {MAX_UNITS}")
        self.require(len(self.dropouts) == len(units), "dropout", "one rate, or one for each hidden layer")
        self.require(all(0 <= rate < 1 for rate in self.dropouts), "dropout", "at least 0 and below 1")

    @property
    def dropouts(self) -> tuple[float, ...]:
        return self.dropout if isinstance(self.dropout, tuple) else (self.dropout,) * len(self.hidden_units)

    def product_type(self) -> Precision:
        """In the pass that is being traced."""
        return self.precision if context.current().training else self.scoring_precision

    def mlp(self, name: str, inputs: Owners) -> Mlp:
        return Mlp(inputs, self.hidden_units, self.dropouts, self.batch_norm, self.product_type, name)
