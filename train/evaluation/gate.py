"""What a new model, B, must show beside the one that it would replace, A."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.train.tasks.paired import TaskChange


@dataclass(frozen=True)
class Named:
    """A segment, or with no `value` every segment of the column."""

    column: str
    value: str | None

    @staticmethod
    def parse(text: str) -> "Named":
        column, equals, value = text.partition("=")
        return Named(column, value if equals else None)

    def __str__(self) -> str:
        return self.column if self.value is None else f"{self.column}={self.value}"


@dataclass(frozen=True)
class SegmentChange:
    by: str
    value: str  # "" where it is missing
    tasks: dict[str, TaskChange]


def _bounds(given: str | Sequence[float]) -> tuple[float, float]:
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except (ValueError, TypeError):
        low = high = math.nan
    if not 0 <= low < high:
        raise UsageError(f"--calibration must be a lower and an upper bound, such as 0.9,1.1, not {given}.")
    return low, high


def decided(tasks: Mapping[str, TaskChange], *, better: bool) -> str:
    """The metrics in which B is shown to be better, or worse, as a phrase. It is empty if there are none."""
    found = {name: task.decided(better) for name, task in tasks.items()}
    return ", and in ".join(f"{' and '.join(metrics)} of '{name}'" for name, metrics in found.items() if metrics)


class Gate:
    def __init__(self, min_gain: float | None, calibration: str | Sequence[float] | None, segments: Sequence[str]):
        if min_gain is not None and not math.isfinite(min_gain):
            raise UsageError(f"--min-gain must be a number such as 0.001, not {min_gain}.")
        self.min_gain, self.segments = min_gain, list(map(Named.parse, segments))
        self.calibration = None if calibration is None else _bounds(calibration)

    @property
    def has_rules(self) -> bool:
        """Any beyond the one that always holds: that B is not worse."""
        return self.min_gain is not None or bool(self.calibration or self.segments)

    def failures(self, tasks: Mapping[str, TaskChange], segments: Sequence[SegmentChange]) -> Iterator[str]:
        """A sentence for each rule that B breaks."""
        if worse := decided(tasks, better=False):
            yield f"B is worse than A in {worse}."
        main, first = next(iter(tasks.items()))
        if self.min_gain is not None and first.gain is not None and first.gain < self.min_gain:
            metric = f"{first.shown[0][0]} of '{main}'"
            yield f"B's gain in {metric} is {first.gain:+.5f}, under --min-gain {self.min_gain:g}."
        for name, task in tasks.items() if self.calibration else ():
            low, high = self.calibration or (0, 0)
            if task.calibration and task.calibration.b is not None and not low <= task.calibration.b <= high:
                yield f"B's calibration of '{name}' is {task.calibration.b:.4f}, outside {low:g} to {high:g}."
        for segment in segments:
            if worse := decided(segment.tasks, better=False):
                yield f"B is worse than A where {segment.by}={segment.value}, in {worse}."

    def require_evidence(self, tasks: Mapping[str, TaskChange], segments: Sequence[SegmentChange]) -> None:
        """A gate does not pass what it cannot judge."""
        named = (each for each in segments if Named(each.by, each.value) in self.segments)
        for where, own in (("", tasks), *((f" where {each.by}={each.value}", each.tasks) for each in named)):
            if next(iter(own.values())).shown[0][1].low is None:
                raise DataError(
                    f"The gate cannot judge{where}: it needs two rows or more of each class. Give it more logs."
                )
        if self.calibration and not any(task.calibration for task in tasks.values()):
            raise UsageError("--calibration is for a 0/1 label, and these models share only targets. Leave it out.")
