"""How a model is trained. Each model's own settings extend these, so a key that it does not use is refused."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata.documents import Document, omit_default

DEFAULT_EPOCHS = 5
MAX_STREAMS = 1024
COVISIT = "covisit"  # the one model that is counted, and so needs no TensorFlow
RETRIEVAL_MODELS = COVISIT, "sasrec", "two-tower"

# These say when to stop, what to write down, or where and how exactly to compute. A resumed run must keep all others.
FREE_ON_RESUME = {"epochs", "patience", "checkpoint_minutes", "log_every", "tensorboard"}
FREE_ON_RESUME |= {"compile", "allow_tf32", "table_device", "scoring_precision"}

Device = Literal["auto", "cpu", "gpu"]
Optimizer = Literal["adam", "adagrad", "rowwise-adagrad", "sgd"]
Precision = Literal["float32", "bfloat16"]
TableDevice = Literal["tower", "cpu"]


@dataclass(frozen=True, kw_only=True)
class Settings(Document):
    architecture: str  # a built-in one, or a name that a plug-in registers
    seed: int = 0  # of the first weights, the order of rows and dropout
    batch_size: int = 1024  # rows a step, over all towers
    epochs: int | None = None  # unset: 5; or with no `decay`, as many as --max-steps takes
    part_count: int | None = None  # read only the first so many parts of each version; unset: all
    shuffle: bool = True  # each epoch permutes the parts, and shuffles the rows in a buffer
    shuffle_buffer: int = 262_144  # rows in that buffer, over all streams
    # of parts, that each batch draws from; unset: 8, rounded up to a multiple of the hosts, or 1 with no shuffle
    streams: int | None = None

    optimizer: Optimizer = "adam"  # of the dense weights
    table_optimizer: Optimizer | None = None  # of the embedding tables' rows; unset: `optimizer`
    learning_rate: float = 0.001  # of `optimizer`
    table_learning_rate: float | None = None  # of `table_optimizer`; unset: `learning_rate`
    table_l2: float = 0.0  # the loss gains table_l2 / 2 × the sum of squares of every table
    average_steps: int | None = omit_default(None)  # score with the weights' moving average over about so many steps
    clip_norm: float | None = None  # a bound on the norm of all gradients together
    trainable: str | None = None  # a regular expression; weights whose name it is not found in are frozen

    table_dtype: Precision = "float32"  # the type that embedding tables are stored in
    table_device: TableDevice = "tower"  # "cpu" keeps one copy of each table in the host's memory
    compile: bool | None = None  # the step, with XLA; unset: on GPUs, and on CPUs where that is faster
    allow_tf32: bool = True  # in training, on GPUs that have it

    warmup_steps: int = 0  # over which the learning rates rise from zero
    decay: Literal["none", "linear", "cosine"] = "none"  # to zero, at the end of the last epoch
    plateau_factor: float = 1.0  # multiplies the learning rates after `plateau_patience` validations with no gain
    plateau_patience: int = 1  # see `plateau_factor`
    patience: int | None = None  # stop after this many validations with no gain
    # the metric of the main task that "best" and "gain" mean; where that is undefined, the first that the task has
    monitor: str = "auc"

    validations_per_epoch: int = 4  # at least 20 steps apart, and always one at an epoch's end
    validate_every: int | None = None  # steps; replaces `validations_per_epoch`
    checkpoint_minutes: float = 10.0  # besides the checkpoint at each validation
    log_every: int = 20  # steps between two logs
    tensorboard: bool = True  # write TensorBoard's files too

    def __post_init__(self) -> None:
        self.require_positive("batch_size", "epochs", "part_count", "shuffle_buffer", "clip_norm")
        self.require_positive("learning_rate", "table_learning_rate")
        self.require_positive("plateau_factor", "plateau_patience", "patience", "validations_per_epoch")
        self.require_positive("validate_every", "checkpoint_minutes", "log_every", "average_steps")
        self.require(0 <= self.seed < 2**31, "seed", "from 0 to 2147483647")
        self.require(self.plateau_factor <= 1, "plateau_factor", "at most 1")
        self.require(self.streams is None or 1 <= self.streams <= MAX_STREAMS, "streams", f"from 1 to {MAX_STREAMS}")
        self.require(self.table_l2 >= 0, "table_l2", "0 or more")
        for key in ("learning_rate", "table_learning_rate", "table_l2", "clip_norm"):
            self.require((getattr(self, key) or 0) <= 1e30, key, "at most 1e30")
        self.require(self.warmup_steps >= 0, "warmup_steps", "0 or more")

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
