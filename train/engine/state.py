"""Holds where training stands between two steps, besides the weights, and works out the learning rate from it."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from ctrmill.formats.core.metadata.documents import Document
from ctrmill.train.data.order import Position
from ctrmill.train.settings import DEFAULT_EPOCHS, Settings
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import monitored

Entry = dict[str, Any]  # a line of the journal: a step, with its loss or its validation


@dataclass(frozen=True, kw_only=True)
class TrainingState(Document):
    step: int = 0
    position: Position = field(default_factory=Position)
    valid: dict[str, Figures] = field(default_factory=dict)  # by task, the main one first, if validated at this step
    plateau: float = 1.0  # what plateaus have multiplied the rate by
    record: float | None = None  # the best `merit` of the scheduled validations
    stale: int = 0  # scheduled validations since that one
    sizes: dict[str, int] = field(default_factory=dict)  # that batches are padded to, which rounding depends on

    @property
    def main(self) -> Figures:
        """The main task's validation figures. They are empty if this step was not validated."""
        return next(iter(self.valid.values()), Figures())

    def merit(self, settings: Settings) -> float | None:
        """The monitored metric, negated if need be so that higher is better. None if it is undefined."""
        metric = monitored(self.main, settings.monitor)
        return metric.sign * self.main[metric.key] if metric else None

    def judged(self, settings: Settings) -> "TrainingState":
        """Count this step's validation toward plateaus and early stopping, and give the new state."""
        merit = self.merit(settings)
        if merit is None or self.record is None or merit > self.record:
            return replace(self, record=merit, stale=0)
        drop = settings.plateau_factor if (self.stale + 1) % settings.plateau_patience == 0 else 1
        return replace(self, stale=self.stale + 1, plateau=self.plateau * drop)

    def pace(self, settings: Settings) -> float:
        """Give the learning rates' multiplier for the next step, from warm-up, decay and plateaus."""
        done = self.position.progress / (settings.epochs or DEFAULT_EPOCHS)
        decay = {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.decay]
        return self.plateau * decay * min(1, (self.step + 1) / (settings.warmup_steps or 1))
