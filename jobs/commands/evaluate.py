"""`ctrmill evaluate`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Unpack

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Device, Flag, Lines, Locations, Plugin, RunFolder, Shown, Towers, each
from ctrmill.jobs.starting import start
from ctrmill.train import report
from ctrmill.train.evaluation import sources
from ctrmill.train.report import tables
from ctrmill.train.report.findings import Ranking, Split
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import kind_of
from ctrmill.train.vectors.results import VectorScores

SplitFlag = Annotated[Split, Flag("The rows of a dataset version to score.")]
By = Annotated[
    str | Sequence[str] | None,
    Flag("Give every metric for each value of this key or field too. May be repeated.", "COLUMN", list[str] | None),
]
Gauc = Annotated[str | None, Flag("Give GAUC, over the groups of this key, such as the user.", "COLUMN")]

SHOWN_SEGMENTS = 20


@dataclass(frozen=True)
class Evaluated(Shown):
    rows: int  # this and the next four are the main task's
    auc: float | None
    logloss: float | None
    calibration: float | None
    gauc: float | None
    split: str  # "logs" for raw logs
    versions: tuple[str, ...]
    step: int
    by: str | tuple[str, ...] | None  # a tuple only if there are several
    gauc_by: str | None
    tasks: dict[str, Figures]
    unclicked_conversions: int | None  # for ESMM
    report: str | None  # the page, if it was drawn again
    rmse: float | None = None  # if the main task is a target, as is the next
    mae: float | None = None
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # 95%, of the main task's metrics
    rejected: int = 0  # rows of raw logs that could not be read
    seen: tuple[str, ...] = ()  # the raw logs that the run was trained or validated on
    accuracy: float | None = None  # if the main task is a label of several classes

    def lines(self) -> Lines:
        rows = f"the {self.split} split of {', '.join(self.versions)}" if self.versions else "these logs"
        yield f"The model of step {self.step:,} on {rows}:"
        yield from (terminal.table(*table) for table in tables.figures("task", self.tasks.items(), self.gauc_by))
        for name, task in self.tasks.items():
            for table in kind_of(task).tables(name, task):
                yield from ("", terminal.table(*table))
            for by, segments in tables.by_column(task).items():
                yield from ("", f"{name}, by {by}:")
                yield terminal.table(*tables.segments(segments[:SHOWN_SEGMENTS], by, self.gauc_by))
                if segments[SHOWN_SEGMENTS:]:
                    yield f"These are the {SHOWN_SEGMENTS} largest of {len(segments):,} segments. --json gives all."
        yield from tables.footnotes(self.tasks, self.gauc_by)
        yield from tables.remarks(self.tasks, self.unclicked_conversions)
        if self.report:
            yield f"Report: {self.report}"


def evaluate(
    run: RunFolder,
    dataset: Annotated[
        Any,
        Flag(
            "A version's folder, STORE@tag or STORE; or labelled raw logs. By default, the run's own data. "
            "For word2vec, a file.",
            "DATASET|LOGS",
            list[str],
        ),
    ] = None,
    *,
    split: SplitFlag = "test",
    by: By = None,
    gauc: Gauc = None,
    towers: Towers = None,
    device: Device = "auto",
    plugin: Plugin = (),
    **flags: Unpack[reading.Flags],
) -> Evaluated | VectorScores:
    """Measure each of a run's tasks on labelled rows, by metrics such as AUC, log loss and calibration.

    Each comes with a 95% interval. On the run's own data, this also draws RUN/report.html. A word2vec run is measured
    on a file of rated word pairs, or of analogies.
    \f
    In Python, the logs may be a pandas, Polars, Arrow or Spark frame. Its rows are scored in this process.
    """
    opened = Run.open(run)
    if opened.architecture != "word2vec":
        return measure(opened, dataset, split, by, gauc, towers, plugin, device, Reading(**flags))
    if split != "test" or by or gauc is not None or each(dataset)[1:]:
        raise UsageError(f"{opened.folder} is a word2vec run, which takes one file, and no --split, --by or --gauc.")
    start()
    from ctrmill.train.vectors import evaluation as vectors

    return vectors.evaluate(opened, next(iter(each(dataset)), None))


def refuse_segments(by: str | Sequence[str] | None, gauc: str | None) -> None:
    """Raise a `UsageError` if either flag is given, for a retrieval model."""
    if by or gauc is not None:
        raise UsageError("A retrieval model is measured over all users. Leave out --by and --gauc.")


def measure(
    run: Run,
    data: Any,
    split: Split,
    by: str | Sequence[str] | None,
    gauc: str | None,
    towers: int | None,
    plugin: Locations = (),
    device: Device = "auto",
    how: Reading | None = None,
    ranked: bool = True,
) -> Evaluated:
    """`evaluate`, for an opened run. On its own data, the report gets a ranking of the fields if `ranked`."""
    if data is None or (isinstance(data, list | tuple) and not data):
        data = [version.path for version in run.versions()]
    source, columns = sources.find(data, split, how or Reading()), tuple(dict.fromkeys(each(by)))
    ids: tuple[str, ...] = ()
    if isinstance(source, sources.StoredSplit):
        source = source.for_run(run)
        source.require(columns, [*each(gauc), *each(run.record.fields.schema.group)])
        ids = tuple(version.manifest.id for version in source.versions)
    own, ranking = ids == tuple(each.id for each in run.record.data), list[Ranking]()
    if run.retrieves:
        from ctrmill.train.retrieval.measuring import Cases

        refuse_segments(by, gauc)
        cases = Cases.open(run, source, towers, device)
        found, rejected, seen = cases.evaluation(), cases.rejected, () if own else cases.seen
        sources.warn_of_seen(run, seen)
    else:
        start(plugin)
        from ctrmill.train.devices import towers as devices
        from ctrmill.train.evaluation import measuring
        from ctrmill.train.importance import methods

        placed = devices.Towers(towers, device)
        found, rejected, seen = measuring.measure(run, source, columns, gauc, placed, own)
        ranking += methods.for_report(run, placed) if own and ranked else ()
    main = next(iter(found.tasks.values()))
    return Evaluated(
        **{each.name: main[each.name] for each in fields(Evaluated) if each.name in main},
        split=split if ids else "logs",
        versions=ids,
        step=found.step,
        by=columns if columns[1:] else next(iter(columns), None),
        gauc_by=gauc,
        tasks=found.tasks,
        unclicked_conversions=found.unclicked_conversions,
        report=report.add(run, found, *ranking) if own else None,
        rejected=rejected,
        seen=seen,
    )
