"""`ctrmill synth`."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError, require_choice
from ctrmill.formats.core.storage import files, outputs
from ctrmill.formats.core.storage.publisher import new_folder
from ctrmill.formats.synthetic import events
from ctrmill.formats.synthetic.fields import MAX_DAYS
from ctrmill.formats.synthetic.writer import WORLDS, SyntheticLog, Truths
from ctrmill.jobs.flags import Flag, Lines, Location, OverwriteFile, Shown
from ctrmill.train.tasks.auc import LogitCounts

Kind = Literal["criteo", "funnel", "events"]

_EXACT_LOGITS = 1 << 17  # beyond so many, close ones are merged


@dataclass(frozen=True)
class Generated(Shown):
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

    def lines(self) -> Lines:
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
        yield terminal.table(("generated", self.path), shown)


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
    ending, total = ".tsv.gz" if path.lower().endswith(".gz") else ".tsv", rows * (days or 1)
    counts = LogitCounts(_EXACT_LOGITS), LogitCounts(_EXACT_LOGITS)  # of clicks, and of conversions

    def report(truths: Truths) -> None:
        for own, (labels, logits) in zip(counts, truths, strict=False):
            own.add(labels.astype(np.float64), logits, np.ones(len(labels)))
        advance(len(truths[0][0]))

    with (
        new_folder(path) if is_folder else nullcontext("") as folder,
        terminal.progress("Generating", total) as advance,
    ):
        if kind == "events":
            events.write(folder, rows, days or 1, seed, report)
        for day in range(days or 1) if kind in WORLDS else ():
            SyntheticLog(kind, rows, seed, day).write(f"{folder}/day_{day:03d}{ending}" if days else path, report)
        made = sorted(Path(folder).rglob("*.*")) if is_folder else []
        sizes = {f"{path}/{file.relative_to(folder)}": file.stat().st_size for file in made}
    sizes = sizes or {path: files.info(path).size}
    click, conversion = map(_rate_and_auc, counts)
    roles = events.ROLES if kind == "events" else WORLDS[kind].roles
    return Generated(path, tuple(sizes), total, sum(sizes.values()), *click, *conversion, **vars(roles))


def _check_request(rows: int, kind: str, days: int | None, seed: int) -> None:
    if rows < 1:
        raise UsageError(f"--rows must be 1 or more, not {rows}.")
    require_choice("--kind", kind, Kind)
    if days is not None and not 1 <= days <= MAX_DAYS:
        raise UsageError(f"--days must be from 1 to {MAX_DAYS}, not {days}.")
    if seed < 0:
        raise UsageError(f"--seed must be 0 or more, not {seed}.")


def _rate_and_auc(counts: LogitCounts) -> tuple[float | None, float | None]:
    (rows,), (positives,), _ = counts.totals()
    return float(positives / rows) if rows else None, float(counts.aucs()[0][0]) if 0 < positives < rows else None
