"""`ctrmill prepare`. This file is also a Spark application: `spark-submit jobs/prepare.py ARGS`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Annotated, Any, Literal, Unpack

from rich.console import Group

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.recipe import RecipeSource
from ctrmill.formats.records.codecs import Format
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Flag, Location, Locations, Seed, each, preset

Valid = Annotated[Any, Flag("Logs for validation. May be repeated.", "LOGS", list[str] | None)]
Test = Annotated[Any, Flag("Logs for testing. May be repeated.", "LOGS", list[str] | None)]
Split = Annotated[
    str | Sequence[float] | None,
    Flag("The shares of train, valid and test: 0.8,0.1,0.1, or 1,0,0 with --valid or --test.", "A,B,C", str | None),
]
SplitBy = Annotated[
    Literal["random", "last-rows", "last-files", "time", "last-events"] | None,
    Flag("What is held out. By default `time` if the recipe has one, or else as --parent does, or else random."),
]
ValidFrom = Annotated[str | datetime | None, Flag("Validate on the rows from this time on.", "TIME", str | None)]
TestFrom = Annotated[str | datetime | None, Flag("Test on the rows from this time on.", "TIME", str | None)]
RecipeName = Annotated[RecipeSource | None, replace(preset("formats.features", "criteo"), shell=str | None)]
MinCount = Annotated[int | None, Flag("Rarer values share an id. By default, the recipe or the rows decide.", "N")]
MaxValues = Annotated[int | None, Flag("Only so many of a field's commonest values get ids.", "N")]
PartFormat = Annotated[Format | None, Flag("The parts' format. By default, tfrecord.")]
Parts = Annotated[int | None, Flag("How many parts each split gets. By default, size decides.", "N")]
NegativeRate = Annotated[float | None, Flag("Keep this share of the train split's negatives.", "R")]
MaxRejected = Annotated[float, Flag("Publish nothing if a larger share of the rows is bad.", "SHARE")]
Master = Annotated[
    str | None, Flag("Run on Spark: a master, or sc://HOST for Spark Connect. By default, no Spark.", "URL")
]


@dataclass(frozen=True)
class Prepared:
    version: str
    path: str
    rows: dict[str, int]  # by split
    rejected: int
    ids: int
    parts: dict[str, int]
    parent: str | None
    built: bool  # False if the version was there already

    def __rich__(self) -> Group:
        outcome = "Built" if self.built else "Found"
        return Group(
            terminal.plain(f"{outcome} version {self.version}: {self.ids:,} ids, {self.rejected:,} rows rejected."),
            terminal.table(("split", "rows", "parts"), [(name, n, self.parts[name]) for name, n in self.rows.items()]),
            terminal.plain(self.path),
        )


def prepare(
    logs: reading.Logs,
    *,
    out: Annotated[Location, Flag("The store: a folder or a URI.", "STORE")],
    valid: Valid = None,
    test: Test = None,
    split: Split = None,
    split_by: SplitBy = None,
    valid_from: ValidFrom = None,
    test_from: TestFrom = None,
    recipe: RecipeName = None,
    min_count: MinCount = None,
    max_values: MaxValues = None,
    format: PartFormat = None,
    parts: Parts = None,
    eval_parts: Annotated[int | None, Flag("Another number of parts for valid and for test.", "N")] = None,
    seed: Seed = 0,
    shuffle: Annotated[bool, Flag("Shuffle each split, or keep the logs' order.")] = True,
    negative_rate: NegativeRate = None,
    max_rejected: MaxRejected = 0.001,
    parent: Annotated[Location | None, Flag("Add to this version's counts, and keep its ids.", "DATASET")] = None,
    vocabulary: Annotated[Location | None, Flag("Encode as this version does, adding nothing.", "DATASET")] = None,
    forget_after: Annotated[
        int | None, Flag("A value unseen for N versions loses its id and its count. By default, as --parent does.", "N")
    ] = None,
    keep_held_out: Annotated[
        bool, Flag("Keep the valid and test rows as logs too, for --carry; and give calendar parts all their ids.")
    ] = False,
    carry: Annotated[Locations, Flag("Train on the rows that this version held out too.", "DATASET")] = (),
    unlabelled: Annotated[bool, Flag("Read no labels: the logs need have none.")] = False,
    master: Master = None,
    spark: Any = None,
    **flags: Unpack[reading.Flags],
) -> Prepared:
    """Turn logs into a dataset version: filtered, mapped to ids, split, shuffled and cut into parts.

    The same request again does no work. With --parent or --vocabulary, that version's recipe and format are used.
    \f
    In Python, `logs`, `valid` and `test` may be pandas, Polars, Arrow or Spark frames, `recipe` may be a dict, and
    `spark` is the session to run on.
    """
    from ctrmill.etl import build, request
    from ctrmill.formats.logs.applying import saved_flags
    from ctrmill.formats.logs.opening import frames
    from ctrmill.formats.logs.opening.log import Reading
    from ctrmill.formats.logs.source import find_files

    if unlabelled and vocabulary is None:
        raise UsageError("Unlabelled logs are encoded as an existing version is. Name it with --vocabulary DATASET.")
    request.check_max_rejected(max_rejected)
    groups = [frames.paths_or_frame(given) for given in (logs, valid, test)]
    base = request.open_parent(parent, vocabulary)
    if negative_rate is None:
        negative_rate = base.manifest.negative_rate if base and parent else 1.0
    if forget_after is None:
        forget_after = base.manifest.settings.get("forget_after", 0) if base and parent else 0
    at_times = valid_from is not None or test_from is not None
    if split_by == "last-events" and (split or groups[1] or groups[2]):
        raise UsageError(
            "--split-by last-events holds out two events of each user. Leave out --split, --valid and --test."
        )
    resolved = request.resolve_recipe(
        recipe, min_count, max_values, base, at_times or split_by in request.FOR_RETRIEVAL
    )
    if split is None and resolved.sequential:  # word2vec has no use for held-out rows
        split = (1, 0, 0)
    own_valid, own_test = bool(groups[1]) or valid_from is not None, bool(groups[2]) or test_from is not None
    shares = request.resolve_split(split, own_valid, own_test, unlabelled)
    inherits = base if parent else None
    divided = max(shares) < 1 or at_times or split_by is not None  # or else rows need no time
    settings = request.PrepareSettings(
        format=format or (base.manifest.format if base else "tfrecord"),
        split=shares,
        split_by=request.resolve_split_by(split_by, at_times, resolved, inherits) if divided else "random",
        valid_from=None if valid_from is None else str(valid_from),
        test_from=None if test_from is None else str(test_from),
        parts=parts,
        eval_parts=eval_parts,
        shuffle=shuffle and not unlabelled,
        seed=seed,
        negative_rate=float(negative_rate),
        frozen=vocabulary is not None,
        forget_after=forget_after,
        keep_held_out=keep_held_out,
    )
    how = Reading(**flags, unlabelled=unlabelled)
    with terminal.warning_once():
        if base and saved_flags.from_manifest(base.manifest.settings):
            found = [log for group in groups if group for log in find_files(group, how, sidecars=resolved.plain_text)]
            how = saved_flags.inherit(found, replace(resolved, time=None), how, base.manifest.settings)
        carried = request.open_carried(each(carry))
        asked = request.PrepareRequest(
            files.absolute(out), resolved, how, settings, base, max_rejected, split_by is not None, carried
        )
        version, built = build.run(asked, groups, spark, master)
    manifest = version.manifest
    return Prepared(
        manifest.id,
        version.path,
        {name: found.rows for name, found in manifest.splits.items()},
        manifest.rejected,
        manifest.ids,
        {name: len(found.parts) for name, found in manifest.splits.items()},
        manifest.parent,
        built,
    )


if __name__ == "__main__":
    from ctrmill.jobs.cli import main

    main(["prepare", *sys.argv[1:]])
