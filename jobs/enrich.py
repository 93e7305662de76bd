"""`ctrmill enrich`. This file is also a Spark application: `spark-submit jobs/enrich.py ARGS`."""

import os
import posixpath
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from itertools import permutations
from typing import Annotated, Any, Unpack

from rich.console import Group

from ctrmill.etl.enrich.result import Result
from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Flag, Location
from ctrmill.jobs.prepare import Master, MaxRejected

SpecFile = Annotated[Location | Mapping[str, Any], Flag("A TOML file that says what to add.", "FILE", str)]
Earlier = Annotated[
    Any,
    Flag("Logs that histories and counts see, but that are not written. May be repeated.", "LOGS", list[str] | None),
]
Since = Annotated[
    str | date | None, Flag("Write the rows from this time on, those of --earlier too.", "TIME", str | None)
]
Until = Annotated[
    str | date | None,
    Flag("All logs are whole up to this time. By default, each up to its own last.", "TIME", str | None),
]
Latest = Annotated[Location | None, Flag("Also write each key's latest histories and counts, for serving.", "DIR")]
StateFolder = Annotated[Location | None, Flag("Go on from the state in this folder or URI, and leave the next.", "DIR")]


@dataclass(frozen=True)
class Enriched(Result):
    def __rich__(self) -> Group:
        lines = [f"Wrote {self.rows:,} rows of {len(self.columns):,} columns; {self.rejected:,} rows rejected."]
        if self.held_back:
            cause = f", which wait for more of {self.held_by}" if self.held_by else ""
            lines.append(f"Held back {self.held_back:,} recent rows{cause}.")
            flag = f"--state {self.state}" if self.state else f"--since {self.next_since}"
            lines.append(f"A later run gets them with {flag}")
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
    state: StateFolder = None,
    rebuild: Annotated[bool, Flag("Start the state anew from these logs, and replace the one that is there.")] = False,
    earlier: Earlier = None,
    since: Since = None,
    until: Until = None,
    latest: Latest = None,
    max_rejected: MaxRejected = 0.001,
    overwrite: Annotated[bool, Flag("Replace an earlier output.")] = False,
    master: Master = None,
    spark: Any = None,
    tables: Mapping[str, Any] | None = None,
    commit: bool = True,
    **flags: Unpack[reading.Flags],
) -> Enriched:
    """Add joins, labels, histories and counts to events, with no leak from the future.

    A row sees only what was known strictly before its own time. The output is Parquet, for `prepare` and `predict`.
    \f
    In Python, `logs` and `earlier` may be DataFrames, `spec` a dict, and `spark` is the session to run on. `tables`
    gives a DataFrame or other paths in place of a `logs` of the spec, as in `{"items.csv": items}`. With
    `commit=False`, the state stays as it is; `daily` moves it on only once a night has passed its checks.
    """
    from ctrmill.etl.engines.choice import find_session
    from ctrmill.etl.enrich import job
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
    out = files.absolute(out)
    latest, state = (None if each is None else files.absolute(each) for each in (latest, state))
    if not new:
        raise UsageError("No logs were given. Name a file, a folder or a glob.")
    if rebuild and not state:
        raise UsageError("--rebuild is for a state. Name its folder with --state.")
    for (flag, inner), (other, outer) in permutations({"--out": out, "--latest": latest, "--state": state}.items(), 2):
        if inner and outer and other != "--latest" and f"{inner}/".startswith(f"{outer}/"):
            raise UsageError(f"{flag} must be outside {other}, which holds only its own files.")
    start, end = (None if time is None else str(time) for time in (since, until))
    request = EnrichRequest(
        checked,
        new,
        old,
        sides,
        Reading(**flags),
        out,
        latest,
        state,
        start,
        end,
        max_rejected,
        overwrite,
        rebuild,
        commit,
    )
    return Enriched(**vars(job.run(request, spark or find_session([new, old, *sides.values()]), master)))


if __name__ == "__main__":
    from ctrmill.jobs.cli import main

    main(["enrich", *sys.argv[1:]])
