"""Judges a day's logs by earlier days. The gate cannot: a model that has learned broken labels wins on those labels."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from ctrmill.formats.core import terminal
from ctrmill.jobs.nightly.job import Checks
from ctrmill.jobs.nightly.state import WEEK, JobState, Night
from ctrmill.train import report
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import kind_of
from ctrmill.train.tasks.signals import Signal

SURE = 4.5  # standard errors. A day has hundreds of signals, and none of them should fail by chance
MAX_SCALE_CHANGE, MAX_ROWS_GROWTH = 5, 4
MAX_SHARE_LOST, LEAST_SHARE_LOST = 0.15, 0.1  # a share may fall by that part of itself, or by that much


@dataclass(frozen=True)
class Usual:
    """The range of a figure over past days: from a typical week's lowest day to its highest.

    So a weekend is within it, a holiday does not widen it, and it lags about a month behind a slow slide.
    """

    low: float
    high: float
    days: int

    @staticmethod
    def of(values: Sequence[float]) -> "Usual":
        """`values` come newest first. Until there is a whole week, all count as one."""
        weeks = [values[start : start + WEEK] for start in range(0, len(values) - WEEK + 1, WEEK)] or [values]
        return Usual(median(map(min, weeks)), median(map(max, weeks)), len(values))

    def __str__(self) -> str:
        return shown(self.low) if shown(self.low) == shown(self.high) else f"{shown(self.low)} to {shown(self.high)}"


def shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def usual(state: JobState, name: str, lineage: str | None = None) -> Usual | None:
    """The range of a signal: on all the standard's days, or only on those of one `lineage`."""
    nights = (night for night in state.standard(name) if lineage in (None, night.lineage))
    values = [night.signals[name] for night in nights if name in night.signals]
    return Usual.of(values) if values else None


def _rate_change(limits: Checks, days: int) -> float:
    return limits.max_rate_change or (1.5 if days >= WEEK else 2)


def _limits(signal: Signal, past: Usual, limits: Checks) -> tuple[float, float, str]:
    """The least and the most that a signal may be, and the key of the job that says so."""
    low, high = past.low, past.high
    if signal.rule == "rows":  # until a week has passed, a weekend may be yet to come
        share = limits.min_rows if limits.min_rows is not None else 0.5 if past.days >= WEEK else 0.2
        return low * share, high * MAX_ROWS_GROWTH if past.days >= WEEK else math.inf, "min_rows"
    if signal.rule in ("rate", "size"):
        return low / (factor := _rate_change(limits, past.days)), high * factor, "max_rate_change"
    if signal.rule in ("scale", "count"):
        return low / MAX_SCALE_CHANGE, high * MAX_SCALE_CHANGE if signal.rule == "scale" else math.inf, ""
    lost = low if signal.rule == "known" and past.days < 3 else max(low * MAX_SHARE_LOST, LEAST_SHARE_LOST, high - low)
    return max(low - lost, low / 10), math.inf, ""


def _is_chance(signal: Signal, expected: float) -> bool:
    """Whether so few rows could differ so much from what is `expected` by chance."""
    if signal.rows:
        variance = max(expected * (1 - expected), signal.value * (1 - signal.value)) / signal.rows
        return abs(signal.value - expected) < SURE * math.sqrt(variance)
    return bool(signal.error) and abs(math.log(signal.value / expected)) < SURE * signal.error


def of_signals(
    signals: Iterable[Signal], state: JobState, limits: Checks, gap: int, lineage: str | None = None
) -> Iterator[tuple[str, str]]:
    """Yield the name and the fault of each signal that is out of its range. The last counted day was `gap` days ago.

    A new `lineage` starts with a small vocabulary, so the values that it knows are compared only with its own days'.
    """
    for signal in signals:
        if past := usual(state, signal.name, lineage if signal.rule == "known" else None):
            if signal.rule == "known":  # where values come and go, each day that was not counted leaves fewer known
                past = Usual(past.low**gap, past.high**gap, past.days)
            least, most, key = _limits(signal, past, limits)
            nearest = past.low if signal.value < least else past.high
            if not (least <= signal.value <= most or _is_chance(signal, nearest)):
                setting = f" ({key})" if key and (signal.rule != "rows" or signal.value < least) else ""
                yield signal.name, f"Its {signal.name} is {shown(signal.value)}, and is usually {past}{setting}."
        elif signal.rule == "rate" and signal.value in (0, 1):
            yield signal.name, f"Its {signal.name} is {signal.value:g}, so there is nothing to learn."


def of_served_model(
    night: Night, state: JobState, limits: Checks, measured: Mapping[str, Figures]
) -> Iterator[tuple[str, str]]:
    """Yield the tasks at which the served model does far worse on this day than served models have on earlier ones.

    `measured` has tonight's intervals, which say how far chance alone moves a metric.
    """
    for index, (task, now) in enumerate((night.served_tasks or {}).items()):
        kind, name = kind_of(now), f"served model at '{task}'"
        found = (
            (each.served_tasks or each.tasks or {}).get(task, {} if index else {"auc": each.auc})  # 0.2.0 had only that
            for each in state.standard(name)
        )
        if values := [value for figures in found if (value := figures.get(kind.watched.key)) is not None]:
            past, factor = Usual.of(values), _rate_change(limits, len(values))
            worst = past.low if kind.watched.sign > 0 else past.high
            if fault := kind.day_fault(now, worst, measured.get(task, Figures()), limits.max_auc_drop, factor):
                yield name, f"The served model does far worse at '{task}' than usual: its {fault}."


def of_first_model(run: Run) -> Iterator[tuple[str, str]]:
    """With no served model to compare it with, a model must beat a constant guess at its main task."""
    if found := report.evaluation(run, "test"):
        name, task = next(iter(found.tasks.items()))
        kind, valid = kind_of(task), run.best.state.valid.get(name)
        # A few test rows often fail a sound model by chance, so the validation rows then have a say too.
        judged = [task, Figures(valid, rough=True)] if task.rough and valid else [task]
        if not any(kind.beats(each, found.constant[name]) for each in judged):
            figure = f"{kind.metrics[0].title} is {terminal.cell(value := task[kind.metrics[0].key])}"
            figure += f". That needs {kind.enough}, so try a larger test share in `split`" * (value is None)
            yield "first model", f"Its model is not shown to beat a constant at '{name}': on the test rows, {figure}."
