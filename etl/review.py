"""Warnings about a version that is whole, but is unlikely to train the model that its user expects."""

from collections.abc import Sequence

from ctrmill.formats.core.terminal import log
from ctrmill.formats.store.manifest import SPLITS, Manifest


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")


def review(manifest: Manifest) -> None:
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
