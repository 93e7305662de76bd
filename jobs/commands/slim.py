"""`ctrmill slim`."""

import os
from dataclasses import dataclass, replace
from typing import Annotated, Any

from ctrmill.formats.core import terminal
from ctrmill.formats.core.storage import files, outputs
from ctrmill.jobs.commands.fit import FitSeed, MaxSteps, Set, request_of
from ctrmill.jobs.commands.rank import OwnDataset
from ctrmill.jobs.flags import Device, Flag, Lines, Location, Plugin, RunFolder, Shown, Towers
from ctrmill.jobs.starting import start
from ctrmill.train.runs.run import Run, holds_only_a_run
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import RANKING_METRICS

_TITLES = {
    "fields": "fields",
    "parameters": "parameters",
    "bytes": "bytes of weights",
    "rows_per_second": "rows/s, scoring",
}
for _key, _metric in RANKING_METRICS.items():
    _TITLES |= {f"valid_{_key}": f"validation {_metric.title}", _key: f"test {_metric.title}"}


@dataclass(frozen=True)
class Slimmed(Shown):
    path: str
    method: str
    kept: list[str]  # the most important first, as is the next
    removed: list[str]
    before: Figures  # from `slimming.compare`
    after: Figures

    def lines(self) -> Lines:
        pairs = ((title, self.before.get(key), self.after.get(key)) for key, title in _TITLES.items())
        rows = [(title, old, new, _change(old, new)) for title, old, new in pairs if None not in (old, new)]
        yield f"Wrote {self.path}. By {self.method}, it drops: {', '.join(self.removed)}."
        yield terminal.table(("", "before", "after", "change"), rows)


def _change(old: Any, new: Any) -> str:
    return f"{new - old:+.4f}" if isinstance(old, float) else f"{new / old - 1:+.0%}"


def slim(
    run: RunFolder,
    dataset: OwnDataset = None,
    *,
    out: Annotated[Location, Flag("The smaller run's folder.", "RUN2")],
    keep: Annotated[int | None, Flag("Keep this many fields.", "N")] = None,
    keep_numeric: Annotated[float | None, Flag("Or keep this share of the numeric fields.", "SHARE")] = None,
    keep_categorical: Annotated[float | None, Flag("And this share of the categorical ones.", "SHARE")] = None,
    method: Annotated[str, Flag("The method of `rank` to go by. It is run now, if it was not.", "NAME")] = "dropout",
    set: Set = (),
    epochs: Annotated[int | None, Flag("Passes of fine-tuning. By default 1.", "N")] = None,
    max_steps: MaxSteps = None,
    seed: FitSeed = None,
    overwrite: Annotated[bool, Flag("Replace a folder that holds only a run, once the new one is whole.")] = False,
    towers: Towers = None,
    device: Device = "auto",
    plugin: Plugin = (),
) -> Slimmed:
    """Remove a run's least important fields, with their table rows, and fine-tune what is left into a new run."""
    arguments, opened, folder = dict(locals()), Run.open(run), files.absolute(out)
    folder = folder if files.is_uri(folder) else os.path.realpath(folder)
    versions = opened.versions(dataset)
    request = request_of(arguments, versions=versions, out=folder, warm_start=opened, shard_tables=opened.best.sharded)
    if overwrite and holds_only_a_run(folder):
        outputs.require_room_beside(folder)
    else:
        outputs.require_new_folder(folder)
    start(plugin)
    from ctrmill.train.devices import towers as devices
    from ctrmill.train.importance import methods, slimming
    from ctrmill.train.runs.plan import choose_settings

    quotas = slimming.quotas(opened, keep, (keep_numeric, keep_categorical))
    choose_settings(request, None)  # ranking may take minutes, so bad settings are refused first
    placed = devices.Towers(towers, device)
    order = methods.order(opened, versions, method, placed, named=dataset is not None)
    removed = slimming.losers(order, quotas)
    smaller = slimming.fine_tune(replace(request, drop=removed))
    before, after = slimming.compare((opened, smaller), versions, placed)
    return Slimmed(folder, method, [name for name in order if name not in removed], removed, before, after)
