"""Says whether a job needs a person. It reads no logs, so it gives the same answer until something changes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from ctrmill.jobs.flags import Lines, Shown
from ctrmill.jobs.nightly.days import Day, days_between
from ctrmill.jobs.nightly.job import Job
from ctrmill.jobs.nightly.state import WEEK, JobState, Night
from ctrmill.train.inference.export.origin import Exports

PAGE = "index.html"
_HOUR, _DAY = 3600, 86_400


@dataclass(frozen=True)
class Health(Shown):
    healthy: bool
    problems: tuple[str, ...]  # why it is not
    serving: str | None  # the export that is being served
    served_day: str | None  # the newest day that it was trained on
    newest_day: str | None  # in the logs
    age: int  # the days of logs from the one to the other
    page: str

    def lines(self) -> Lines:
        trained = f", trained up to {self.served_day}" if self.served_day else ""
        yield f"Serving {self.serving}{trained}." if self.serving else "Nothing is being served."
        verdict = "The job is healthy." if self.healthy else "The job needs attention."  # the error says why
        yield f"{verdict} Its nights are in {self.page}"


def newest_judged(state: JobState, days: Sequence[Day]) -> Night | None:
    """The night of the newest day that has passed or failed. A skipped or accepted one says nothing either way."""
    nights = {night.day: night for night in state.nights if not (night.status == "skipped" or night.accepted)}
    return next((nights[day.name] for day in reversed(days) if day.name in nights), None)


def _silence(job: Job, state: JobState, days: Sequence[Day]) -> Iterator[str]:
    """Say so if days used to come one by one, and none has come for `max_age`. A backfill comes all at once."""
    recorded = {night.day: night.arrived for night in state.nights}
    arrivals = [found for day in days[-WEEK - 1 :] if (found := day.arrived() or recorded.get(day.name))]
    gaps = [gap for gap in np.diff(arrivals).tolist() if gap > _HOUR / 2]
    if gaps and median(gaps) <= job.max_days * _DAY < (waited := time.time() - arrivals[-1]):
        yield f"No day has come since {days[-1].name}, {waited / _DAY:.1f} days ago (max_age). Check the logs."


def health(job: Job, state: JobState, days: Sequence[Day]) -> Health:
    """Judge a job from its state and the names of its days. What a person has accepted is no longer a problem."""
    exports, places, problems = Exports(job.serving), {day.name: at for at, day in enumerate(days)}, []
    served = max((night.day for night in state.served if night.day in places), key=places.__getitem__, default=None)
    accepted, start = (places.get(name or "", -1) for name in (state.accepted, served))
    if (newest := newest_judged(state, days)) and newest.refused:
        problems.append(f"No model was served for {newest.day}. {newest.reason}")

    def since(place: int) -> int:
        return days_between(days[max(place, 0) :]) + (place < 0)

    if since(max(start, accepted)) > job.max_days:
        what = f"The served model is {since(start)} days of logs old" if served else "No day has given a model"
        problems.append(f"{what} (max_age). See why the days up to {days[-1].name} are not served.")
    if accepted < len(days) - 1:
        problems += _silence(job, state, days)
    serving = next(map(exports.at, exports.numbers()[-1:]), None)
    last = days[-1].name if days else None
    return Health(not problems, tuple(problems), serving, served, last, since(start), job.at(PAGE))
