"""Draws a job's index.html: its health, charts over the nights, the last day's checks, and a row for each night."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

from ctrmill.formats.core.storage import files
from ctrmill.jobs.nightly import checks
from ctrmill.jobs.nightly.health import Health
from ctrmill.jobs.nightly.job import RUNS, Job
from ctrmill.jobs.nightly.state import JobState, Night
from ctrmill.train.report import page
from ctrmill.train.report.charts import Chart, Line, chart
from ctrmill.train.tasks.figures import Figures, Metric
from ctrmill.train.tasks.kinds import kind_of

Value = Callable[[Night], float | None]


def _metric(tasks: dict[str, Figures] | None, task: str, metric: Metric) -> float | None:
    value: float | None = (tasks or {}).get(task, Figures()).get(metric.key)
    return value


def _charts(nights: Sequence[Night], watched: dict[str, Metric]) -> Iterator[Chart | None]:
    def line(name: str, style: str, value: Value) -> Line:
        return Line(name, [(night.number, found) for night in nights if (found := value(night)) is not None], style)

    def drawn(title: str, unit: str, *lines: Line) -> Chart | None:
        return chart(title, "night", unit, *lines, most=len(nights))  # an average would hide the one odd night

    yield drawn("Rows", "rows", line("", "main", lambda night: night.rows))
    for name in dict.fromkeys(name for night in nights for name in night.rates):
        yield drawn(f"Rate of {name}", "rate", line("", "main", lambda night: night.rates.get(name)))  # noqa: B023
    for task, metric in watched.items():
        new = line("the night's model", "main", lambda night: _metric(night.tasks, task, metric))  # noqa: B023
        old = line("the one before", "guide", lambda night: _metric(night.served_tasks, task, metric))  # noqa: B023
        yield drawn(f"{task}, on test rows", metric.title, old, new)


def _checks(state: JobState) -> Iterator[tuple[str, str, str, bool]]:
    """For the last night's signals, the failed ones first: the name, the value, the usual range, and if it failed."""
    for night in state.nights[-1:]:
        before = state.without(night.day)
        for name in sorted(night.signals, key=lambda name: name not in night.faults):
            yield name, checks.shown(night.signals[name]), str(checks.usual(before, name) or ""), name in night.faults


def write(job: Job, state: JobState, health: Health) -> None:
    nights = state.nights
    watched = {name: kind_of(task).watched for night in nights for name, task in (night.tasks or {}).items()}
    text = page.template("nightly/page.html", "ctrmill.jobs").render(
        name=job.out.rpartition("/")[2],
        health=health,
        now=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        nights=nights[::-1],
        counts=Counter(night.status for night in nights),
        rates=list(dict.fromkeys(name for night in nights for name in night.rates)),
        watched=watched,
        metric=_metric,
        charts=list(filter(None, _charts(nights, watched))),
        checks=list(_checks(state)),
        reports={entry.base_name for entry in files.children(job.at(RUNS))},
    )
    files.write_bytes(health.page, text.encode())
