"""What commands find out about a run, as stored in RUN/report/. The page is drawn from these and the run alone."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from ctrmill.formats.core.metadata.documents import Document
from ctrmill.train.tasks.figures import Figures

LAYOUT = 3

Split = Literal["train", "valid", "test"]


@dataclass(frozen=True)
class Coverage(Document):
    """Counts one categorical field's values in the measured rows. `values` includes the missing and the rare."""

    values: int
    missing: int
    rare: int  # or never seen in training


@dataclass(frozen=True, kw_only=True)
class Change(Document):
    """How a warm-started run, B, differs from the run that it started from, A."""

    tasks: dict[str, Figures] = field(default_factory=dict)
    unmeasured: str | None = None  # why there are no tasks
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # those that differ: then, and now
    added: tuple[str, ...] = ()  # fields, as are the next
    removed: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Evaluation(Document):
    """What `evaluate` found on one split."""

    layout: int = LAYOUT
    step: int  # of the checkpoint that was scored
    split: Split
    date: str | None = None
    gauc_by: str | None = None
    tasks: dict[str, Figures]  # the main one first
    curves: dict[str, Figures]  # by task, from `Meter.curves`
    unclicked_conversions: int | None = None
    coverage: dict[str, Coverage] = field(default_factory=dict)
    change: Change | None = None
    constant: dict[str, Figures] = field(default_factory=dict)  # by task: of its kind's `baseline`

    @staticmethod
    def now(**found: Any) -> "Evaluation":
        return Evaluation(date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", **found)


def upgrade(content: Any) -> Any:
    """Read earlier layouts. In layout 1, an evaluation had one column of segments, and named it once."""
    if not (isinstance(content, dict) and "by" in content):
        return content
    by = content.pop("by")
    for task in content["tasks"].values():
        task["segments"] = [segment | {"by": by} for segment in task.get("segments", ())]
    return content


@dataclass(frozen=True, kw_only=True)
class Method(Document):
    """One method's scores for the fields."""

    meaning: str  # what a score is, and which way it points
    scores: dict[str, float]  # by field, the most important first
    penalty: float | None = None  # λ, where there are gates


@dataclass(frozen=True)
class Agreement(Document):
    first: str
    second: str
    correlation: float | None  # Spearman's


@dataclass(frozen=True, kw_only=True)
class Ranking(Document):
    layout: int = LAYOUT
    step: int
    split: str
    rows: int
    versions: tuple[str, ...] = ()  # the ids of those that the rows came from
    methods: dict[str, Method]
    agreement: tuple[Agreement, ...] = ()


@dataclass(frozen=True, kw_only=True)
class GeneratedData(Document):
    """Says that the run's data is generated."""

    layout: int = LAYOUT
    best_auc: float | None  # of the true probabilities, on the test rows
