"""How a model is trained. Each model's own settings extend these, so a key that it does not use is refused."""

import inspect
import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata.documents import Document, omit_default

DEFAULT_EPOCHS = 5
COVISIT = "covisit"  # the one model that is counted, and so needs no TensorFlow
RETRIEVAL_MODELS = COVISIT, "sasrec", "two-tower"

# These say when to stop, what to write down, or where and how exactly to compute. A resumed run must keep all others.
FREE_ON_RESUME = {"epochs", "patience", "checkpoint_minutes", "log_every", "tensorboard"}
FREE_ON_RESUME |= {"compile", "allow_tf32", "table_device", "scoring_precision"}

Device = Literal["auto", "cpu", "gpu"]
Optimizer = Literal["adam", "adagrad", "rowwise-adagrad", "sgd"]
Precision = Literal["float32", "bfloat16"]
TableDevice = Literal["tower", "cpu"]


@dataclass(frozen=True)
class Limit:
    """Put in a setting's `Annotated` type, it refuses a value for which `holds` is false: it "must be `rule`"."""

    rule: str
    holds: Callable[[Any], bool]


def within(low: float, high: float) -> Limit:
    return Limit(f"from {low} to {high}", lambda value: low <= value <= high)


def _limits(hint: object) -> Iterator[Limit]:
    for part in get_args(hint):
        yield from [part] if isinstance(part, Limit) else _limits(part)


ABOVE_0, FINITE = Limit("above 0", lambda value: value > 0), Limit("at most 1e30", lambda value: value <= 1e30)
NOT_NEGATIVE = Limit("0 or more", lambda value: value >= 0)

Count = Annotated[int, ABOVE_0]
Size = Annotated[int, within(1, 1024)]
Positive = Annotated[float, ABOVE_0, FINITE]
Fraction = Annotated[float, within(0, 1)]
Chance = Annotated[float, Limit("at least 0 and below 1", lambda value: 0 <= value < 1)]


@dataclass(frozen=True, kw_only=True)
class Settings(Document):
    architecture: str  # a built-in one, or a name that a plug-in registers
    seed: Annotated[int, within(0, 2**31 - 1)] = 0  # of the first weights, the order of rows and dropout
    batch_size: Count = 1024  # rows a step, over all towers
    epochs: Count | None = None  # unset: 5; or with no `decay`, as many as --max-steps takes
    part_count: Count | None = None  # read only the first so many parts of each version; unset: all
    shuffle: bool = True  # each epoch permutes the parts, and shuffles the rows in a buffer
    shuffle_buffer: Count = 262_144  # rows in that buffer, over all streams
    # of parts, that each batch draws from; unset: 8, rounded up to a multiple of the hosts, or 1 with no shuffle
    streams: Size | None = None

    optimizer: Optimizer = "adam"  # of the dense weights
    table_optimizer: Optimizer | None = None  # of the embedding tables' rows; unset: `optimizer`
    learning_rate: Positive = 0.001  # of `optimizer`
    table_learning_rate: Positive | None = None  # of `table_optimizer`; unset: `learning_rate`
    # the loss gains table_l2 / 2 × the sum of squares of every table
    table_l2: Annotated[float, NOT_NEGATIVE, FINITE] = 0.0
    average_steps: Count | None = omit_default(None)  # score with the weights' moving average over about so many steps
    clip_norm: Positive | None = None  # a bound on the norm of all gradients together
    trainable: str | None = None  # a regular expression; weights whose name it is not found in are frozen

    table_dtype: Precision = "float32"  # the type that embedding tables are stored in
    table_device: TableDevice = "tower"  # "cpu" keeps one copy of each table in the host's memory
    compile: bool | None = None  # the step, with XLA; unset: on GPUs, and on CPUs where that is faster
    allow_tf32: bool = True  # in training, on GPUs that have it

    warmup_steps: Annotated[int, NOT_NEGATIVE] = 0  # over which the learning rates rise from zero
    decay: Literal["none", "linear", "cosine"] = "none"  # to zero, at the end of the last epoch
    # multiplies the learning rates after `plateau_patience` validations with no gain
    plateau_factor: Annotated[Fraction, ABOVE_0] = 1.0
    plateau_patience: Count = 1  # see `plateau_factor`
    patience: Count | None = None  # stop after this many validations with no gain
    # the metric of the main task that "best" and "gain" mean; where that is undefined, the first that the task has
    monitor: str = "auc"

    validations_per_epoch: Count = 4  # at least 20 steps apart, and always one at an epoch's end
    validate_every: Count | None = None  # steps; replaces `validations_per_epoch`
    checkpoint_minutes: Annotated[float, ABOVE_0] = 10.0  # besides the checkpoint at each validation
    log_every: Count = 20  # steps between two logs
    tensorboard: bool = True  # write TensorBoard's files too

    def __post_init__(self) -> None:
        """Check each `Limit`. A subclass that gives a setting another default keeps the limits of its bases."""
        for key, hint in (each for owner in type(self).__mro__ for each in inspect.get_annotations(owner).items()):
            for limit in _limits(hint):
                self.require(getattr(self, key) is None or limit.holds(getattr(self, key)), key, limit.rule)

    def require(self, holds: bool, key: str, rule: str) -> None:
        """For `__post_init__`: unless `holds`, refuse the settings with "`key` must be `rule`"."""
        if not holds:
            raise ValueError(f"{key} must be {rule}, not {getattr(self, key)}")

    def require_positive(self, *keys: str) -> None:
        for key in keys:
            self.require(getattr(self, key) is None or getattr(self, key) > 0, key, "above 0")


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `KEY=VALUE` words into settings. A value is TOML, a bare word, or `unset`."""
    values = {}
    for assignment in assignments:
        key, equals, text = (piece.strip() for piece in assignment.partition("="))
        if not equals:
            raise UsageError(
                f"--set takes KEY=VALUE, such as dropout=0.1 or 'hidden_units=[64,32]', not '{assignment}'."
            )
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = None if text == "unset" else text
    return values


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """List the names in which a regular expression is found. Raises `UsageError` if there are none."""
    names = list(names)
    try:
        found = list(filter(re.compile(pattern).search, names))
    except re.error as error:
        raise UsageError(f"'{pattern}' is not a regular expression: {error}. Write '.*' for any text.") from None
    if not found:
        raise UsageError(f"The pattern '{pattern}' matches nothing. The names are: {', '.join(names)}.")
    return found
