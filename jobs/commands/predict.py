"""`ctrmill predict`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Unpack

from ctrmill.formats.core import terminal
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Device, Flag, Lines, OverwriteFile, Plugin, ResultsFile, RunFolder, Shown, Towers, each
from ctrmill.jobs.starting import start
from ctrmill.train.inference.results_file import checked_path
from ctrmill.train.runs.run import Run

_SHOWN_FIELDS = 10


@dataclass(frozen=True)
class Predicted(Shown):
    path: str
    rows: int  # in the logs, and so in the file
    scored: int
    rejected: int
    unseen: dict[str, float]  # by field with a vocabulary: the share of its values that have no id of their own
    unreadable: dict[str, int]  # by numeric field, where there are any
    rare_in_training: dict[str, float]  # what `unseen` was for the training rows

    def lines(self) -> Lines:
        yield f"Wrote {self.rows:,} rows to {self.path}: {self.scored:,} with a score."
        highest = sorted(self.unseen.items(), key=lambda item: -item[1])[:_SHOWN_FIELDS]
        if rates := [(name, rate, self.rare_in_training[name]) for name, rate in highest if rate]:
            yield terminal.table(("fields with the most", "share unseen or rare", "in training"), rates)


def predict(
    run: RunFolder,
    logs: reading.Logs,
    *,
    out: ResultsFile = None,
    keep: Annotated[Sequence[str], Flag("Copy a column of the logs to the file. May be repeated.", "COLUMN")] = (),
    overwrite: OverwriteFile = False,
    towers: Towers = None,
    device: Device = "auto",
    plugin: Plugin = (),
    **flags: Unpack[reading.Flags],
) -> Predicted | Any:
    """Score raw logs, labelled or not, in their order. A row that cannot be read gets a reason in place of a score.
    \f
    In Python, `logs` may be a pandas, Polars, Arrow or Spark frame. With no `out`, the result is an Arrow table; or,
    for a Spark frame, a Spark frame that the executors score.
    """
    from ctrmill.formats.logs.opening import frames

    opened, how, given = Run.open(run), Reading(**flags), frames.paths_or_frame(logs)
    path = None if out is None else checked_path(out, overwrite)
    start(plugin)
    from ctrmill.jobs import spark_scoring
    from ctrmill.train.devices import towers as devices
    from ctrmill.train.inference import predict_output

    if path is None:
        if isinstance(given, frames.Frame) and given.sparkSession:
            return spark_scoring.predict(opened, given, each(keep), how, each(plugin))
        return predict_output.to_table(opened, given, each(keep), how, devices.Towers(towers, device))
    scored = predict_output.to_file(opened, given, path, each(keep), how, devices.Towers(towers, device))
    unseen, trained = ({name: shares[side] for name, shares in scored.drift.unseen.items()} for side in (0, 1))
    rejected = scored.rows - scored.scored
    return Predicted(path, scored.rows, scored.scored, rejected, unseen, dict(scored.drift.unreadable), trained)
