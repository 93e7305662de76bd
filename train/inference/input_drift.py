"""The values that a model is given to score, beside those that it was trained on."""

from collections import Counter

from ctrmill.formats.core import terminal
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.transforms import Totals
from ctrmill.train.inference.predictor import Predictor

ALARM = 0.25  # how far a field's share of unseen or of missing values may rise over training's before a warning
_NAMED = 8

Shares = dict[str, tuple[float, float]]  # by field: in these logs, and in training


class InputDrift:
    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._totals, self._unseen = predictor, Totals(), Counter[str]()
        self._trained = {field.name: field for field in predictor.manifest.fields}

    def count(self, block: Block) -> None:
        predictor = self._predictor
        self._totals += Totals.of(block, predictor.recipe, fitting=False)
        for name in predictor.model.fields.kept(predictor.recipe.counted):
            self._unseen[name] += predictor.encoder.unseen(block, name)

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

    def warn(self) -> None:
        if self.unreadable:
            counts = ", ".join(f"{name} ({count:,})" for name, count in self.unreadable.most_common(_NAMED))
            terminal.log.warning(f"Some numbers cannot be read, and count as missing: {counts}.")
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
                terminal.log.warning(f"Many values are {fault}: {', '.join(risen[:_NAMED])}. {fix}.")
