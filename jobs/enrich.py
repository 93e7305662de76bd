"""`ctrmill enrich`. This file is also a Spark application: `spark-submit jobs/enrich.py ARGS`."""

import sys
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Unpack

from ctrmill.etl.enrich.result import Enriched
from ctrmill.formats.core.errors import UsageError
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
    from ctrmill.etl.enrich.job import EnrichJob
    from ctrmill.etl.enrich.spec import read_spec
    from ctrmill.etl.request import check_max_rejected
    from ctrmill.formats.features.times import instant_of_flag
    from ctrmill.formats.logs.opening.frames import paths_or_frame
    from ctrmill.formats.logs.opening.log import Reading

    check_max_rejected(max_rejected)
    checked, paths = read_spec(spec)
    if unknown := set(tables or ()) - set(paths):
        raise UsageError(f"`tables` has '{min(unknown)}', and the spec's `logs` are: {', '.join(paths) or 'none'}.")
    sides = {name: paths_or_frame(given) for name, given in {**paths, **(tables or {})}.items()}
    latest, state = (None if each is None else files.absolute(each) for each in (latest, state))
    start, end = (
        None if time is None else instant_of_flag(flag, str(time), checked.format_of(), checked.zone)
        for flag, time in (("--since", since), ("--until", until))
    )
    inputs = checked, paths_or_frame(logs), paths_or_frame(earlier), sides, Reading(**flags)
    job = EnrichJob(*inputs, files.absolute(out), latest, state, start, end, max_rejected, overwrite, rebuild, commit)
    return job.run(spark, master)


if __name__ == "__main__":
    from ctrmill.jobs.cli import main

    main(["enrich", *sys.argv[1:]])
