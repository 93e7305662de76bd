"""How a model is trained. Each model's own settings extend these, so a key that it does not use is refused."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ctrmill.formats.core.documents import Document
from ctrmill.formats.core.errors import UsageError

DEFAULT_EPOCHS = 5

# These say when to stop, or what to write down. Any other key changes the weights, so a resumed run must keep it.
FREE_ON_RESUME = {"epochs", "patience", "checkpoint_minutes", "log_every", "tensorboard"}


@dataclass(frozen=True, kw_only=True)
class Settings(Document):
    architecture: str
    seed: int = 0
    batch_size: int = 1024  # over all towers
    epochs: int | None = None  # unset: DEFAULT_EPOCHS, or as many as --max-steps takes
    part_count: int | None = None  # the first parts of each version; unset: all
    shuffle: bool = True
    shuffle_buffer: int = 262_144  # rows

    optimizer: Literal["adam", "adagrad", "rowwise-adagrad", "sgd"] = "adam"
    table_optimizer: Literal["adam", "adagrad", "rowwise-adagrad", "sgd"] | None = None  # unset: `optimizer`
    rate: float = 0.001
    table_rate: float | None = None  # unset: `rate`
    table_l2: float = 0.0  # the loss gains table_l2 / 2 × the sum of squares of every table
    clip_norm: float | None = None  # of all gradients together
    trainable: str | None = None  # a regular expression; weights whose name it is not found in are frozen

    warmup_steps: int = 0
    decay: Literal["none", "linear", "cosine"] = "none"  # to zero, at the end of the last epoch
    plateau_factor: float = 1.0  # multiplies the rate after `plateau_patience` validations with no gain
    plateau_patience: int = 1
    patience: int | None = None  # stop after this many validations with no gain
    monitor: Literal["auc", "logloss"] = "auc"

    validations_per_epoch: int = 4
    validate_every: int | None = None  # steps; replaces `validations_per_epoch`
    checkpoint_minutes: float = 10.0  # besides the checkpoint at each validation
    log_every: int = 20  # steps
    tensorboard: bool = True

    def __post_init__(self) -> None:
        self.require_positive("batch_size", "epochs", "part_count", "shuffle_buffer", "rate", "table_rate", "clip_norm")
        self.require_positive("plateau_factor", "plateau_patience", "patience", "validations_per_epoch")
        self.require_positive("validate_every", "checkpoint_minutes", "log_every")
        self.require(0 <= self.seed < 2**31, "seed", "from 0 to 2147483647")
        self.require(self.plateau_factor <= 1, "plateau_factor", "at most 1")
        self.require(self.table_l2 >= 0, "table_l2", "0 or more")
        self.require(self.warmup_steps >= 0, "warmup_steps", "0 or more")

    def require(self, holds: bool, key: str, rule: str) -> None:
        if not holds:
            raise ValueError(f"{key} must be {rule}, not {getattr(self, key)}")

    def require_positive(self, *keys: str) -> None:
        for key in keys:
            self.require(getattr(self, key) is None or getattr(self, key) > 0, key, "above 0")


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` words as settings. A value is TOML, a bare word, or `unset`."""
    values = {}
    for assignment in assignments:
        key, equals, text = (piece.strip() for piece in assignment.partition("="))
        if not equals:
            raise UsageError(f"--set takes KEY=VALUE, such as rate=0.01 or 'hidden=[64,32]', not '{assignment}'.")
        try:
            values[key] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = None if text == "unset" else text
    return values


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names in which a regular expression is found. To match none is an error."""
    names = list(names)
    try:
        found = list(filter(re.compile(pattern).search, names))
    except re.error as error:
        raise UsageError(f"'{pattern}' is not a regular expression: {error}. Write '.*' for any text.") from None
    if not found:
        raise UsageError(f"The pattern '{pattern}' matches nothing. The names are: {', '.join(names)}.")
    return found
