"""`ctrmill fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.store.versions import Version, open_version
from ctrmill.jobs.flags import (
    Device,
    Flag,
    Lines,
    Location,
    Locations,
    Plugin,
    Shown,
    Towers,
    each,
    preset,
    shared_with,
)
from ctrmill.jobs.starting import start
from ctrmill.train.engine.timings import Profile
from ctrmill.train.runs.request import TrainRequest
from ctrmill.train.runs.run import Run
from ctrmill.train.settings import COVISIT, parse_assignments
from ctrmill.train.tasks.figures import UNDEFINED, Figures
from ctrmill.train.tasks.kinds import kind_of

_SETTINGS = "batch_size", "epochs", "part_count", "shuffle_buffer", "seed", "trainable"  # that have flags too

Model = Annotated[Location | None, preset("train.models", "auto. A --plugin adds its own names")]
Set = Annotated[
    Sequence[str] | Mapping[str, Any],
    Flag("Change one of the model's settings. May be repeated.", "KEY=VALUE", list[str]),
]
BatchSize = Annotated[int | None, Flag("Rows a step, over all towers.", "N")]
Epochs = Annotated[int | None, Flag("Passes over the training rows.", "N")]
MaxSteps = Annotated[int | None, Flag("Stop at this step, counted from the run's start.", "N")]
ShardTables = Annotated[bool, Flag("Give each tower only its share of the tables' rows.")]
FitSeed = Annotated[int | None, Flag("The seed of everything random. By default 0.", "S")]
Resume = Annotated[bool, Flag("Go on from the run's last checkpoint, if it has one.")]
Overwrite = Annotated[bool, Flag("Replace the run that is there, once the new one is ready to train.")]


@dataclass(frozen=True, kw_only=True)
class Fitted(Shown):
    path: str
    steps: int
    epochs: float
    towers: int = 0
    rows_per_second: float = 0.0
    valid: Figures  # at the last step
    best: Figures  # of the model that is kept
    best_step: int
    profile: Profile | None = None
    devices: tuple[str, ...] = ()  # of this host
    compiled: bool = False
    tasks: dict[str, Figures] = field(default_factory=dict)  # what it predicts, the main one first, as `best` is

    @staticmethod
    def of_run(run: Run) -> "Fitted":
        last, best = (run.record.last or run.best).state, run.best.state
        return Fitted(
            path=str(run.folder),
            steps=last.step,
            epochs=last.position.progress,
            valid=last.main or Figures(UNDEFINED),
            best=best.main or Figures(UNDEFINED),
            best_step=best.step,
            tasks=best.valid,
        )

    def lines(self) -> Lines:
        speed = f" at {self.rows_per_second:,.0f} rows/s" if self.rows_per_second else ""
        yield f"Trained {self.path}: {self.steps:,} steps ({self.epochs:.3g} epochs){speed}."
        yield from self._tables() if self.best.rows else ()
        yield from filter(None, [self.profile])

    def _tables(self) -> Lines:
        """Make a table for each kind of task, the main task's first."""
        main, *others = self.tasks
        models = [("last", self.steps, self.valid), ("best (kept)", self.best_step, self.best)]
        models += [(f"{name}, kept", self.best_step, self.tasks[name]) for name in others]
        for kind in dict.fromkeys(kind_of(found) for *_, found in models):
            title = f"validation of {main}" if kind is kind_of(self.best) else "validation"
            rows = [(*row, *(own[each.key] for each in kind.metrics)) for *row, own in models if kind_of(own) is kind]
            yield terminal.table((title, "step", *(metric.title for metric in kind.metrics)), rows)


def fitted(request: TrainRequest, plugin: Locations) -> Fitted:
    """Train the requested run. Only covisit, which is counted, does not load TensorFlow."""
    if request.architecture == COVISIT:
        from ctrmill.train.retrieval.counting import count

        return Fitted.of_run(count(request))
    start(plugin)
    from ctrmill.train.training import train

    trained = train(request)
    network, own = trained.network, Fitted.of_run(trained.run)
    return replace(
        own,
        towers=network.towers.count,
        rows_per_second=trained.total.rows_per_second,
        profile=trained.profile,
        devices=network.towers.names,
        compiled=network.compiled,
        tasks={task.name: Figures(UNDEFINED) for task in network.model.tasks} | own.tasks,
    )


def overrides(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a command's --set, and those of its flags that are settings, into one mapping of changed settings."""
    given = arguments.get("set", ())
    values = dict(given) if isinstance(given, Mapping) else parse_assignments(each(given))
    values |= {key: arguments[key] for key in _SETTINGS if arguments.get(key) is not None}
    values |= {key: False for key in ("shuffle", "tensorboard") if not arguments.get(key, True)}
    return {key: own.tolist() if isinstance(own, np.generic | np.ndarray) else own for key, own in values.items()}


def request_of(arguments: Mapping[str, Any], **own: Any) -> TrainRequest:
    """Make a request of a command's `arguments`, which have the names of `fit`'s. `own` takes the place of some."""
    return TrainRequest(**shared_with(TrainRequest, arguments) | own, overrides=overrides(arguments))


def open_versions(datasets: Locations) -> list[Version]:
    if not each(datasets):
        raise UsageError("Name at least one dataset version to train on.")
    return [open_version(dataset) for dataset in each(datasets)]


def vector_pairs(vectors: Sequence[str] | Mapping[str, Location]) -> list[tuple[str, Location]]:
    """Parse --vectors into pairs of a field and a run."""
    if isinstance(vectors, Mapping):
        return list(vectors.items())
    return [text.partition("=")[::2] for text in each(vectors)]


def _vector_runs(vectors: Sequence[str] | Mapping[str, Location]) -> dict[str, Run]:
    pairs = vector_pairs(vectors)
    if not all(run for _, run in pairs) or len(dict(pairs)) < len(pairs):
        raise UsageError("--vectors takes FIELD=RUN, such as item=runs/items, once for each field.")
    return {field: Run.open(run) for field, run in pairs}


def fit(
    datasets: Annotated[
        Locations, Flag("A version's folder, STORE@tag or STORE; or several of one lineage.", "DATASET...")
    ],
    *,
    out: Annotated[Location, Flag("The run's folder.", "RUN")],
    model: Model = None,
    set: Set = (),
    towers: Towers = None,
    shard_tables: ShardTables = False,
    batch_size: BatchSize = None,
    epochs: Epochs = None,
    max_steps: MaxSteps = None,
    part_count: Annotated[int | None, Flag("Train on each version's first N parts only.", "N")] = None,
    shuffle: Annotated[bool, Flag("Take the rows in a new order each epoch.")] = True,
    shuffle_buffer: Annotated[int | None, Flag("Rows that are shuffled together. By default 262,144.", "N")] = None,
    seed: FitSeed = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    warm_start: Annotated[Location | None, Flag("Start from the weights of this run that fit.", "RUN")] = None,
    vectors: Annotated[
        Sequence[str] | Mapping[str, Location],
        Flag("Start a field from a word2vec run. May be repeated.", "FIELD=RUN", list[str]),
    ] = (),
    trainable: Annotated[str | None, Flag("Freeze the weights that this regular expression misses.", "PATTERN")] = None,
    tensorboard: Annotated[bool, Flag("Write TensorBoard logs beside metrics.jsonl.")] = True,
    profile: Annotated[bool, Flag("Trace some steps, and print where their time goes.")] = False,
    watch: Annotated[
        str | None, Flag("Log statistics of the tensors that this regular expression finds.", "PATTERN")
    ] = None,
    device: Device = "auto",
    plugin: Plugin = (),
) -> Fitted:
    """Train a model on prepared data."""
    arguments, versions = dict(locals()), open_versions(datasets)
    older, folder = Run.open(warm_start) if warm_start is not None else None, files.absolute(out)
    files.check_writable(folder)
    request = request_of(arguments, versions=versions, out=folder, warm_start=older, vectors=_vector_runs(vectors))
    return fitted(request, plugin)
