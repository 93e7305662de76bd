"""Reads and checks a nightly job's TOML file. docs/nightly.md describes it."""

import difflib
import posixpath
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

from ctrmill.etl.enrich.spec import Spec
from ctrmill.formats.core.errors import UsageError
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
from ctrmill.jobs.commands.fit import fit, vector_pairs
from ctrmill.jobs.enrich import enrich
from ctrmill.jobs.nightly.days import Finished, stamp
from ctrmill.jobs.prepare import prepare
from ctrmill.train.evaluation.gate import Gate

Flags = dict[str, Any]

# By table: the command whose flags it holds, and those that the job sets itself.
_COMMANDS: dict[str, tuple[Callable[..., object], str]] = {
    "enrich": (enrich, "out state earlier since until overwrite"),
    "prepare": (prepare, "out valid test valid_from test_from parent vocabulary unlabelled"),
    "fit": (fit, "out resume overwrite warm_start plugin"),
    "gate": (compare, "gate split plugin"),
    "export": (export, "out plugin"),
}


@dataclass(frozen=True)
class Checks(Document):
    """How far a day may differ from the last good one, before its logs are taken to be broken."""

    min_rows: float = 0.2  # as a share of that day's
    max_rate_change: float = 2.0  # the factor by which the first label's rate may rise or fall
    max_auc_drop: float = 0.1  # of the served model, from its own day's test rows to this day's

    def __post_init__(self) -> None:
        if self.min_rows < 0 or self.max_rate_change < 1 or self.max_auc_drop < 0:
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
class Job(Document):
    logs: str  # a folder, each of whose entries is a day; or a glob, each of whose matches is
    out: str
    serving: str = ""  # by default, `serving` in `out`
    finished: Finished | None = None  # by default, "marker" for a folder and "always" for a file
    window: int = 1  # days that a night trains on
    history: int = 30  # earlier days that `enrich` sees
    plugin: tuple[str, ...] = ()
    enrich: Flags = field(default_factory=dict)
    prepare: Flags = field(default_factory=dict)
    fit: Flags = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)
    gate: Flags = field(default_factory=dict)
    export: Flags = field(default_factory=dict)
    keep: Keep = field(default_factory=Keep)

    def __post_init__(self) -> None:
        if self.window < 1 or self.history < 0:
            raise ValueError("window must be 1 or more, and history 0 or more")
        if self.enrich and "spec" not in self.enrich:
            raise ValueError("[enrich] needs a spec")

    def at(self, *names: str) -> str:
        return files.join(self.out, *names)

    def recipe(self) -> Recipe:
        flags = self.prepare
        return load_recipe(flags.get("recipe", "criteo"), flags.get("min_count"), flags.get("max_values"))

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

    def stamp(self) -> str:
        """Digest the job, the files that it names and the side tables of `enrich`, to notice when one changes."""
        sides = list(map(_side_stamp, self.enrich.get("tables", {}).values()))
        return digest([repr(asdict(self)), self.lineage(), self.training(), sides])[:16]


def _side_stamp(logs: str) -> str:
    """Changes when a side table does: with a Delta or Iceberg table's snapshot, or else with its files."""
    return repr(found[0].snapshot) if (found := table_files(logs)) else stamp(find_logs([logs]))


def _placed(name: str, beside: str) -> str:
    return files.resolve(name, posixpath.dirname(beside))


def _checked(given: Flags, command: Callable[..., object], own: Collection[str], source: str) -> Flags:
    parameters = (each for each in flags.parameters(command) if each.kind is each.KEYWORD_ONLY and each.name not in own)
    kinds = {each.name: get_args(each.annotation)[0] for each in parameters if hasattr(each.annotation, "__metadata__")}
    found = {key.replace("-", "_"): value for key, value in given.items()}
    for key in (key for key in found if key not in kinds):
        near = difflib.get_close_matches(key, kinds, 1, 0.7)
        fix = "The job sets that itself" if key in own else f"Did you mean '{near[0]}'?" if near else ""
        raise UsageError(f"{source}: unknown key '{key}'. {fix or 'The keys are ' + ', '.join(kinds)}")
    return {key: documents.check(kinds[key], value, f"{source}: {key}") for key, value in found.items()}


def _place_files(tables: dict[str, Flags], path: str) -> None:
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
        enriching["tables"] = documents.check(Spec, enriching["spec"], path).side_paths(posixpath.dirname(path))


def load(location: files.Location) -> Job:
    """Read and check a job file. Its paths are taken from the file's own folder. Raises `UsageError`."""
    path = files.absolute(location)
    job = documents.check(Job, documents.read_toml(path), path)
    tables = {
        table: _checked(getattr(job, table), command, own.split(), f"{path}, [{table}]")
        for table, (command, own) in _COMMANDS.items()
    }
    _place_files(tables, path)
    Gate(tables["gate"].get("min_gain"), tables["gate"].get("calibration"), ())  # or the second night would refuse it
    logs, out = _placed(job.logs, path), _placed(job.out, path)
    serving = _placed(job.serving, path) if job.serving else files.join(out, "serving")
    if any(f"{folder}/".startswith(f"{logs}/") for folder in (out, serving)) or serving == out:
        raise UsageError(f"{path}: `out` and `serving` must be outside `logs`, and differ from each other.")
    plugin = tuple(_placed(each, path) if each.endswith(".py") else each for each in job.plugin)
    return replace(job, logs=logs, out=out, serving=serving, plugin=plugin, **tables)  # type: ignore[arg-type]
