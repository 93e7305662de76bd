"""The values that a model is given to score, beside those that it was trained on."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ctrmill.formats.core import terminal
from ctrmill.formats.features.block import Block, tally
from ctrmill.formats.features.transforms import Fitted, MinMax, Quantiles, Standard, Totals, Transform
from ctrmill.train.inference.predictor import Predictor

ALARM = 0.25  # how far a field's share of unseen or of missing values may rise over training's before a warning
_NAMED = 8
_DEVIATIONS = 3  # at most a ninth of the training rows can lie so far from their mean
_ENOUGH_ROWS = 20

Shares = dict[str, tuple[float, float]]  # by field: in these logs, and in training


@dataclass
class _Numbers:
    """How a field's numbers lie on the scale that was fitted to training's."""

    rows: int = 0
    total: float = 0.0  # of the scaled numbers
    least: float = math.inf
    most: float = -math.inf
    high: int = 0  # rows beyond training's range, its last quantile, or _DEVIATIONS from its mean
    low: int = 0

    def count(self, block: Block, name: str, transform: Transform, fitted: Fitted) -> None:
        numbers, codes = block.coded_numbers(name)
        counts = tally(codes, len(numbers))
        held = (counts > 0) & (np.isfinite(numbers) | (transform.default is not None))
        numbers, counts = numbers[held], counts[held]
        if isinstance(transform, Quantiles):
            edges = fitted["edges"] or [-math.inf, math.inf]
            values, low, high = np.where(np.isfinite(numbers), numbers, transform.default or 0), edges[0], edges[-1]
        else:
            values = (replace(transform, clamp=False) if isinstance(transform, MinMax) else transform).apply(
                numbers, fitted
            )
            low, high = (-_DEVIATIONS, _DEVIATIONS) if isinstance(transform, Standard) else (0, 1)
        self.rows, self.total = self.rows + int(counts.sum()), self.total + float(values.clip(-10, 10) @ counts)
        self.least, self.most = float(values.min(initial=self.least)), float(values.max(initial=self.most))
        self.low, self.high = self.low + int(counts[values < low].sum()), self.high + int(counts[values > high].sum())

    def fault(self, transform: Transform, fitted: Fitted) -> str | None:
        """What is wrong, if anything. The training rows themselves would never be faulted."""
        standard, ends = isinstance(transform, Standard), (self.least, self.most)
        if standard and self.rows and fitted["scale"] == 1 and ends not in ((0, 0), (-1, 1)):
            return "had one value in training, and has others here"
        if self.rows < _ENOUGH_ROWS and not (standard and self.rows and max(map(abs, ends)) > 10 * _DEVIATIONS):
            return None
        usual = 1 / transform.quantiles if isinstance(transform, Quantiles) else 0
        if (share := max(self.low, self.high) / self.rows) > usual + ALARM * (1 + bool(usual)) * (1 - usual):
            return f"is {'higher' if self.high > self.low else 'lower'} than usual in {share:.0%} of rows"
        if standard and abs(mean := self.total / self.rows) > 1 and self.least < self.most:
            return f"is {abs(mean):.1f} standard deviations {'higher' if mean > 0 else 'lower'} on average"
        return None


class InputDrift:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._totals, self._unseen = predictor, Totals(), Counter[str]()
        # Numbers that were capped for the fit lay above its range in training too.
        capped = {
            name for group in predictor.manifest.recipe["numbers"] if group["fit_max"] for name in group["fields"]
        }
        self._numbers = {
            name: _Numbers()
            for name in predictor.recipe.numeric
            if name in predictor.manifest.statistics and name not in capped
        }
        self._trained = {field.name: field for field in predictor.manifest.fields}

    def count(self, block: Block) -> None:
        predictor = self._predictor
        self._totals += Totals.of(block, predictor.recipe, fitting=False)
        for name in predictor.model.fields.kept(predictor.recipe.looked_up):
            self._unseen[name] += predictor.encoder.unseen(block, name)
        for name, numbers in self._numbers.items():
            numbers.count(block, name, predictor.recipe.transforms[name], predictor.manifest.statistics[name])

    @property
    def unseen(self) -> Shares:
        """Values with no id of their own, among a field's cells or a list's items."""
        shares, now = {}, self._totals
        for name, count in self._unseen.items():
            then, listed = self._trained[name], name in self._predictor.recipe.schema.lists
            here, there = now.values[name] - listed * now.missing[name], then.values - listed * then.missing
            shares[name] = count / (here or 1), then.rare / (there or 1)
        return shares

    @property
    def missing(self) -> Shares:
        return {
            name: (self._totals.missing[name] / count, self._trained[name].missing / (self._trained[name].values or 1))
            for name, count in self._totals.values.items()
        }

    @property
    def unreadable(self) -> Counter[str]:
        return self._totals.unreadable

    def warn(self, prefix: str = "") -> None:
        if self.unreadable:
            counts = ", ".join(f"{name} ({count:,})" for name, count in self.unreadable.most_common(_NAMED))
            terminal.log.warning(f"{prefix}Some numbers or times cannot be read, and count as missing: {counts}.")
        transforms, statistics = self._predictor.recipe.transforms, self._predictor.manifest.statistics
        faults = ((name, each.fault(transforms[name], statistics[name])) for name, each in self._numbers.items())
        if shifted := [f"{name} {fault}" for name, fault in faults if fault]:
            terminal.log.warning(
                f"{prefix}Numbers are unlike training's, so scores may be far off: {'; '.join(shifted[:_NAMED])}. "
                "Check their units and --decimal, or train on newer logs."
            )
        for shares, fault, fix in (
            (self.unseen, "new to the model", "Check the columns' order, or train on newer logs"),
            (self.missing, "missing", "Check what writes these columns"),
        ):
            risen = [
                f"{name} {now:.0%} ({then:.0%} in training)"
                for name, (now, then) in shares.items()
                if now > then + ALARM
            ]
            if risen:
                terminal.log.warning(f"{prefix}Many values are {fault}: {', '.join(risen[:_NAMED])}. {fix}.")
