"""`ctrmill evaluate`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, get_args

from rich.console import Group, RenderableType

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.store.versions import Version
from ctrmill.jobs.flags import Flag, Location, Locations, Plugin, RunFolder, Towers
from ctrmill.jobs.starting import start
from ctrmill.train import report
from ctrmill.train.report import tables
from ctrmill.train.report.findings import Split, Task
from ctrmill.train.runs.run import Run
from ctrmill.train.vectors.scores import VectorScores

if TYPE_CHECKING:
    from ctrmill.train.devices.gpus import Device

By = Annotated[str | None, Flag("Give every metric for each value of this key too.", "COLUMN")]
Gauc = Annotated[str | None, Flag("Give GAUC, over the groups of this key, such as the user.", "COLUMN")]

SHOWN_SEGMENTS = 20


@dataclass(frozen=True)
class Evaluated:
    rows: int  # this and the next four are the main task's
    auc: float | None
    logloss: float | None
    calibration: float | None
    gauc: float | None
    split: str
    versions: tuple[str, ...]
    step: int
    by: str | None
    gauc_by: str | None
    tasks: dict[str, Task]
    unclicked_conversions: int | None  # for ESMM
    report: str | None  # the page, if it was drawn again
    rmse: float | None = None  # if the main task is a target, as is the next
    mae: float | None = None

    def __rich__(self) -> Group:
        return Group(*self._pieces())

    def _pieces(self) -> Iterator[RenderableType]:
        yield terminal.plain(
            f"The model of step {self.step:,} on the {self.split} split of {', '.join(self.versions)}:"
        )
        yield from (terminal.table(*table) for table in tables.by_kind(self.tasks, self.gauc_by))
        for name, task in self.tasks.items():
            if task.segments:
                yield ""
                yield terminal.plain(f"{name}, by {self.by}:")
                shown = task.segments[:SHOWN_SEGMENTS]
                yield terminal.table(*tables.segments(shown, self.by, self.gauc_by, task.target))
            if task.segments[SHOWN_SEGMENTS:]:
                yield f"These are the {SHOWN_SEGMENTS} largest of {len(task.segments):,} segments. --json gives all."
        yield from map(terminal.plain, tables.remarks(self.tasks, self.unclicked_conversions))
        if self.report:
            yield terminal.plain(f"Report: {self.report}")


def evaluate(
    run: RunFolder,
    dataset: Annotated[
        Location | None,
        Flag("A version's folder, STORE@tag or STORE. By default, the run's own. For word2vec, a file.", "DATASET"),
    ] = None,
    *,
    split: Annotated[Split, Flag("The rows to score.")] = "test",
    by: By = None,
    gauc: Gauc = None,
    towers: Towers = None,
    plugin: Plugin = (),
) -> Evaluated | VectorScores:
    """Measure a run's AUC, log loss and calibration for each label, and its RMSE and MAE for each target.

    On the run's own data, this also draws RUN/report.html. A word2vec run is measured on a file of rated word pairs,
    or of analogies.
    """
    if split not in get_args(Split):
        raise UsageError(f"--split must be one of {', '.join(get_args(Split))}, not {split!r}.")
    opened = Run.open(run)
    if opened.record.settings.get("architecture") == "word2vec":
        if (split, by, gauc) != ("test", None, None):
            raise UsageError(f"{opened.folder} is a word2vec run, which takes no --split, --by or --gauc.")
        start()
        from ctrmill.train.vectors import evaluation as vectors

        return vectors.evaluate(opened, dataset)
    return measure(opened, dataset, split, by, gauc, towers, plugin)


def _check(run: Run, versions: Sequence[Version], split: Split, keys: Sequence[str | None]) -> None:
    newest = versions[-1]
    run.require_labels(newest)
    for key in (key for key in keys if key not in (None, *newest.manifest.schema.keys)):
        raise UsageError(
            f"{newest.path} has no key '{key}'. Its keys are: {', '.join(newest.manifest.schema.keys) or 'none'}. "
            "Add the column to `keys` in the recipe, prepare the same logs again, and name that dataset here."
        )
    filled = {name for version in versions for name, found in version.manifest.splits.items() if found.rows}
    if split not in filled:
        raise DataError(
            f"The {split} split of {newest.path} is empty. "
            f"Name another dataset, or give --split {' or '.join(sorted(filled, reverse=True))}."
        )


def measure(
    run: Run,
    dataset: Location | None,
    split: Split,
    by: str | None,
    gauc: str | None,
    towers: int | None,
    plugin: Locations = (),
    device: "Device" = "auto",
) -> Evaluated:
    versions = run.versions(dataset)
    _check(run, versions, split, (by, gauc))
    start(plugin)
    from ctrmill.train.devices import towers as devices
    from ctrmill.train.evaluation import splits

    found = splits.evaluate(run, versions, split, by, gauc, devices.Towers(towers, device))
    ids, main = tuple(version.manifest.id for version in versions), next(iter(found.tasks.values()))
    page = report.add(run, found) if ids == tuple(data.id for data in run.record.data) else None
    return Evaluated(
        rows=main.rows,
        auc=main.auc,
        logloss=main.logloss,
        calibration=main.calibration,
        gauc=main.gauc,
        split=split,
        versions=ids,
        step=found.step,
        by=by,
        gauc_by=gauc,
        tasks=found.tasks,
        unclicked_conversions=found.unclicked_conversions,
        report=page,
        rmse=main.rmse,
        mae=main.mae,
    )
