"""Holds what every ranking method needs: a run's model, some held-out rows, and the user's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.store.versions import Version
from ctrmill.train.data import parts
from ctrmill.train.data.fields import Fields
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.models import registry
from ctrmill.train.models.click import Model
from ctrmill.train.runs.checkpoints import Stored
from ctrmill.train.runs.run import Run
from ctrmill.train.runs.sample import sample

BATCH_ROWS = 2048
FEW = 100  # rows of one class


@dataclass(frozen=True, kw_only=True)
class RankOptions:
    rows: int = 100_000
    steps: int = 200
    joint: bool = False
    penalty: float | None = None
    costs: Mapping[str, float] = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self) -> None:
        for flag, value, low, high in (
            ("rows", self.rows, 2, 2**31),
            ("steps", self.steps, 1, 2**31),
            ("seed", self.seed, 0, 2**31 - 1),
            ("penalty", self.penalty, 1e-12, 1),
        ):
            if value is not None and not low <= value <= high:
                raise UsageError(f"--{flag} must be from {low:,} to {high:,}, not {value}.")


class RankedModel:
    """A run whose fields are to be ranked, with a sample of its validation rows, or else of its training rows."""

    def __init__(self, run: Run, versions: Sequence[Version], towers: Towers, options: RankOptions) -> None:
        self.run, self.versions, self.towers, self.options = run, versions, towers, options
        self.stored = Stored(run, run.best)
        self.fields = self.stored.fields.names
        # On its training rows, a model needs every field that it has learned by heart.
        self.split = "valid" if any(version.manifest.splits["valid"].rows for version in versions) else "train"
        rows = sample(parts.of_split(versions, self.split), options.rows)
        if rows is None:
            raise DataError(f"{versions[-1].path} has neither validation nor training rows to rank fields on.")
        if self.split == "train":
            terminal.log.warning("There are no validation rows. On training rows, fields of many ids rank too high.")
        self.rows = rows
        main = self.model.task_kinds[0].truths(rows)
        counts = np.unique(main[~np.isnan(main)], return_counts=True)[1]
        if not (rarer := int(counts.sum() - counts.max(initial=0))):
            raise DataError(
                f"All {len(rows):,} {self.split} rows that were read are of one class, so no field can tell them "
                "apart. Raise --rows, or name a dataset that has both."
            )
        if rarer < FEW:
            terminal.log.warning(f"Only {rarer} of {len(rows):,} rows are of the rarer class: expect a noisy ranking.")

    def fields_on(self, split: str) -> Fields:
        """Give the run's `Fields`, with the rate at which this split's negatives were sampled."""
        rate = self.versions[-1].manifest.negative_rate if split == "train" else 1.0
        return replace(self.stored.fields, negative_rate=rate)

    @cached_property
    def scorer(self) -> Scorer:
        """The run's model with its weights, loaded on first use."""
        return Scorer.load(self.run, self.towers, self.fields_on(self.split))

    @cached_property
    def model(self) -> Model:
        """The model with new weights, for its layout alone."""
        model = registry.build(self.stored.settings, self.fields_on(self.split))
        assert isinstance(model, Model)
        return model
