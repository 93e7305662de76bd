"""Enriches a night's day, going on from the state that the nights before it have left."""

from collections.abc import Sequence
from datetime import datetime
from itertools import takewhile

from ctrmill.etl.enrich import state as states
from ctrmill.etl.enrich.result import Enriched
from ctrmill.etl.enrich.spec import read_spec
from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.features import times
from ctrmill.jobs.enrich import enrich
from ctrmill.jobs.library import read_batches, write_batches
from ctrmill.jobs.nightly.days import Day
from ctrmill.jobs.nightly.job import ENRICH_STATE, ENRICHED, Flags, Job
from ctrmill.jobs.nightly.state import JobState
from ctrmill.train.tasks.signals import rate_name

_LATEST = ".latest"  # in the job's folder: the tables of `latest`, until the state that they go with is committed


def _named(days: Sequence[Day]) -> str:
    return days[0].name if len(days) == 1 else f"{len(days)} days, from {days[0].name} to {days[-1].name},"


def _after_spoiled(state: JobState, earlier: Sequence[Day], record: states.StateRecord) -> str | None:
    """The time from which rows are written, if some that were waiting have failed an earlier night with their labels.

    The state still holds them, as it does a day that waited and then failed. They would fail each later night too.
    """
    names = {day.name for day in earlier}
    failed = (night for night in state.failing if night.day in names)
    spoiled = (night for night in failed if night.state_run or {*map(rate_name, night.rates)} & {*night.faults})
    if not (since := max((night.next_since for night in spoiled if night.next_since), default=None)):
        return None
    held = times.isoformat(record.times[states.EVENTS].end + 1)
    terminal.log.info("The rows that had waited for a failed night are left out.")
    return min(since, held, key=datetime.fromisoformat)


def enrich_day(job: Job, state: JobState, day: Day, before: Sequence[Day], late: bool, accept: bool) -> Enriched:
    """Write the day's rows, and prepare the next state for `commit`. `before` are all the days before it.

    A state only goes forward. So a `late` day is enriched from the earlier logs, and the next night rebuilds the state
    from them; as does a night that finds no state, or one of another spec.
    """
    used = [night for night in reversed(state.nights) if night.status != "failed"]
    names = {night.day for night in used}
    earlier = [each for each in before if each.name in names]
    flags: Flags = job.enrich | {"out": job.at(ENRICHED), "overwrite": True, "latest": None}
    logs, gone = [path for each in earlier for path in each.files] or None, [each for each in earlier if not each.files]
    if late:
        if gone and not accept:
            raise DataError(
                f"It came after later days, and the logs of {_named(gone)} are gone, so its histories and counts would "
                "be cut short. Put them back, or run once with --accept."
            )
        return enrich(day.files, earlier=logs, **flags)
    flags |= {"state": job.at(ENRICH_STATE), "commit": False}
    record, spec = states.read_record(flags["state"]), read_spec(job.enrich["spec"])[0]
    missed = [night.day for night in takewhile(lambda night: not night.state_run, used) if night.late]
    if record and record.spec == states.spec_digest(spec) and (gone or not missed):
        if missed:
            terminal.log.warning(
                f"Histories and counts lack the late day {missed[0]}: the logs of {_named(gone)} are gone."
            )
        flags["since"] = _after_spoiled(state, before, record) if spec.outcomes else None
    else:
        if gone:
            terminal.log.warning(
                f"The state is built without {_named(gone)} whose logs are gone. Counts start after them."
            )
        elif earlier:
            terminal.log.info(f"Building the state from the logs of {len(earlier):,} earlier days.")
        since = next((night.next_since for night in used if night.next_since and spec.outcomes), None)
        flags |= {"earlier": logs, "since": since, "rebuild": True}
    flags["latest"] = job.enrich.get("latest") and job.at(_LATEST)
    if (done := enrich(day.files, **flags)).latest:
        files.write_bytes(job.at(_LATEST, f"run-{done.state_run}"), b"")
    return done


def commit(job: Job, state: JobState) -> None:
    """Move `enrich`'s state and its latest values on to the last night that counts. A failed night's are deleted."""
    run = next((night.state_run for night in reversed(state.nights) if night.state_run), None)
    if job.enrich:
        states.commit(job.at(ENRICH_STATE), run)
    mark = f"{_LATEST}/run-{run}"  # it is deleted first, so no table is ever copied in part
    if run and "latest" in job.enrich and files.exists(job.at(mark)):
        for name in (own.base_name for own in files.children(job.at(_LATEST)) if own.base_name.startswith("by-")):
            rows, path = read_batches(job.at(_LATEST, name)), files.join(job.enrich["latest"], name)
            write_batches(rows, path, format="parquet", compression="snappy", overwrite=True)
    WorkingCopy(job.out).remove(mark, _LATEST)
