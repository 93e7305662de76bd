"""What commands find out about a run, as stored in RUN/report/. The page is drawn from these and the run alone."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ctrmill.formats.core.metadata.documents import Document
from ctrmill.train.tasks import paired
from ctrmill.train.tasks.metrics import CalibrationBin

LAYOUT = 2

Split = Literal["train", "valid", "test"]


@dataclass(frozen=True, kw_only=True)
class Figures(Document):
    """Of some rows. `None` stands for "undefined", or for a GAUC that was not asked for."""

    rows: int
    positives: int
    auc: float | None
    logloss: float | None
    calibration: float | None
    auc_error: float = 0.0  # above 0 only past millions of distinct scores
    gauc: float | None = None
    gauc_groups: int = 0  # those that have both classes
    gauc_skipped: int = 0
    rmse: float | None = None  # these two are a target's, which has none of the others
    mae: float | None = None
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)  # 95%, of the metrics that have enough rows
    rough: bool = False  # there are few rows of one class


@dataclass(frozen=True, kw_only=True)
class Segment(Figures):
    by: str  # the column
    value: str  # "" where it is missing


@dataclass(frozen=True, kw_only=True)
class TaskFigures(Figures):
    target: bool = False
    segments: tuple[Segment, ...] = ()  # column by column: the largest first, or ranges in their order


@dataclass(frozen=True)
class Curves(Document):
    roc: tuple[tuple[float, float], ...]  # false and true positive rates
    calibration: tuple[CalibrationBin, ...]


@dataclass(frozen=True)
class Coverage(Document):
    """Of a categorical field in the rows that were measured. The last two count among the first."""

    values: int
    missing: int
    rare: int  # or never seen in training


@dataclass(frozen=True, kw_only=True)
class Change(Document):
    """From the run that this one started from, which is A."""

    tasks: dict[str, paired.TaskChange] = field(default_factory=dict)
    unmeasured: str | None = None  # why there are no tasks
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # those that differ: then, and now
    added: tuple[str, ...] = ()  # fields, as are the next
    removed: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Evaluation(Document):
    layout: int = LAYOUT
    step: int  # of the checkpoint that was scored
    split: Split
    date: str | None = None
    gauc_by: str | None = None
    tasks: dict[str, TaskFigures]  # the main one first
    curves: dict[str, Curves]
    unclicked_conversions: int | None = None
    coverage: dict[str, Coverage] = field(default_factory=dict)
    change: Change | None = None


def upgrade(content: Any) -> Any:
    """From layout 1, where an evaluation had one column of segments, and named it once."""
    if not (isinstance(content, dict) and "by" in content):
        return content
    by = content.pop("by")
    for task in content["tasks"].values():
        task["segments"] = [segment | {"by": by} for segment in task.get("segments", ())]
    return content


@dataclass(frozen=True, kw_only=True)
class Method(Document):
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
