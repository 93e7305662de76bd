"""`ctrmill enrich`. This file is also a Spark application: `spark-submit jobs/enrich.py ARGS`."""

import os
import posixpath
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from importlib.util import find_spec
from typing import Annotated, Any, Unpack

from rich.console import Group

from ctrmill.etl.enrich.result import Result
from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Flag, Location
from ctrmill.jobs.prepare import MaxRejected

SpecFile = Annotated[Location | Mapping[str, Any], Flag("A TOML file that says what to add.", "FILE", str)]
Earlier = Annotated[
    Any,
    Flag("Logs that histories and counts see, but that are not written. May be repeated.", "LOGS", list[str] | None),
]
Since = Annotated[
    str | date | None, Flag("Write the rows from this time on, those of --earlier too.", "TIME", str | None)
]
Until = Annotated[
    str | date | None, Flag("All logs are whole up to this time. By default, their latest.", "TIME", str | None)
]
Latest = Annotated[Location | None, Flag("Also write each key's latest histories and counts, for serving.", "DIR")]
Master = Annotated[str | None, Flag("A Spark master, or sc://HOST for Spark Connect. By default, local[*].", "URL")]


@dataclass(frozen=True)
class Enriched(Result):
    def __rich__(self) -> Group:
        lines = [f"Wrote {self.rows:,} rows of {len(self.columns):,} columns; {self.rejected:,} rows rejected."]
        if self.held_back:
            lines.append(
                f"Held back {self.held_back:,} recent rows. A later run gets them with --since {self.next_since}"
            )
        lines += [f"{place}: {share:.2%} of the rows have no match." for place, share in self.unmatched.items()]
        lines += [
            f"{name}: 1 in {count / max(self.rows, 1):.2%} of the rows." for name, count in self.positives.items()
        ]
        if derived := [name for name in self.labels if name not in self.positives]:
            lines.append(f"Made from the row's own outcome, so labels and not features: {', '.join(derived)}.")
        return Group(*map(terminal.plain, [*lines, *(f"Latest values: {path}" for path in self.latest), self.path]))


def enrich(
    logs: reading.Logs,
    *,
    spec: SpecFile,
    out: Annotated[Location, Flag("A new folder or URI, for Parquet files.", "DIR")],
    earlier: Earlier = None,
    since: Since = None,
    until: Until = None,
    latest: Latest = None,
    max_rejected: MaxRejected = 0.001,
    overwrite: Annotated[bool, Flag("Replace an earlier output.")] = False,
    master: Master = None,
    spark: Any = None,
    tables: Mapping[str, Any] | None = None,
    **flags: Unpack[reading.Flags],
) -> Enriched:
    """Add joins, labels, histories and counts to events, with no leak from the future.

    A row sees only what was known strictly before its own time. The output is Parquet, for `prepare` and `predict`.
    \f
    In Python, `logs` and `earlier` may be DataFrames, `spec` a dict, and `spark` is the session to run on. `tables`
    gives a DataFrame or other paths in place of a `logs` of the spec, as in `{"items.csv": items}`.
    """
    from ctrmill.etl.engines.choice import find_session
    from ctrmill.etl.engines.installed import LEAST_SPARK, require
    from ctrmill.etl.enrich.request import EnrichRequest
    from ctrmill.etl.enrich.spec import Spec
    from ctrmill.etl.request import check_max_rejected
    from ctrmill.formats.logs.opening import frames
    from ctrmill.formats.logs.opening.log import Reading

    check_max_rejected(max_rejected)
    if isinstance(spec, Mapping):
        checked, folder = documents.check(Spec, dict(spec), "The spec"), os.getcwd()
    else:
        checked = documents.check(Spec, documents.read_toml(spec), os.fspath(spec))
        folder = posixpath.dirname(files.absolute(spec))
    paths = checked.side_paths(folder)
    if unknown := set(tables or ()) - set(paths):
        raise UsageError(f"`tables` has '{min(unknown)}', and the spec's `logs` are: {', '.join(paths) or 'none'}.")
    sides = {name: frames.paths_or_frame(given) for name, given in {**paths, **(tables or {})}.items()}
    new, old = frames.paths_or_frame(logs), frames.paths_or_frame(earlier)
    out, latest = files.absolute(out), None if latest is None else files.absolute(latest)
    if not new:
        raise UsageError("No logs were given. Name a file, a folder or a glob.")
    if latest and f"{latest}/".startswith(f"{out}/"):
        raise UsageError("--latest must be outside --out, or `prepare` would read its files as logs.")
    if not find_spec("pyspark"):
        raise UsageError("`enrich` needs PySpark: `pip install 'ctrmill[spark]'`, or your cluster's spark-submit.")
    require(None, LEAST_SPARK, "`enrich`")  # an older one would fail in the import below
    from ctrmill.etl.enrich import job

    start, end = (None if time is None else str(time) for time in (since, until))
    request = EnrichRequest(
        checked, new, old, sides, Reading(**flags), out, latest, start, end, max_rejected, overwrite
    )
    return Enriched(**vars(job.run(request, spark or find_session([new, old, *sides.values()]), master)))


if __name__ == "__main__":
    from ctrmill.jobs.cli import main

    main(["enrich", *sys.argv[1:]])
