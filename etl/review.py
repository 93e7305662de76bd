"""Reports `prepare`'s rejected rows, and warns of signs that a version will not train a good model."""

from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from ctrmill.etl.stages.reader import ParseSummary
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.terminal import log
from ctrmill.formats.features import cells
from ctrmill.formats.features.vocabulary import read_vocabulary
from ctrmill.formats.logs.applying import checks
from ctrmill.formats.logs.opening.log import ENOUGH_ROWS
from ctrmill.formats.store.manifest import SPLITS, Manifest
from ctrmill.formats.store.versions import Version

_CHECKED_ROWS = 1 << 18  # for numbers that never vary


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def check_budget(rejected: int, rows: int, max_rejected: float, folder: str, reasons: str = "") -> None:
    """Raise a `DataError` if over the share `max_rejected` of the rows were rejected."""
    if rejected / rows > max_rejected:
        raise DataError(
            f"{rejected:,} of {rows:,} rows were rejected, over the budget of {max_rejected * 100:g}%, so "
            f"nothing was published.{reasons}\nThey are in {folder}/rejected. Mend them, or raise --max-rejected."
        )


def refuse_unreadable(manifest: Manifest) -> None:
    """Refuse a field that mostly cannot be read, as a log's first rows would be. A model would train without it."""
    for each in manifest.fields:
        if each.unreadable >= ENOUGH_ROWS and 2 * each.unreadable > each.values - each.missing:
            raise DataError(
                f"{each.unreadable:,} of the {each.values - each.missing:,} values of '{each.name}' in the training "
                "rows cannot be read, so nothing was published. The logs' first rows can: look further down for "
                "units, or another spelling of numbers or times."
            )


def report_rejected(summary: ParseSummary, rows: int, max_rejected: float, folder: str) -> None:
    """Warns of rejected lines, or fails if they are over the budget."""
    rejected = sum(summary.rejected.values())
    reasons = "".join(
        f"\n  {times:,} × {reason} (first at {summary.examples[reason][1]})"
        for reason, times in summary.reasons.most_common(3)
    )
    check_budget(rejected, rows, max_rejected, folder, reasons + "\nReading stopped there." * summary.given_up)
    if rejected:
        log.warning(f"{rejected:,} of {rows:,} rows were rejected, and are in {folder}/rejected:{reasons}")


def review(version: Version) -> None:
    """Warns of whatever looks wrong in a finished version."""
    _review_splits(version.manifest)
    _review_values(version)


def _review_splits(manifest: Manifest) -> None:
    train = manifest.splits["train"]
    if not manifest.settings["frozen"]:
        _review_training(manifest)
    if unreadable := [f"{each.name} ({each.unreadable:,})" for each in manifest.fields if each.unreadable]:
        log.warning(
            f"Training rows hold numbers or times that cannot be read, and count as missing: {_some(unreadable)}."
        )
    unit = "different times" if manifest.settings["split_by"] == "time" else "rows"
    for name, share in zip(("valid", "test"), manifest.settings["split"][1:], strict=True):
        if share and train.rows and not manifest.splits[name].rows:
            log.warning(f"The {name} split is empty: there are too few {unit} for its share of {share}.")
    for name in SPLITS[1:]:
        if (start := manifest.settings.get(f"{name}_from")) and not manifest.splits[name].rows:
            log.warning(f"The {name} split is empty: no row falls in it. Check --{name}-from {start}.")
    empty = sum(not part.rows for split in manifest.splits.values() for part in split.parts)
    if empty and manifest.format == "ofrecord":
        log.warning(f"{empty} parts are empty. ctrmill reads them, but OneFlow may not. Lower --parts or --eval-parts.")


def _review_training(manifest: Manifest) -> None:
    train = manifest.splits["train"]
    if not train.rows:
        log.warning("The train split is empty, so nothing was counted or fitted. Check --split.")
        return
    for at, (label, positives) in enumerate(zip(manifest.schema.labels, train.positives, strict=True)):
        if positives in (0, train.labelled(at)):
            log.warning(f"The train split has one class: '{label}' is {int(positives > 0)} in every row.")
    if blank := [each.name for each in manifest.fields if each.missing + each.unreadable == each.values]:
        log.warning(f"No training row has a value for {_some(blank)}.")
    if rare := [each.name for each in manifest.fields if each.rare and not each.coverage]:
        log.warning(f"No value of {_some(rare)} is common enough for an id of its own. A lower --min-count keeps some.")


def _review_values(version: Version) -> None:
    """Warns of items that kept their list's brackets, in any row, and of numbers that never vary."""
    recipe = version.recipe
    if version.manifest.settings["frozen"] or recipe.sequential:
        return
    for rule in recipe.lists:
        odd = pc.field("field").isin(rule.fields) & pc.match_substring_regex(pc.field("value"), cells.BRACKETS)
        found = read_vocabulary(version.vocabulary, odd)
        for name in found["field"].unique().to_pylist():
            items = cells.unchunked(found.filter(pc.field("field") == name)["value"])
            for topic, warning in checks.list_warnings(rule, name, items):
                log.warning(warning, extra={"topic": topic})
    if constant := _constant_numbers(version):
        log.warning(
            f"Training rows hold one value of {_some(constant)}, so a model cannot learn what another means. The "
            "default model ignores such a column. For any other, leave it out of the recipe until it varies."
        )


def _constant_numbers(version: Version) -> list[str]:
    """The numbers with one value in all training rows. Parts are read only for those whose fitted scale is 1."""
    manifest, rows = version.manifest, 0
    names, train = manifest.schema.dense, manifest.splits["train"]
    filled = {each.name for each in manifest.fields if each.missing + each.unreadable < each.values}
    unsure = np.array([name in filled and manifest.statistics.get(name, {}).get("scale", 1) == 1 for name in names])
    if manifest.parent or train.rows < 2 or not unsure.any():
        return []
    first = None
    for batch in (batch for part in train.parts for batch in version.read(part) if len(batch)):
        first = batch.dense[0].copy() if first is None else first
        unsure &= (batch.dense == first).all(0)
        if (rows := rows + len(batch)) >= _CHECKED_ROWS or not unsure.any():
            break
    sure = rows == train.rows or manifest.settings["shuffle"]
    return [name for name, constant in zip(names, unsure, strict=True) if constant and sure]
