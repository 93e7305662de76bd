"""Counts and summarises each field over training rows, to fit the transforms and to fill the manifest."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ctrmill.formats.core.columns.arrays import string_offsets
from ctrmill.formats.features import classes
from ctrmill.formats.features.block import Block, Mask, bincount
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.transforms import Standard, Statistics


@dataclass(frozen=True)
class Totals:
    """Counts and numeric summaries of training rows, by field. `Totals()` is zero, and totals add."""

    values: Counter[str] = field(default_factory=Counter)  # these three as in a `FieldSummary`
    missing: Counter[str] = field(default_factory=Counter)
    unreadable: Counter[str] = field(default_factory=Counter)
    numbers: dict[str, Any] = field(default_factory=dict)  # from `Transform.summarize`
    class_rows: classes.ClassCounts = field(default_factory=Counter)  # of held-out rows too

    @staticmethod
    def of(block: Block, recipe: Recipe, mask: Mask = None, *, fitting: bool = True) -> "Totals":
        """Total a block's rows within `mask`. `numbers` is filled only if they are for `fitting`."""
        totals = Totals()
        mask = np.ones(len(block), bool) if mask is None else mask
        rows = int(np.count_nonzero(mask))
        lengths = dict(recipe.schema.vectors)
        for name in recipe.rules:
            totals.values[name] = rows
            if transform := recipe.transforms.get(name):
                numbers, codes = block.coded_numbers(name)
                counts = bincount(codes, len(numbers), mask)
                totals.missing[name] = int(counts[np.isnan(numbers)].sum())
                totals.unreadable[name] = int(counts[np.isinf(numbers)].sum())
                if fitting and (summary := transform.summarize(numbers, counts)):
                    totals.numbers[name] = summary
            elif name in lengths:
                vectors = block.vectors(name, lengths[name])[mask]
                totals.missing[name] = int(np.isnan(vectors).all(1).sum())
                totals.unreadable[name] = int(np.isinf(vectors).any(1).sum())
            elif (offsets := block.offsets(name)) is not None:
                sizes = np.diff(offsets)[mask]
                empty = int(np.count_nonzero(sizes == 0))
                totals.values[name], totals.missing[name] = int(sizes.sum()) + empty, empty
            else:
                bounds = string_offsets(block.values(name))
                blank = block.codes(name) == next(iter(np.flatnonzero(bounds[1:] == bounds[:-1]).tolist()), -1)
                totals.unreadable[name] = block.unreadable_times(name, mask)
                totals.missing[name] = int(np.count_nonzero(blank & mask)) - totals.unreadable[name]
        for name, values in zip(recipe.targets, block.targets.T, strict=True) if fitting else ():
            if summary := Standard().summarize(values.astype(np.float64), mask.astype(np.int64)):
                totals.numbers[name] = summary
        for name, column in block.classes.items():
            totals.class_rows.update(classes.count(name, column, mask))
        return totals

    def __add__(self, other: "Totals") -> "Totals":
        both = {name: self.numbers[name] + other.numbers[name] for name in self.numbers.keys() & other.numbers.keys()}
        tallies = self.values + other.values, self.missing + other.missing, self.unreadable + other.unreadable
        return Totals(*tallies, self.numbers | other.numbers | both, self.class_rows + other.class_rows)

    def fit(self, recipe: Recipe) -> Statistics:
        """Fit each transform, and each target's mean and spread. Returns the manifest's `statistics`."""
        transforms = recipe.transforms | dict.fromkeys(recipe.targets, Standard())
        fits = ((name, transform.fit(self.numbers.get(name))) for name, transform in transforms.items())
        return {name: fitted for name, fitted in fits if fitted}
