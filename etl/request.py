"""What is asked of `prepare`, apart from the logs: checked before any work is done."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from ctrmill.etl.stages.order import SplitBy
from ctrmill.formats.core import files
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features.recipe import Recipe, load_recipe
from ctrmill.formats.records.codecs import Format
from ctrmill.formats.store.versions import Version, open_version

MAX_PARTS = 100_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """They enter the version's id, and its manifest."""

    format: Format
    split: tuple[float, ...]
    split_by: SplitBy
    parts: int | None
    eval_parts: int | None
    shuffle: bool
    seed: int
    negative_rate: float
    frozen: bool  # the parent's vocabulary is used as it is

    def __post_init__(self) -> None:
        for flag, value, kind in (("--format", self.format, Format), ("--split-by", self.split_by, SplitBy)):
            if value not in get_args(kind):
                raise UsageError(f"{flag} must be one of {', '.join(get_args(kind))}, not {value!r}.")
        for flag, count in (("--parts", self.parts), ("--eval-parts", self.eval_parts)):
            if count is not None and not 1 <= count <= MAX_PARTS:
                raise UsageError(f"{flag} must be between 1 and {MAX_PARTS:,}, not {count}.")
        if not 0 < self.negative_rate <= 1:
            raise UsageError(f"--negative-rate must be above 0 and at most 1, not {self.negative_rate}.")

    def check(self, recipe: Recipe) -> None:
        if recipe.sequences and self.split_by != "random":
            raise UsageError(
                f"Sequences are not in the logs' order, so --split-by {self.split_by} cannot work. Use --test."
            )
        if self.negative_rate < 1 and not recipe.labels:
            raise UsageError("--negative-rate needs a label, and these logs are read without one.")


def _shares(split: str | Sequence[float]) -> tuple[float, ...]:
    try:
        found = tuple(map(float, split.split(",") if isinstance(split, str) else split))
    except ValueError:
        found = ()
    if len(found) != 3 or min(found) < 0 or not math.isclose(sum(found), 1, abs_tol=1e-6):
        raise UsageError(f"--split must be three shares that add up to 1, such as 0.8,0.1,0.1, not {split}.")
    return found


def settle_split(split: str | Sequence[float] | None, valid: bool, test: bool, unlabelled: bool) -> tuple[float, ...]:
    """The shares of train, valid and test. `valid` and `test` say which of those have logs of their own."""
    if split is None:
        return (1.0, 0.0, 0.0) if valid or test else (0.0, 0.0, 1.0) if unlabelled else (0.8, 0.1, 0.1)
    shares = _shares(split)
    for name, given, share in (("valid", valid, shares[1]), ("test", test, shares[2])):
        if given and share:
            raise UsageError(f"--{name} gives that split its rows, so its share in --split must be 0, not {share}.")
    return shares


def open_parent(parent: files.Location | None, vocabulary: files.Location | None) -> Version | None:
    if parent is not None and vocabulary is not None:
        raise UsageError("Give --parent to let the vocabulary grow, or --vocabulary to keep it as it is, not both.")
    if (dataset := vocabulary if parent is None else parent) is None:
        return None
    version = open_version(dataset)
    if version.manifest.settings.get("frozen"):
        raise UsageError(f"{version.path} only borrows the vocabulary of {version.manifest.parent}. Name that version.")
    return version


def settle_recipe(
    name: files.Location | None, min_count: int | None, max_values: int | None, parent: Version | None
) -> Recipe:
    if not parent:
        return load_recipe(name or "criteo", min_count, max_values)
    inherited = parent.recipe
    count, most = inherited.min_count, inherited.max_values
    other = name and load_recipe(name, count, most) != inherited
    if other or min_count not in (None, count) or max_values not in (None, most):
        raise UsageError(
            f"Version {parent.manifest.id} has another recipe or threshold, and its ids depend on them. "
            "Leave out --recipe, --min-count and --max-values to use its own, or start a new lineage."
        )
    return inherited
