"""`ctrmill recommend`."""

from dataclasses import dataclass
from typing import Annotated, Any, Unpack

import pyarrow as pa

from ctrmill.formats.logs.opening.log import Reading
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Device, Flag, Lines, OverwriteFile, ResultsFile, RunFolder, Shown, Towers
from ctrmill.train.inference import results_file
from ctrmill.train.runs.run import Run


@dataclass(frozen=True)
class Recommended(Shown):
    path: str
    rows: int  # in the file
    users: int
    popular: int  # users of whom the model knows nothing, and who got the commonest items
    events: int  # in the logs
    rejected: int
    single_events: int  # users with only one
    repeats: int  # events whose user had had the item before
    ties: int  # events at the same time as their user's previous one

    def lines(self) -> Lines:
        popular = f" The model knows nothing of {self.popular:,}, who get the commonest items." * bool(self.popular)
        yield f"Wrote {self.rows:,} rows for {self.users:,} users to {self.path}.{popular}"


def recommend(
    run: RunFolder,
    logs: reading.Logs,
    *,
    out: ResultsFile = None,
    top: Annotated[int, Flag("How many items each user gets.", "N")] = 10,
    items: Annotated[
        Any,
        Flag("Recommend only the items in this file. With their fields, new ones are found too.", "FILE", str | None),
    ] = None,
    include_seen: Annotated[bool, Flag("Recommend items that the user has had already too.")] = False,
    overwrite: OverwriteFile = False,
    towers: Towers = None,
    device: Device = "auto",
    **flags: Unpack[reading.Flags],
) -> Recommended | Any:
    """Give each user in the logs the best next items, from that user's events there.

    The file has the user's column, `rank`, `item` and `score`.
    \f
    In Python, `logs` and `items` may be pandas, Polars, Arrow or Spark frames. With no `out`, it gives an Arrow table.
    """
    from ctrmill.etl.stages import sorting
    from ctrmill.formats.logs.applying.events import ORDER
    from ctrmill.formats.logs.opening import frames
    from ctrmill.train.retrieval.recommending import Recommender

    def collected(given: Any) -> frames.PathsOrFrame:
        return frames.collected(frames.paths_or_frame(given))

    path = None if out is None else results_file.checked_path(out, overwrite)
    job = Recommender(Run.open(run), top, include_seen, None if items is None else collected(items))
    opened = job.reader.open(collected(logs), Reading(**flags))
    if path:
        results_file.require_apart(path, [*opened, *job.reader.item_logs])
    batches = job.batches(sorting.whole_runs(sorting.sort(job.events(opened), ORDER), "user"), towers, device)
    if path is None:
        return pa.Table.from_batches(batches, job.schema)
    results_file.write_results(path, job.schema, batches)
    return Recommended(path, events=job.reader.read.rows, rejected=job.reader.read.rejected, **job.counts)
