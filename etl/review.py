"""What `prepare` tells its user of the data: rejected rows, and signs that a version will not train a good model."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.stages.reader import Summary
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.terminal import log
from ctrmill.formats.features import cells
from ctrmill.formats.features.vocabulary import read_vocabulary
from ctrmill.formats.logs.applying import value_warnings
from ctrmill.formats.logs.detecting.layout import ENOUGH_ROWS
from ctrmill.formats.store.manifest import SPLITS, Manifest
from ctrmill.formats.store.versions import Version

_CHECKED_ROWS = 1 << 18  # for numbers that never vary


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def check_budget(rejected: int, rows: int, max_rejected: float, folder: str, reasons: str = "") -> None:
    if rejected / rows > max_rejected:
        raise DataError(
            f"{rejected:,} of {rows:,} rows were rejected, over the budget of {max_rejected * 100:g}%, so "
            f"nothing was published.{reasons}\nAll are in {folder}/rejected. Mend them, or raise --max-rejected."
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


def report_rejected(summary: Summary, rows: int, max_rejected: float, folder: str) -> None:
    """Warns of rejected lines, or fails if they are over the budget."""
    rejected = sum(summary.rejected.values())
    reasons = "".join(
        f"\n  {times:,} × {reason} (first at {summary.examples[reason][1]})"
        for reason, times in summary.reasons.most_common(3)
    )
    check_budget(rejected, rows, max_rejected, folder, reasons)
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
    """Warns of values that their log meant otherwise, wherever they stood in it, and of numbers that never vary."""
    recipe = version.recipe
    if version.manifest.settings["frozen"] or recipe.sequential:
        return
    value = pc.field("value")
    odd = (value == value_warnings.HIVE_NULL) | pc.ends_with(value, ".0")
    if recipe.lists:
        odd |= pc.field("field").isin(recipe.schema.lists) & pc.match_substring_regex(value, cells.BRACKETS)
    suspects = read_vocabulary(version.vocabulary, odd)
    if len(suspects):
        twins = cells.unchunked(pc.utf8_slice_codeunits(suspects["value"], 0, -2))
        found = pa.concat_tables([suspects, read_vocabulary(version.vocabulary, value.isin(twins))])
        for name in suspects["field"].unique().to_pylist():
            values = cells.unchunked(found.filter(pc.field("field") == name)["value"]).unique()
            crossed = name in recipe.schema.crosses
            for topic, warning in () if crossed else value_warnings.check(recipe, name, values):
                log.warning(warning, extra={"topic": topic})
    if constant := _constant_numbers(version):
        log.warning(
            f"Training rows hold one value of {_some(constant)}, so a model cannot learn what another means, and "
            "would score it at random. Leave such a column out of the recipe until it varies."
        )


def _constant_numbers(version: Version) -> list[str]:
    """Parts are read only if there is a number that its fit does not show to vary, as a scale other than 1 does."""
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
