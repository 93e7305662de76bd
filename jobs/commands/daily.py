"""`ctrmill daily` and `ctrmill rollback`."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Annotated

from rich.console import Group, RenderableType

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import GateError
from ctrmill.formats.core.storage import files, locks
from ctrmill.jobs.flags import Flag, Location
from ctrmill.jobs.nightly.days import Day, find_days
from ctrmill.jobs.nightly.job import Job, load
from ctrmill.jobs.nightly.night import Work, unrecorded
from ctrmill.jobs.nightly.pruning import prune
from ctrmill.jobs.nightly.state import Night, State
from ctrmill.train.inference.export.origin import Exports


@dataclass(frozen=True)
class Daily:
    nights: tuple[Night, ...]  # of this run
    unfinished: tuple[str, ...]  # the days that are not whole yet
    serving: str | None  # the export that is being served

    def __rich__(self) -> Group:
        header = ("day", "status", "rows", "ids", "test AUC", "of the served", "export")
        rows = [(n.day, n.status, n.rows, n.ids, n.auc, n.served_auc, n.export) for n in self.nights]
        table = terminal.table(header, [["" if cell is None else cell for cell in row] for row in rows])
        lines = [f"{night.day}: {night.reason}" for night in self.nights if night.reason]
        lines += [f"Not finished yet: {', '.join(self.unfinished)}."] * bool(self.unfinished)
        lines += [f"Serving {self.serving}." if self.serving else "Nothing is being served."]
        return Group(table if rows else "No day is new.", *map(terminal.plain, lines))


@dataclass(frozen=True)
class RolledBack:
    path: str  # the copy, which is now being served
    restored: int  # the number that it is a copy of
    withdrawn: int

    def __rich__(self) -> RenderableType:
        return terminal.plain(
            f"{self.path} is a copy of export {self.restored}, and takes the place of {self.withdrawn}."
        )


def _to_do(job: Job, days: Sequence[Day], state: State, accept: bool) -> list[Day]:
    """New days; failed ones, once something has changed for them; and with `accept`, the last if it was not served."""
    done, found, now = {night.day: night for night in state.nights}, [], state.failing and job.stamp()
    again = {night.day for night in state.failing if night.job != now}
    again |= {night.day for night in state.nights[-1:] if accept and night.status in ("failed", "held")}
    watched = {night.day for night in state.counted[-job.keep.days :]}
    for day in days:
        night = done.get(day.name)
        if not night or day.name in again or (night.status in ("failed", "skipped") and night.stamp != day.stamp()):
            found.append(day)
        elif day.name in watched and night.stamp != day.stamp():
            terminal.log.warning(f"{day.name} has changed since it was used, and is not read again.")
    return found


def _commit(job: Job, state: State) -> State:
    state = state.withdrawing(Exports(job.serving).withdrawn())
    state.write(job.out)
    prune(job, state)
    return state


def daily(
    job: Annotated[Location, Flag("A TOML file that describes the job.", "JOB.toml")],
    *,
    accept: Annotated[
        bool, Flag("Serve this run's models unchecked, starting with the last day if that was held or failed.")
    ] = False,
) -> Daily:
    """Take each new day of logs to a served model: enrich, prepare, train on, gate, export and prune.

    It may be killed at any point and run again. If a day fails its checks or the gate, the served model stays as it
    is, the later days are still done, and the exit code is 4.
    """
    own = load(job)
    files.check_writable(own.out)
    exports = Exports(own.serving)
    exports.next_number()  # a place that cannot hold exports is refused before any work
    exports.require_format(own.export.get("format", "savedmodel"))
    days = find_days(own.logs)
    with locks.lock(own.out, f"Another `daily` is working in {own.out}. Wait for it to end.") as check_lock:
        state = State.read(own.out)
        nights = list(unrecorded(own, state))
        if (state := reduce(State.after, nights, state)).nights:  # the last job may have been killed while it pruned
            state = _commit(own, state)
        used = {night.day for night in state.counted}
        finished = [day for day in days if day.name in used or day.is_finished(own.finished, day is days[-1])]
        for day in _to_do(own, finished, state, accept):
            terminal.log.info(f"Working on {day.name}.")
            nights.append(Work(own, state.without(day.name), day, finished, accept).run())
            check_lock()  # a job that stalled may have been taken over
            state = _commit(own, state.after(nights[-1]))
            gc.collect()  # a network's graphs are freed only with their cycles
    served = [exports.at(number) for number in exports.numbers()[-1:]]
    unfinished = tuple(day.name for day in days if day not in finished)
    result = Daily(tuple(nights), unfinished, served[0] if served else None)
    if refused := [night.day for night in nights if night.status in ("failed", "held")]:
        raise GateError(f"No model was served for {', '.join(refused)}.", result)
    return result


def rollback(
    serving: Annotated[Location, Flag("The folder of a model's numbered exports.", "SERVING_DIR")],
) -> RolledBack:
    """Serve the previous export again, as the next number. Run it twice to go back two.

    The next `daily` starts from that model and gates against it, and trains no more on the withdrawn model's day.
    """
    exports = Exports(files.absolute(serving))
    number, restored, withdrawn = exports.roll_back()
    return RolledBack(exports.at(number), restored, withdrawn)
