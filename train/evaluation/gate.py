"""The rules that a new model, B, must pass to replace model A, applied to their paired differences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import kind_of


class TooFewRows(DataError):
    """The rows are too few for the gate to judge by."""


@dataclass(frozen=True)
class NamedSegment:
    """A segment, or with no `value` every segment of the column."""

    column: str
    value: str | None

    @staticmethod
    def parse(text: str) -> "NamedSegment":
        column, equals, value = text.partition("=")
        return NamedSegment(column, value if equals else None)

    def __str__(self) -> str:
        return self.column if self.value is None else f"{self.column}={self.value}"


@dataclass(frozen=True)
class SegmentChange:
    by: str
    value: str  # "" where it is missing
    tasks: dict[str, Figures]


def _bounds(given: str | Sequence[float]) -> tuple[float, float]:
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except (ValueError, TypeError):
        low = high = math.nan
    if not 0 <= low < high:
        raise UsageError(f"--calibration must be a lower and an upper bound, such as 0.9,1.1, not {given}.")
    return low, high


def decided(tasks: Mapping[str, Figures], *, better: bool) -> str:
    """Name the metrics whose whole interval says that B is better, or worse. The phrase is empty if there are none."""
    found: dict[str, list[str]] = {name: [] for name in tasks}
    for name, task in tasks.items():
        for metric in kind_of(task).metrics:
            sign, change = metric.sign if better else -metric.sign, task[metric.key]
            if change.low is not None and min(sign * change.low, sign * change.high) > 0:
                found[name].append(metric.title)
    return ", and in ".join(f"{' and '.join(metrics)} of '{name}'" for name, metrics in found.items() if metrics)


class Gate:
    """Checks the flags of `compare --gate`, and lists the rules that B breaks."""

    def __init__(
        self,
        min_gain: float | None,
        calibration: str | Sequence[float] | None,
        segments: Sequence[str],
        level: float = 0.95,
    ):
        if not 0.5 <= level < 1:
            raise UsageError(f"--level must be from 0.5 to below 1, such as 0.95, not {level}.")
        if min_gain is not None and not math.isfinite(min_gain):
            raise UsageError(f"--min-gain must be a number such as 0.001, not {min_gain}.")
        self.min_gain, self.segments = min_gain, list(map(NamedSegment.parse, segments))
        self.calibration = None if calibration is None else _bounds(calibration)

    @property
    def has_rules(self) -> bool:
        """Whether a flag adds a rule to the one that always holds: that B is not worse."""
        return self.min_gain is not None or bool(self.calibration or self.segments)

    def failures(self, tasks: Mapping[str, Figures], segments: Sequence[SegmentChange]) -> Iterator[str]:
        """Give a sentence for each rule that B breaks."""
        if worse := decided(tasks, better=False):
            yield f"B is worse than A in {worse}."
        main, first = next(iter(tasks.items()))
        metric = kind_of(first).metrics[0]
        change = first[metric.key].difference
        if self.min_gain is not None and change is not None and (gain := metric.sign * change + 0) < self.min_gain:
            yield f"B's gain in {metric.title} of '{main}' is {gain:+.5f}, under --min-gain {self.min_gain:g}."
        for name, task in tasks.items() if self.calibration else ():
            low, high = self.calibration or (0, 0)
            if task.calibration and task.calibration.b is not None and not low <= task.calibration.b <= high:
                yield f"B's calibration of '{name}' is {task.calibration.b:.4f}, outside {low:g} to {high:g}."
        for segment in segments:
            if worse := decided(segment.tasks, better=False):
                yield f"B is worse than A where {segment.by}={segment.value}, in {worse}."

    def require_evidence(self, tasks: Mapping[str, Figures], segments: Sequence[SegmentChange]) -> None:
        """Raise an error if there are too few rows to judge by, or if no task has a calibration to bound."""
        named = (each for each in segments if NamedSegment(each.by, each.value) in self.segments)
        for where, own in (("", tasks), *((f" where {each.by}={each.value}", each.tasks) for each in named)):
            main = next(iter(own.values()))
            if main[kind_of(main).metrics[0].key].low is None:
                fix = "Give it more logs, or a larger test share in `split`."
                raise TooFewRows(f"The gate cannot judge{where}: it needs {kind_of(main).enough}. {fix}")
        if self.calibration and not any(task.calibration for task in tasks.values()):
            raise UsageError("--calibration is for a 0/1 label, and these models share none. Leave it out.")
