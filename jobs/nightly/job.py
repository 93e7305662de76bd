"""Reads and checks a nightly job's TOML file. docs/nightly.md describes it."""

import difflib
import posixpath
import shlex
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

from ctrmill.etl.enrich.clocks import DAY
from ctrmill.etl.enrich.spec import microseconds, read_spec
from ctrmill.formats.core.errors import UsageError, require_extra
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.digests import canonical, digest
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.recipe import Recipe, load_recipe
from ctrmill.formats.logs.finding.listing import find_logs
from ctrmill.formats.logs.finding.search import table_files
from ctrmill.jobs import flags
from ctrmill.jobs.commands.compare import compare
from ctrmill.jobs.commands.export import export
from ctrmill.jobs.commands.fit import fit, overrides, vector_pairs
from ctrmill.jobs.enrich import enrich
from ctrmill.jobs.nightly.dates import DateOrder
from ctrmill.jobs.nightly.days import Day, Finished, find_days, stamp
from ctrmill.jobs.nightly.state import WEEK, JobState, Night
from ctrmill.jobs.prepare import prepare
from ctrmill.train.evaluation.gate import Gate
from ctrmill.train.settings import RETRIEVAL_MODELS

STORE, RUNS, ENRICHED, ENRICH_STATE = "store", "runs", "enriched", "state"  # folders in a job's `out`
RETRIEVAL_DAYS = 28  # that a retrieval model trains on, as histories and the catalogue span days

Flags = dict[str, Any]

# By table: the command whose flags it holds, and those that the job sets itself.
_COMMANDS: dict[str, tuple[Callable[..., object], str]] = {
    "enrich": (enrich, "out state rebuild earlier since until overwrite"),
    "prepare": (prepare, "out valid test valid_from test_from parent vocabulary unlabelled keep_held_out carry"),
    "fit": (fit, "out resume overwrite warm_start plugin"),
    "gate": (compare, "gate split plugin"),
    "export": (export, "out plugin"),
}


@dataclass(frozen=True)
class Checks(Document):
    """How far a day may differ from earlier ones, before its logs are taken to be broken."""

    min_rows: float | None = None  # as a share of a quiet day's. By default 0.2, and after a week 0.5
    max_rate_change: float | None = None  # the factor by which a label's rate may move. By default 2, and then 1.5
    max_auc_drop: float = 0.1  # of the served model, on the day's test rows

    def __post_init__(self) -> None:
        too_tight = self.max_rate_change is not None and self.max_rate_change < 1
        if (self.min_rows or 0) < 0 or too_tight or self.max_auc_drop < 0:
            raise ValueError("min_rows and max_auc_drop must be 0 or more, and max_rate_change 1 or more")


@dataclass(frozen=True)
class Keep(Document):
    days: int = 7
    runs: int = 3
    exports: int = 3

    def __post_init__(self) -> None:
        if min(self.days, self.runs, self.exports) < 1:
            raise ValueError("days, runs and exports must each be 1 or more")


@dataclass(frozen=True, kw_only=True)
class Mlflow(Document):
    uri: str  # of a tracking server or a database, as MLflow spells it
    experiment: str = "ctrmill"


@dataclass(frozen=True, kw_only=True)
class Job(Document):
    logs: str  # a folder, each of whose entries is a day; or a glob, each of whose matches is
    out: str
    serving: str = ""  # by default, `serving` in `out`
    finished: Finished | None = None  # by default, "marker" for a folder and "always" for a file
    window: int | None = None  # days that a night trains on; see `replayed`
    dates: DateOrder | None = None  # how the days' names spell a date, where they could be read in two ways
    max_age: float | str = 3  # days, or a length of time such as "36h"
    after: tuple[str, ...] | str = ()  # a command to run after each night
    mlflow: Mlflow | None = None
    plugin: tuple[str, ...] = ()
    enrich: Flags = field(default_factory=dict)
    prepare: Flags = field(default_factory=dict)
    fit: Flags = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)
    gate: Flags = field(default_factory=dict)
    export: Flags = field(default_factory=dict)
    keep: Keep = field(default_factory=Keep)

    def __post_init__(self) -> None:
        if (self.window is not None and self.window < 1) or not self.max_days > 0:
            raise ValueError("window must be 1 or more, and max_age above 0")
        if isinstance(self.after, str):
            object.__setattr__(self, "after", tuple(shlex.split(self.after)))
        if self.enrich and "spec" not in self.enrich:
            raise ValueError("[enrich] needs a spec")

    @property
    def max_days(self) -> float:
        return microseconds("max_age", self.max_age) / DAY if isinstance(self.max_age, str) else self.max_age

    def replayed(self, state: JobState) -> list[Night]:
        """The served nights whose days the next one trains on again. By default, the last of them in the first week.

        A night has yesterday's evening and today's daytime. A young model would credit the difference to the weekday.
        """
        usual = RETRIEVAL_DAYS if self.retrieves else 1 + (len(state.served) < WEEK)
        return state.served[::-1][: (self.window or usual) - 1]

    @property
    def retrieves(self) -> bool:
        model = self.training()["model"]
        return (model.get("architecture") if isinstance(model, dict) else model) in RETRIEVAL_MODELS

    def at(self, *names: str) -> str:
        return files.join(self.out, *names)

    def days(self, state: JobState) -> list[Day]:
        """All the days, oldest first: those in the logs, and those that were done and have since been deleted."""
        return find_days(self.logs, [night.day for night in state.nights], self.dates)

    def recipe(self) -> Recipe:
        flags = self.prepare
        found = load_recipe(flags.get("recipe", "criteo"), flags.get("min_count"), flags.get("max_values"))
        return found.for_retrieval() if found.sequences else found

    def lineage(self, min_count: int | None = None) -> str:
        """Digest the settings that a version must share with its parent. When that changes, a new lineage starts.

        `min_count` is a version's own, which counts where the job gives none.
        """
        recipe = self.recipe()
        recipe = replace(recipe, min_count=recipe.min_count or min_count)
        return digest([canonical(recipe, "recipe"), float(self.prepare.get("negative_rate", 1))])[:16]

    def training(self) -> Flags:
        """Give the flags of `fit`, with the content of the model's file in place of its path."""
        model = self.fit["model"]
        return self.fit | {"model": documents.read_toml(model, "train.models") if "/" in model else model}

    def fit_flags(self) -> Flags:
        """Give the flags of `fit`. It validates only at an epoch's end, so the kept model has seen every row."""
        model = self.training()["model"]
        usual = {} if isinstance(model, dict) and "validations_per_epoch" in model else {"validations_per_epoch": 1}
        return self.fit | {"set": usual | overrides({"set": self.fit.get("set", ())}), "plugin": self.plugin}

    def stamp(self) -> str:
        """Digest the job, the files that it names and the side tables of `enrich`, to notice when one changes."""
        sides = list(map(_side_stamp, self.enrich.get("tables", {}).values()))
        return digest([repr(asdict(self)), self.lineage(), self.training(), sides])[:16]


def _side_stamp(logs: str) -> str:
    """Changes when a side table does: with a Delta or Iceberg table's snapshot, or else with its files."""
    return repr(found[0].snapshot) if (found := table_files(logs)) else stamp(find_logs([logs]))


def _placed(name: str, beside: str) -> str:
    """The absolute path of a `name` that the file `beside` gives."""
    return files.resolve(name, posixpath.dirname(beside))


def _checked(given: Flags, command: Callable[..., object], own: Collection[str], source: str) -> Flags:
    """Check a table against a command's flags. Those that the job sets itself are its `own`."""
    parameters = (each for each in flags.parameters(command) if each.kind is each.KEYWORD_ONLY and each.name not in own)
    kinds = {each.name: get_args(each.annotation)[0] for each in parameters if hasattr(each.annotation, "__metadata__")}
    found = {key.replace("-", "_"): value for key, value in given.items()}
    for key in (key for key in found if key not in kinds):
        near = difflib.get_close_matches(key, kinds, 1, 0.7)
        fix = "The job sets that itself" if key in own else f"Did you mean '{near[0]}'?" if near else ""
        raise UsageError(f"{source}: unknown key '{key}'. {fix or 'The keys are ' + ', '.join(kinds)}")
    return {key: documents.check(kinds[key], value, f"{source}: {key}") for key, value in found.items()}


def _place_files(tables: dict[str, Flags], path: str) -> None:
    """Make the paths in the tables absolute, and read the spec. `path` is the job's file."""
    enriching, fitting = tables["enrich"], tables["fit"]
    # With no model named, a night would inherit the served one's settings, even those that have left the job file.
    fitting.setdefault("model", "auto")
    for table, key in ((tables["prepare"], "recipe"), (fitting, "model")):
        if isinstance(name := table.get(key), str) and (name.endswith(".toml") or "/" in name):
            table[key] = _placed(name, path)
    if vectors := fitting.get("vectors"):
        fitting["vectors"] = {name: run and _placed(str(run), path) for name, run in vector_pairs(vectors)}
    if "latest" in enriching:
        enriching["latest"] = _placed(enriching["latest"], path)
    if isinstance(name := enriching.get("spec"), str):
        enriching["spec"] = documents.read_toml(path := _placed(name, path))
    if enriching:
        enriching["tables"] = read_spec(enriching["spec"], path)[1]


def load(location: files.Location) -> Job:
    """Read and check a job file. Its paths are taken from the file's own folder. Raises `UsageError`."""
    path = files.absolute(location)
    content = documents.read_toml(path)
    if "history" in content:
        raise UsageError(f"{path}: delete `history`. Counts now see all earlier days, unless the spec gives an `over`.")
    job = documents.check(Job, content, path)
    if job.mlflow:
        require_extra("mlflow", f"{path}, [mlflow]", "mlflow")
    tables = {
        table: _checked(getattr(job, table), command, own.split(), f"{path}, [{table}]")
        for table, (command, own) in _COMMANDS.items()
    }
    _place_files(tables, path)
    gate = tables["gate"]
    # Checked now, or the second night would refuse it.
    Gate(gate.get("min_gain"), gate.get("calibration"), (), gate.get("level", 0.95))
    logs, out = _placed(job.logs, path), _placed(job.out, path)
    serving = _placed(job.serving, path) if job.serving else files.join(out, "serving")
    if any(f"{folder}/".startswith(f"{logs}/") for folder in (out, serving)) or serving == out:
        raise UsageError(f"{path}: `out` and `serving` must be outside `logs`, and differ from each other.")
    plugin = tuple(_placed(each, path) if each.endswith(".py") else each for each in job.plugin)
    return replace(job, logs=logs, out=out, serving=serving, plugin=plugin, **tables)  # type: ignore[arg-type]
