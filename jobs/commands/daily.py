"""`ctrmill daily`, `ctrmill status` and `ctrmill rollback`."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Annotated

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import GateError
from ctrmill.formats.core.storage import files, locks
from ctrmill.jobs.flags import Flag, Lines, Location, Shown
from ctrmill.jobs.nightly import enriching, page, telling
from ctrmill.jobs.nightly.days import Day
from ctrmill.jobs.nightly.health import Health, health, newest_judged
from ctrmill.jobs.nightly.job import Job, load
from ctrmill.jobs.nightly.night import Work, unrecorded
from ctrmill.jobs.nightly.pruning import prune
from ctrmill.jobs.nightly.state import JobState, Night
from ctrmill.train.inference.export.origin import Exports


@dataclass(frozen=True)
class Daily(Shown):
    nights: tuple[Night, ...]  # of this run
    unfinished: tuple[str, ...]  # the days that are not whole yet
    serving: str | None  # the export that is being served
    health: Health  # of the job, after them

    def lines(self) -> Lines:
        header = ("day", "status", "rows", "ids", "test AUC", "of the served", "export")
        rows = [(n.day, n.status, n.rows, n.ids, n.auc, n.served_auc, n.export) for n in self.nights]
        cells = [["" if cell is None else cell for cell in row] for row in rows]
        yield terminal.table(header, cells) if rows else "No day is new."
        yield from (f"{night.day}: {night.reason}" for night in self.nights if night.reason)
        if self.unfinished:
            yield f"Not finished yet: {', '.join(self.unfinished)}."
        yield self.health


@dataclass(frozen=True)
class RolledBack(Shown):
    path: str  # the copy, which is now being served
    restored: int  # the number that it is a copy of
    withdrawn: int

    def lines(self) -> Lines:
        yield f"{self.path} is a copy of export {self.restored}, and takes the place of {self.withdrawn}."


JobFile = Annotated[Location, Flag("A TOML file that describes the job.", "JOB.toml")]


def _to_do(job: Job, days: Sequence[Day], state: JobState, accepted: Collection[str]) -> list[Day]:
    """New days; failed and waiting ones, once something has changed for them; and those that are `accepted`.

    A day that has waited is in `enrich`'s state, and a later night may have trained on it. So it is not read again.
    """
    done, found, again = {night.day: night for night in state.nights}, [], set(accepted)
    waiting = [night for night in state.nights[-1:] if night.status == "skipped" and job.enrich]
    if unsettled := [*state.failing, *waiting]:
        now = job.stamp()
        again |= {night.day for night in unsettled if night.job != now}
    watched = {night.day for night in state.counted[-job.keep.days :]}
    for day in days:
        night = done.get(day.name)
        unused = night and night.status in ("failed", "skipped") and not night.state_run
        if not night or day.name in again or (unused and night.stamp != day.stamp()):
            found.append(day)
        elif day.name in watched and night.stamp != day.stamp() and not day.was_compressed:
            terminal.log.warning(f"{day.name} has changed since it was used, and is not read again.")
    return found


def _commit(job: Job, state: JobState) -> JobState:
    """Write the state, which commits a night. Should this run die, the next one does what follows from it."""
    state = state.withdrawing(Exports(job.serving).withdrawn())
    state.write(job.out)
    enriching.commit(job, state)
    prune(job, state)
    return state


def daily(
    job: JobFile,
    *,
    accept: Annotated[
        bool, Flag("Serve this run's models unchecked, starting with the last day if that was held or failed.")
    ] = False,
) -> Daily:
    """Take each new day of logs to a served model: enrich, prepare, check, train on, gate, export and prune.

    It may be killed at any point and run again. If a day fails its checks or the gate, the served model stays as it
    is, and the later days are still done. The exit code is then 4, as it is for as long as `status` finds a problem.
    """
    own = load(job)
    files.check_writable(own.out)
    exports = Exports(own.serving)
    exports.next_number()  # a place that cannot hold exports is refused before any work
    exports.require_format("retriever" if own.retrieves else own.export.get("format", "savedmodel"))
    days = own.days(JobState.read(own.out))
    with locks.lock(own.out, f"Another `daily` is working in {own.out}. Wait for it to end.") as check_lock:
        state = JobState.read(own.out)
        nights = list(unrecorded(own, state))
        if (state := reduce(JobState.after, nights, state)).nights:  # the last job may have been killed while it pruned
            state = _commit(own, state)
        for night in nights:
            telling.tell(own, files.absolute(job), night, state, days, ())
        used, present = {night.day for night in state.counted}, [day for day in days if day.files]
        finished = [day for day in present if day.name in used or day.is_finished(own.finished, day is present[-1])]
        last = (*state.nights[-1:], newest_judged(state, days)) if accept else ()
        accepted, before = {night.day for night in last if night and night.refused}, {n.day: n for n in state.nights}
        known = set()  # the days that fail as they did before. That is no news, once a later one is served
        for day in _to_do(own, finished, state, accepted):
            terminal.log.info(f"Working on {day.name}.")
            with terminal.collecting_warnings() as warnings:
                night = Work(own, state.without(day.name), day, days, accept, old := before.get(day.name)).run()
            if old and old.status == night.status == "failed" and (accept or old.stamp == night.stamp):
                known.add(day.name)
                night = replace(night, accepted=accept or old.accepted)
            nights.append(night)
            check_lock()  # a job that stalled may have been taken over
            state = _commit(own, state.after(night))
            telling.tell(own, files.absolute(job), night, state, days, warnings)
            gc.collect()  # a network's graphs are freed only with their cycles
        if accept and before:  # it covers what a person can have seen, and not the days that are new to this run
            seen = [day.name for day in days if day.name in before or day not in finished]
            state = _commit(own, state.accepting(before, seen[-1]))
        found = health(own, state, days)
        if state.nights:
            page.write(own, state, found)
    unfinished = tuple(day.name for day in present if day not in finished)
    result = Daily(tuple(nights), unfinished, found.serving, found)
    refused = [night.day for night in nights if night.refused and night.day not in known]
    if refused or found.problems:
        raise GateError(" ".join(found.problems) or f"No model was served for {', '.join(refused)}.", result)
    return result


def status(job: JobFile) -> Health:
    """Say whether a nightly job is healthy, as `daily` would. It does no work, and changes nothing.

    The exit code is 4 if the newest day failed or was held, the served model is too old, or days have stopped coming.
    """
    own = load(job)
    state = JobState.read(own.out).withdrawing(Exports(own.serving).withdrawn())
    found = health(own, state, own.days(state))
    if found.problems:
        raise GateError(" ".join(found.problems), found)
    return found


def rollback(
    serving: Annotated[Location, Flag("The folder of a model's numbered exports.", "SERVING_DIR")],
) -> RolledBack:
    """Serve the previous export again, as the next number. Run it twice to go back two.

    The next `daily` starts from that model and gates against it, and trains no more on the withdrawn model's day.
    """
    exports = Exports(files.absolute(serving))
    number, restored, withdrawn = exports.roll_back()
    return RolledBack(exports.at(number), restored, withdrawn)
