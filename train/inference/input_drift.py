"""Warns when the values that a model is given to score are unlike those that it was trained on."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.features import classes
from ctrmill.formats.features.block import Block, bincount
from ctrmill.formats.features.totals import Totals
from ctrmill.formats.features.transforms import Fitted, MinMax, Quantiles, Standard, Transform
from ctrmill.formats.store.manifest import Manifest
from ctrmill.train.data.fields import Fields, Ids
from ctrmill.train.inference.log_encoder import LogEncoder
from ctrmill.train.report.findings import Coverage
from ctrmill.train.runs.run import Run

ALARM = 0.25  # how far a field's share of unseen or of missing values may rise over training's before a warning
_NAMED = 8
_DEVIATIONS = 3  # at most a ninth of the training rows can lie so far from their mean
_ENOUGH_ROWS, _UNLIKELY = 20, 0.001

Shares = dict[str, tuple[float, float]]  # by field: in these logs, and in training


def _usual(transform: Transform) -> tuple[float, float]:
    return (-_DEVIATIONS, _DEVIATIONS) if isinstance(transform, Standard) else (0, 1)


@dataclass
class _Numbers:
    """Counts how one field's numbers lie on the scale that was fitted in training."""

    rows: int = 0
    total: float = 0.0  # of the scaled numbers
    least: float = math.inf
    most: float = -math.inf
    high: int = 0  # rows beyond training's range, its last quantile, or _DEVIATIONS from its mean
    low: int = 0

    def count(self, block: Block, name: str, transform: Transform, fitted: Fitted) -> None:
        """Count a block's raw numbers of the field."""
        numbers, codes = block.coded_numbers(name)
        counts = bincount(codes, len(numbers))
        held = (counts > 0) & (np.isfinite(numbers) | (transform.default is not None))
        numbers, counts = numbers[held], counts[held]
        if isinstance(transform, Quantiles):
            edges = fitted["edges"] or [-math.inf, math.inf]
            values, low, high = np.where(np.isfinite(numbers), numbers, transform.default or 0), edges[0], edges[-1]
        else:
            unclamped = replace(transform, clamp=False) if isinstance(transform, MinMax) else transform
            values = unclamped.apply(numbers, fitted)
            low, high = _usual(transform)
        self.add(values, counts, low, high)

    def add(self, values: NDArray[np.floating], counts: NDArray[np.int64], low: float, high: float) -> None:
        self.rows, self.total = self.rows + int(counts.sum()), self.total + float(values.clip(-10, 10) @ counts)
        self.least, self.most = float(values.min(initial=self.least)), float(values.max(initial=self.most))
        self.low, self.high = self.low + int(counts[values < low].sum()), self.high + int(counts[values > high].sum())

    def fault(self, transform: Transform, fitted: Fitted) -> str | None:
        """Say how the numbers differ from training's, or give None. The training rows themselves would pass."""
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


class Drift:
    """Holds counts of missing, unseen and unreadable values by field, and warns of those that have risen."""

    def __init__(self, manifest: Manifest, transforms: Mapping[str, Transform], lists: Iterable[str]) -> None:
        self._totals, self._unseen, self._lists = Totals(), Counter[str](), {*lists}
        self._statistics = manifest.statistics
        self._trained = {field.name: field for field in manifest.fields}
        # Numbers that were capped for the fit lay above its range in training too.
        capped = {name for group in manifest.recipe.get("numbers", ()) if group["fit_max"] for name in group["fields"]}
        self._numbers = {
            name: (_Numbers(), transform, manifest.statistics[name])
            for name, transform in transforms.items()
            if name in manifest.statistics and name not in capped
        }

    @property
    def unseen(self) -> Shares:
        """By field, the share of its cells or items that have no id of their own: here, and in training."""
        shares, now = {}, self._totals
        for name, count in self._unseen.items():
            then, listed = self._trained[name], name in self._lists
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

    @property
    def looks_encoded(self) -> bool:
        """Whether what was given for raw values seems to be a dataset version's ids."""
        return False

    def warn(self, prefix: str = "") -> None:
        warn = terminal.log.warning
        if self.looks_encoded:
            warn(f"{prefix}The categories look like a dataset version's ids, and not raw values. Give raw logs.")
        for label in dict.fromkeys(label for label, *_ in self._totals.class_rows):
            classes.warn_of_unknown(label, self._totals.class_rows, self._statistics[label]["classes"])
        if self.unreadable:
            counts = ", ".join(f"{name} ({count:,})" for name, count in self.unreadable.most_common(_NAMED))
            warn(f"{prefix}Some numbers or times cannot be read, and count as missing: {counts}.")
        faults = ((name, each.fault(transform, fitted)) for name, (each, transform, fitted) in self._numbers.items())
        if shifted := [f"{name} {fault}" for name, fault in faults if fault]:
            warn(
                f"{prefix}Numbers are unlike training's, so scores may be far off: {'; '.join(shifted[:_NAMED])}. "
                "Check their units and --decimal, or train on newer logs."
            )
        for shares, fault, fix in (
            (self.unseen, "new to the model", "Check the columns' order, or train on newer logs"),
            (self.missing, "missing", "Check what writes these columns"),
        ):
            if risen := self._risen(shares):
                warn(f"{prefix}Many values are {fault}: {', '.join(risen[:_NAMED])}. {fix}.")

    def _risen(self, shares: Shares) -> list[str]:
        """Describe the shares that have risen. Among a few values, training's rate must make that unlikely too."""
        counts = self._totals.values
        return [
            f"{name} {now:.0%} ({then:.0%} in training)"
            for name, (now, then) in shares.items()
            if now > then + ALARM and (counts[name] >= _ENOUGH_ROWS or then ** (now * counts[name]) < _UNLIKELY)
        ]


def _ids_by_field(batch: Batch, fields: Fields) -> dict[str, Ids]:
    """Give the ids of each categorical field. A list's are end to end."""
    columns = *batch.sparse.T, *(np.asarray(lists.flatten()) for lists in batch.lists)
    return dict(zip(fields.schema.sparse + fields.schema.lists, columns, strict=True))


class InputDrift(Drift):
    """Counts blocks of raw logs."""

    def __init__(self, logs: LogEncoder) -> None:
        super().__init__(logs.manifest, logs.recipe.transforms, logs.recipe.schema.lists)
        self._logs, self._all_ids = logs, True

    def count(self, block: Block, batch: Batch) -> None:
        """Count a block, and the `batch` that it was encoded to."""
        logs, ids = self._logs, _ids_by_field(batch, self._logs.fields)
        self._totals += Totals.of(block, logs.recipe, fitting=False)
        for name in logs.fields.kept(logs.recipe.looked_up):
            rare = ids[name] == self._trained[name].rare_id
            if self._trained[name].missing_id == self._trained[name].rare_id:
                rare &= np.asarray(pc.binary_length(block.values(name)))[block.codes(name)] > 0
            self._unseen[name] += int(np.count_nonzero(rare))
            self._all_ids = self._all_ids and self._holds_ids(block, name)
        for name, (numbers, transform, fitted) in self._numbers.items():
            numbers.count(block, name, transform, fitted)

    def _holds_ids(self, block: Block, name: str) -> bool:
        """Whether each value is one of the field's ids, or one that a later version may have added."""
        if name not in self._logs.recipe.inputs or name in self._logs.recipe.numeric:
            return True
        values, known = block.counts(name)[0], self._logs.manifest.ids
        if pc.match_substring_regex(values, r"^\d{1,15}$").false_count:
            return False
        ids, ranges = np.asarray(values.cast("int64")), (*self._trained[name].ranges, (known, 2 * known))
        return bool(np.any([(ids >= low) & (ids < high) for low, high in ranges], 0).all())

    @property
    def looks_encoded(self) -> bool:
        strange = sum(now > min(then + ALARM, 0.99) for now, then in self.unseen.values())
        return self._all_ids and 2 * strange > len(self._unseen)


class StoredDrift(Drift):
    """Counts stored rows, in the run's ids. A missing number is stored as 0, so it is not counted as missing."""

    def __init__(self, run: Run) -> None:
        encoding, self._fields = run.encoding, run.record.fields
        schema = self._fields.schema
        dense = [name for name in self._fields.kept(schema.dense) if name in encoding.manifest.statistics]
        transforms = encoding.recipe.transforms if dense else {}
        super().__init__(encoding.manifest, {name: transforms[name] for name in dense}, schema.lists)

    def count(self, batch: Batch) -> None:
        schema, totals = self._fields.schema, self._totals
        columns, lists = _ids_by_field(batch, self._fields), dict(zip(schema.lists, batch.lists, strict=True))
        for name in self._fields.categorical:
            ids, field = columns[name], self._trained[name]
            empty = pc.equal(pc.list_value_length(lists[name]), 0).true_count if name in lists else 0
            totals.values[name] += len(ids) + empty
            totals.missing[name] += empty + (field.missing_id != field.rare_id) * int(np.sum(ids == field.missing_id))
            if field.rare_id is not None:
                self._unseen[name] += int(np.sum(ids == field.rare_id))
        for name, (numbers, transform, _) in self._numbers.items():
            numbers.add(batch.dense[:, schema.dense.index(name)], np.ones(len(batch), np.int64), *_usual(transform))

    @property
    def unseen(self) -> Shares:
        """Like `Drift.unseen`. Where one id also stands for missing values, they count on both sides."""
        merged = {
            name: field.missing / (field.values or 1)
            for name, field in self._trained.items()
            if field.missing_id == field.rare_id
        }
        return {name: (now, then + merged.get(name, 0)) for name, (now, then) in super().unseen.items()}

    @property
    def coverage(self) -> dict[str, Coverage]:
        totals = self._totals
        return {
            name: Coverage(count, totals.missing[name], self._unseen[name]) for name, count in totals.values.items()
        }
