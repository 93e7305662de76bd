"""`ctrmill runs`."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.versions import MANIFEST
from ctrmill.jobs.flags import Flag, Lines, Locations, Shown, each
from ctrmill.train import report
from ctrmill.train.inference.export.origin import ORIGIN
from ctrmill.train.runs.run import RECORD, Run
from ctrmill.train.tasks.kinds import MEASURED, RANKING_METRICS
from ctrmill.train.tasks.list_metrics import MAP, MRR

MAX_DEPTH = 4
_JSON_ONLY = MRR.key, MAP.key  # so that the table fits a terminal


@dataclass(frozen=True)
class ListedRun:
    path: str
    model: str
    data: tuple[str, ...]  # the versions' ids
    task: str | None  # the main one, which the figures are of
    step: int | None  # of the model that is kept
    valid: dict[str, float | None]  # by metric
    test: dict[str, float | None]  # once `evaluate` has measured them
    settings: dict[str, Any]  # those that differ among the listed runs that have them

    @property
    def rank(self) -> tuple[float, ...]:
        """A key that sorts the best run first."""
        found = ((metric.sign, self.valid.get(key)) for key, metric in RANKING_METRICS.items())
        return tuple(float("inf") if value is None else -sign * value for sign, value in found)


@dataclass(frozen=True)
class Runs(Shown):
    runs: tuple[ListedRun, ...]  # the best on validation first
    unreadable: tuple[str, ...]

    def lines(self) -> Lines:
        top = os.path.commonprefix([run.path for run in self.runs]).rpartition("/")[0]  # noqa: RUF071
        figures = [("valid", key) for key in RANKING_METRICS if key not in _JSON_ONLY]
        figures += dict.fromkeys(("test", kind.metrics[0].key) for kind in MEASURED)
        shown = [
            (split, key) for split, key in figures if any(getattr(run, split).get(key) is not None for run in self.runs)
        ]
        rows = [
            (
                run.path.removeprefix(f"{top}/"),
                run.model,
                " ".join(version[:6] for version in run.data),
                *("" if (value := getattr(run, split).get(key)) is None else value for split, key in shown),
                " ".join(f"{key}={_spelled(value)}" for key, value in run.settings.items()),
            )
            for run in self.runs
        ]
        titles = (f"{split} {RANKING_METRICS[key].title}" for split, key in shown)
        yield terminal.table(("run", "model", "data", *titles, "settings that differ"), rows, top)


def _spelled(value: object) -> str:
    if value is None:
        return "unset"
    return f"{value:.3g}" if isinstance(value, float) else json.dumps(value, separators=(",", ":")).strip('"')


def _find(folder: str, depth: int = MAX_DEPTH) -> Iterator[str]:
    if files.exists(files.join(folder, RECORD)):
        yield from () if files.exists(files.join(folder, ORIGIN)) else [folder]  # a retrieval export is no run
    elif depth and not files.info(folder).is_file and not files.exists(files.join(folder, MANIFEST)):
        for name in sorted(entry.base_name for entry in files.children(folder) if not entry.is_file):
            yield from () if name.startswith(".") else _find(files.join(folder, name), depth - 1)


def _listed(run: Run) -> ListedRun:
    """Describe a run, with all its settings."""
    record, kept = run.record, run.record.best or run.record.last
    task, valid = next(iter(kept.state.valid.items()), (None, None)) if kept else (None, None)
    tested = report.evaluation(run, "test") if kept else None
    found = valid, next(iter(tested.tasks.values())) if tested else None
    figures = [{key: one.get(key) for key in RANKING_METRICS} if one else {} for one in found]
    settings = dict(record.settings)
    data, step = tuple(version.id for version in record.data), kept.state.step if kept else None
    return ListedRun(str(run.folder), settings.pop("architecture"), data, task, step, figures[0], figures[1], settings)


def runs(folders: Annotated[Locations, Flag("Runs, or folders that have runs in them.", "DIR...")]) -> Runs:
    """List runs, the best on validation first, with their data, metrics and the settings that differ."""
    found, unreadable = [], []
    held = {folder: list(_find(files.absolute(folder))) for folder in each(folders)}
    if empty := ", ".join(str(folder) for folder, paths in held.items() if not paths):
        message = f"No run is in {empty}, down to {MAX_DEPTH} levels."
        if not any(held.values()):
            raise UsageError(f"{message} Give the --out of `fit` or `tune`.")
        terminal.log.warning(message)
    for path in dict.fromkeys(chain(*held.values())):
        try:
            found.append(_listed(Run.open(path)))
        except DataError as error:
            terminal.log.warning(str(error))
            unreadable.append(path)
    listed = sorted(found, key=lambda run: run.rank)
    first = {key: value for run in listed for key, value in run.settings.items()}
    differing = {key for run in listed for key, value in run.settings.items() if value != first[key]}
    for run in listed:
        for key in run.settings.keys() - differing:
            del run.settings[key]
    if len({(run.data, run.task) for run in listed if run.task}) > 1:
        terminal.log.warning("These runs differ in data or task, so their figures may not be of the same rows.")
    return Runs(tuple(listed), tuple(unreadable))
