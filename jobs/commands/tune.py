"""`ctrmill tune`."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError, require_extra
from ctrmill.formats.core.storage import files
from ctrmill.jobs.commands import fit as fitting
from ctrmill.jobs.flags import Device, Flag, Lines, Location, Locations, Plugin, Shown, Towers
from ctrmill.jobs.starting import start
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.figures import Figures

DEFAULT_TRIALS = 30
_STATES = {"COMPLETE": "complete", "PRUNED": "pruned", "FAIL": "failed"}


@dataclass(frozen=True)
class Trial:
    number: int
    state: str  # complete, pruned, failed or unfinished
    value: float | None  # the monitored metric, on validation
    settings: dict[str, Any]  # those that it changed
    error: str | None


@dataclass(frozen=True)
class Tuned(Shown):
    path: str  # of the best run
    settings_file: str
    best: Trial
    valid: Figures
    trials: tuple[Trial, ...]

    def lines(self) -> Lines:
        counts, best = Counter(each.state for each in self.trials), self.best
        told = ", ".join(f"{counts[state]} {state}" for state in (*_STATES.values(), "unfinished") if counts[state])
        value = terminal.cell(best.value)
        yield f"Of {len(self.trials)} trials ({told}), number {best.number} is the best on validation: {value}."
        values = [(key, own if isinstance(own, float) else json.dumps(own)) for key, own in best.settings.items()]
        yield terminal.table(("setting", "value"), values) if values else "It has the model's own settings."
        yield f"Its run is {self.path}, and `fit --model {self.settings_file}` trains it again."


def tune(
    datasets: Annotated[Locations, Flag("As for `fit`. They need validation rows.", "DATASET...")],
    *,
    out: Annotated[Location, Flag("A local or mounted folder for the search. The best run is DIR/best.", "DIR")],
    model: fitting.Model = None,
    trials: Annotated[int | None, Flag("How many the search has in all. By default 30, unless --minutes.", "N")] = None,
    minutes: Annotated[float | None, Flag("Stop after so long, once a trial is complete.", "M")] = None,
    search: Annotated[
        Location | Mapping[str, Any] | None, Flag("A TOML file of settings' choices and ranges.", "FILE", str | None)
    ] = None,
    prune: Annotated[bool, Flag("Stop a trial that falls behind the median of the earlier ones.")] = True,
    set: fitting.Set = (),
    batch_size: fitting.BatchSize = None,
    epochs: fitting.Epochs = None,
    seed: fitting.FitSeed = None,
    towers: Towers = None,
    shard_tables: fitting.ShardTables = False,
    device: Device = "auto",
    plugin: Plugin = (),
) -> Tuned:
    """Search for a model's best settings on the validation rows.

    Run the same command again to go on after a kill, or several times at once to share the work.
    """
    arguments = dict(locals())
    require_extra("tune", "`tune`", "optuna", "tomli_w")
    if (trials is not None and trials < 1) or (minutes is not None and not minutes > 0):
        raise UsageError("--trials must be 1 or more, and --minutes above 0.")
    if files.is_uri(folder := files.absolute(out)):
        raise UsageError(f"A search is kept in a local or mounted folder, and not at {folder}. Choose another --out.")
    request = fitting.request_of(arguments, versions=fitting.open_versions(datasets), out=folder)
    start(plugin)
    from ctrmill.train.tuning import study
    from ctrmill.train.tuning.search import Search

    job = Search.open(request, search, minutes, prune)
    job.run(trials or (None if minutes else DEFAULT_TRIALS))
    found = [
        Trial(
            number,
            _STATES.get(trial.state.name, "unfinished"),
            None if trial.value is None else abs(trial.value),
            job.space.settings(trial.params),
            trial.user_attrs.get("error"),
        )
        for number, trial in enumerate(job.study.trials)
    ]
    if not (best := job.study.best):
        cause = next((f"Trial {each.number}: {each.error}" for each in found if each.error), "")
        raise DataError(f"No trial of {folder} is complete. {cause or 'Another process is still training them.'}")
    run = Run.open(files.join(folder, study.BEST))
    winner = found[job.study.number_of(best)]
    return Tuned(str(run.folder), files.join(folder, study.SETTINGS), winner, run.best.state.main, tuple(found))
