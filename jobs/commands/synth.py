"""`ctrmill synth`."""

from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from rich.console import RenderableType

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError, require_choice
from ctrmill.formats.core.storage import files, outputs
from ctrmill.formats.core.storage.publisher import new_folder
from ctrmill.formats.synthetic import events
from ctrmill.formats.synthetic.fields import MAX_DAYS, Floats
from ctrmill.formats.synthetic.writer import WORLDS, SyntheticLog
from ctrmill.jobs.flags import Flag, Location, OverwriteFile
from ctrmill.train.tasks.auc import LogitCounts

Kind = Literal["criteo", "funnel", "events"]


@dataclass(frozen=True)
class Generated:
    path: str
    files: tuple[str, ...]
    rows: int
    bytes: int
    click_rate: float | None
    best_auc: float | None  # of the true probabilities, on these rows
    conversion_rate: float | None  # this and the next are among clicked rows, in funnel logs
    best_conversion_auc: float | None
    strong: tuple[str, ...]
    pair: tuple[str, ...]
    weak: tuple[str, ...]
    noise: tuple[str, ...]

    def __rich__(self) -> RenderableType:
        facts = {
            "rows": self.rows,
            "files": len(self.files),
            "bytes": self.bytes,
            "click rate": self.click_rate,
            "best attainable AUC": self.best_auc,
            "conversions per click": self.conversion_rate,
            "best conversion AUC": self.best_conversion_auc,
            "strong fields": " ".join(self.strong),
            "strong only as a pair": " ".join(self.pair),
            "weak fields": " ".join(self.weak),
            "noise fields": " ".join(self.noise),
        }
        shown = [(name, terminal.cell(value)) for name, value in facts.items() if value not in (None, "")]
        return terminal.table(("generated", self.path), shown)


def synth(
    *,
    rows: Annotated[int, Flag("How many rows; with --days, in each day.", "N")],
    out: Annotated[Location, Flag("A file, gzipped if it ends in .gz; a folder for --days or events.", "PATH")],
    kind: Annotated[Kind, Flag("Criteo's shape; a shop's clicks and conversions; or tables for `enrich`.")] = "criteo",
    days: Annotated[int | None, Flag("Write one file a day, with drift and new values.", "N")] = None,
    seed: Annotated[int, Flag("Picks the rows. The planted signal is the same for every seed.", "S")] = 0,
    overwrite: OverwriteFile = False,
) -> Generated:
    """Generate click logs with a planted signal, and report the best AUC that a model could reach."""
    path, is_folder = files.absolute(out), days is not None or kind == "events"
    _check_request(rows, kind, days, seed)
    if is_folder:
        outputs.require_new_folder(path)
    else:
        outputs.require_new_file(path, overwrite)
    ending = ".tsv.gz" if path.lower().endswith(".gz") else ".tsv"
    names = events.names(days or 1) if kind == "events" else [f"day_{day:03d}{ending}" for day in range(days or 0)]
    total, size, outcomes = rows * (days or 1), 0, np.zeros(())
    with (
        new_folder(path) if is_folder else nullcontext(path) as folder,
        terminal.progress("Generating", total) as advance,
    ):
        if kind == "events":
            writers = [events.write(folder, rows, days or 1, seed)]
        else:
            paths = [files.join(folder, name) for name in names] or [path]
            writers = [SyntheticLog(kind, rows, seed, day).write(file) for day, file in enumerate(paths)]
        for writer in writers:
            with closing(writer) as blocks:
                for block in blocks:
                    size, outcomes = size + len(block.content), outcomes + block.outcomes
                    advance(block.rows)
    written = tuple(files.join(path, name) for name in names) or (path,)
    click, conversion = _rate_and_auc(outcomes[0]), _rate_and_auc(outcomes[1]) if len(outcomes) > 1 else (None, None)
    roles = events.ROLES if kind == "events" else WORLDS[kind].roles
    return Generated(path, written, total, size, *click, *conversion, **vars(roles))


def _check_request(rows: int, kind: str, days: int | None, seed: int) -> None:
    if rows < 1:
        raise UsageError(f"--rows must be 1 or more, not {rows}.")
    require_choice("--kind", kind, Kind)
    if days is not None and not 1 <= days <= MAX_DAYS:
        raise UsageError(f"--days must be from 1 to {MAX_DAYS}, not {days}.")
    if seed < 0:
        raise UsageError(f"--seed must be 0 or more, not {seed}.")


def _rate_and_auc(counts: Floats) -> tuple[float | None, float | None]:
    """From rows counted by label and by rising bin of the true logit."""
    labels, bins = np.indices(counts.shape).reshape(2, -1)
    rate = float(counts[1].sum() / counts.sum()) if counts.any() else None
    (auc,), _ = LogitCounts().add(labels, bins, counts.ravel()).aucs()
    return rate, None if np.isnan(auc) else float(auc)
