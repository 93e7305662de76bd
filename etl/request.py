"""Checks `prepare`'s flags, and fills in their defaults, before any work is done."""

import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from ctrmill.etl.stages.count import MAX_AGE
from ctrmill.etl.stages.order import SplitBy
from ctrmill.formats.core.errors import UsageError, require_choice
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.terminal import log
from ctrmill.formats.features import times
from ctrmill.formats.features.recipe import Recipe, RecipeSource, load_recipe
from ctrmill.formats.logs.converting.conversion import MAX_PARTS
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.records.codecs import Format
from ctrmill.formats.store.manifest import MAX_LINEAGE, Ancestor
from ctrmill.formats.store.versions import MANIFEST, Version, open_version

FOR_RETRIEVAL = "time", "last-events"  # the ways to split users' events
MIN_COUNT_RULE = "max(2, round(rows ** (1 / 3) / 20))"


@dataclass(frozen=True, kw_only=True)
class PrepareSettings:
    """The flags that decide a version's content. They enter its id and its manifest."""

    format: Format
    split: tuple[float, ...]
    split_by: SplitBy
    parts: int | None
    eval_parts: int | None
    shuffle: bool
    seed: int
    negative_rate: float
    frozen: bool  # the parent's vocabulary is used as it is
    valid_from: str | None = None
    test_from: str | None = None
    forget_after: int = 0  # versions; 0 for never
    keep_held_out: bool = False  # as logs, for a later version to train on
    min_count_rule: str | None = None  # set if the threshold came from the number of rows
    respelled: bool = False  # set if the logs hold values such as 7.0, which earlier releases stored as they stood

    def __post_init__(self) -> None:
        require_choice("--format", self.format, Format)
        require_choice("--split-by", self.split_by, SplitBy)
        for flag, count in (("--parts", self.parts), ("--eval-parts", self.eval_parts)):
            if count is not None and not 1 <= count <= MAX_PARTS:
                raise UsageError(f"{flag} must be between 1 and {MAX_PARTS:,}, not {count}.")
        if not 0 <= self.forget_after < MAX_AGE:
            raise UsageError(
                f"--forget-after must be from 1 to {MAX_AGE - 1:,}, or 0 for never, not {self.forget_after}."
            )
        if self.forget_after and self.frozen:
            raise UsageError("--vocabulary keeps the ids as they are, so leave out --forget-after.")
        if not 0 < self.negative_rate <= 1:
            raise UsageError(f"--negative-rate must be above 0 and at most 1, not {self.negative_rate}.")

    def cuts(self, recipe: Recipe) -> tuple[int | None, int | None]:
        """Parse --valid-from and --test-from into instants. Each is None if it was not given."""
        valid, test = _instant("--valid-from", self.valid_from, recipe), _instant("--test-from", self.test_from, recipe)
        if valid is not None and test is not None and valid >= test:
            raise UsageError(f"--valid-from {self.valid_from} must be before --test-from {self.test_from}.")
        return valid, test

    def check(self, recipe: Recipe) -> None:
        if self.split_by == "time" and not recipe.time:
            raise UsageError('A split by time needs to know the column. Put time = "COLUMN" at the top of the recipe.')
        if self.cuts(recipe)[0] is not None and self.split[0] < 1:
            raise UsageError("With --valid-from, give the test split by --test-from, and not by a share in --split.")
        if self.split_by == "last-events" and not recipe.item:
            raise UsageError("--split-by last-events is for users' events. Give --recipe sequences, or one like it.")
        if recipe.item and self.split_by not in FOR_RETRIEVAL and max(self.split) < 1:
            raise UsageError(f"Events are held out by time or by last-events, and not by {self.split_by}.")
        if recipe.sequences and not recipe.item and self.split_by != "random":
            raise UsageError(
                f"Sequences are not in the logs' order, so --split-by {self.split_by} cannot work. Use --test."
            )
        if self.keep_held_out and recipe.sequential:
            raise UsageError("--keep-held-out is for rows with labels, and not for text or sequences.")
        if self.negative_rate < 1 and not recipe.labels:
            raise UsageError("--negative-rate needs a label, and these logs are read without one.")


@dataclass(frozen=True)
class PrepareRequest:
    """Everything that `prepare` was given, but for the logs."""

    store: str
    recipe: Recipe
    reading: Reading
    settings: PrepareSettings
    parent: Version | None
    max_rejected: float
    split_by_given: bool  # or else it is the default
    carry: Sequence[Version] = ()  # whose held-out rows are added to the training rows

    def with_threshold(self, rows: int) -> "PrepareRequest":
        """Return this request with a `min_count` that suits so many rows, unless its recipe gives one."""
        if self.recipe.min_count:
            return self
        count = max(2, round(rows ** (1 / 3) / 20))
        log.info(f"The recipe gives no min_count, so for {rows:,} rows it is {count}.")
        settings = replace(self.settings, min_count_rule=MIN_COUNT_RULE)
        return replace(self, recipe=replace(self.recipe, min_count=count), settings=settings)

    @property
    def row_recipe(self) -> Recipe:
        """The recipe that rows are read by. Only a split by time needs them to have a time."""
        return self.recipe if self.settings.split_by == "time" else replace(self.recipe, time=None)

    @property
    def calendars(self) -> dict[str, range]:
        """The calendar parts that get an id for every value, seen or not, as later versions will train on them all."""
        groups = (group for group in self.recipe.times if self.settings.keep_held_out and not group.limited)
        parts = ((name, part) for group in groups for name, (_, part) in group.sources.items())
        return {name: times.PART_VALUES[part] for name, part in parts if part in times.PART_VALUES}

    @property
    def lineage(self) -> tuple[Ancestor, ...]:
        """The new version's ancestors, nearest first."""
        if not self.parent:
            return ()
        manifest = self.parent.manifest
        lineage = Ancestor(manifest.id, manifest.encoding, manifest.inputs, manifest.numbering), *manifest.lineage
        return lineage[:MAX_LINEAGE] if self.settings.forget_after else lineage


def check_max_rejected(share: float) -> None:
    if not 0 <= share <= 1:
        raise UsageError(f"--max-rejected is a share of the rows, between 0 and 1, not {share}.")


def _instant(flag: str, text: str | None, recipe: Recipe) -> int | None:
    """Parse a flag's time, in ISO 8601 or as the logs spell it. With no offset, it is in the recipe's zone."""
    if text is None:
        return None
    zone = next((group.zone for group in recipe.times if recipe.time in group.fields), "UTC")
    return times.instant_of_flag(flag, text, recipe.time_format(recipe.time or ""), zone)


def _shares(split: str | Sequence[float]) -> tuple[float, ...]:
    try:
        found = tuple(map(float, split.split(",") if isinstance(split, str) else split))
    except ValueError:
        found = ()
    if len(found) != 3 or min(found) < 0 or not math.isclose(sum(found), 1, abs_tol=1e-6):
        raise UsageError(f"--split must be three shares that add up to 1, such as 0.8,0.1,0.1, not {split}.")
    return found


def resolve_split(split: str | Sequence[float] | None, valid: bool, test: bool, unlabelled: bool) -> tuple[float, ...]:
    """Return the shares of train, valid and test. `valid` and `test` say whether those have rows of their own."""
    if split is None:
        return (1.0, 0.0, 0.0) if valid or test else (0.0, 0.0, 1.0) if unlabelled else (0.8, 0.1, 0.1)
    shares = _shares(split)
    for name, given, share in (("valid", valid, shares[1]), ("test", test, shares[2])):
        if given and share:
            raise UsageError(
                f"--{name} or --{name}-from gives that split its rows, so its share in --split must be 0, not {share}."
            )
    return shares


def resolve_split_by(given: SplitBy | None, at_times: bool, recipe: Recipe, parent: Version | None) -> SplitBy:
    """Choose how to hold out rows: as `given`, else by the recipe's time, else in order if the parent's were."""
    if at_times and given not in (None, "time"):
        raise UsageError(f"--valid-from and --test-from split by time, so leave out --split-by {given}.")
    if given or at_times or recipe.time:
        return given or "time"
    if not parent or recipe.sequential or not _held_out_in_order(parent):
        return "random"
    log.info("The parent's rows were not held out at random, so this version has --split-by last-rows.")
    return "last-rows"


def _held_out_in_order(version: Version) -> bool:
    """Whether the version held out late rows or logs of their own. If it held out nothing, an ancestor decides."""
    folders = (files.join(posixpath.dirname(version.path), each.id) for each in version.manifest.lineage)
    kept = (Version.at(folder).manifest for folder in folders if files.exists(files.join(folder, MANIFEST)))
    for manifest in chain([version.manifest], kept):
        if manifest.settings["split_by"] != "random" or any(log.split in ("valid", "test") for log in manifest.inputs):
            return True
        if max(manifest.settings["split"]) < 1:
            break
    return False


def open_parent(parent: files.Location | None, vocabulary: files.Location | None) -> Version | None:
    if parent is not None and vocabulary is not None:
        raise UsageError("Give --parent to let the vocabulary grow, or --vocabulary to keep it as it is, not both.")
    if (dataset := vocabulary if parent is None else parent) is None:
        return None
    version = open_version(dataset)
    if version.manifest.settings.get("frozen"):
        raise UsageError(f"{version.path} only borrows the vocabulary of {version.manifest.parent}. Name that version.")
    return version


def open_carried(datasets: Sequence[files.Location]) -> list[Version]:
    found = list(map(open_version, datasets))
    for version in (each for each in found if not each.manifest.settings.get("keep_held_out")):
        raise UsageError(f"--carry: {version.path} has not kept its held-out rows. Prepare it with --keep-held-out.")
    return found


def resolve_recipe(
    name: RecipeSource | None, min_count: int | None, max_values: int | None, parent: Version | None, retrieval: bool
) -> Recipe:
    """Load the recipe, or take the parent's. With `retrieval`, one of [sequences] keeps each event as a row."""

    def load(name: RecipeSource, min_count: int | None, max_values: int | None) -> Recipe:
        found = load_recipe(name, min_count, max_values)
        wanted = retrieval or found.item or (parent and parent.recipe.item)
        return found.for_retrieval() if found.sequences and wanted else found

    if not parent:
        return load("criteo" if name is None else name, min_count, max_values)
    inherited = parent.recipe
    count, most = inherited.min_count, inherited.max_values
    given = inherited if name is None else load(name, count, most).with_lengths(dict(inherited.schema.vectors))
    if (
        replace(given, as_written=given.as_written or inherited.as_written) != inherited
        or min_count not in (None, count)
        or max_values not in (None, most)
    ):
        raise UsageError(
            f"Version {parent.manifest.id} has another recipe or threshold, and its ids depend on them. "
            "Leave out --recipe, --min-count and --max-values to use its own, or start a new lineage."
        )
    return inherited
