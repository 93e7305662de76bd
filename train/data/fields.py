"""Describes a dataset to a model: its fields, its labels, and the ids that each field has."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.metadata.documents import Document, omit_default
from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.formats.store.manifest import Manifest

Ids = NDArray[np.int64]
Float32s = NDArray[np.float32]
Ranges = tuple[tuple[int, int], ...]  # each is [start, stop)


@dataclass(frozen=True)
class IdRanges:
    """Maps ids to a table's rows. The ranges of ids ascend, and their rows follow one another with no gaps."""

    ranges: Ranges

    @staticmethod
    def union(ranges: Iterable[tuple[int, int]]) -> "IdRanges":
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(ranges):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(stop, merged[-1][1])
            else:
                merged.append((start, stop))
        return IdRanges(tuple(merged))

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    @cached_property
    def bounds(self) -> tuple[Ids, Ids, Ids]:
        """For each range: its first id, its end, and what to subtract from an id to get its row."""
        starts, stops = np.array(self.ranges or ((0, 0),), np.int64).T
        return starts, stops, stops - np.cumsum(stops - starts)

    def rows_of(self, ids: Ids) -> Ids:
        """Give each id's row, or -1 if it has none."""
        starts, stops, shifts = self.bounds
        if len(starts) == 1 and ids.size and starts[0] <= ids.min() and ids.max() < stops[0]:  # the usual case
            return ids - shifts[0] if shifts[0] else ids
        at = np.maximum(np.searchsorted(starts, ids, side="right") - 1, 0)
        return np.where((ids >= starts[at]) & (ids < stops[at]), ids - shifts[at], -1)

    def ids_of(self, rows: Ids) -> Ids:
        """Give each row's id: the inverse of `rows_of`."""
        starts, _, shifts = self.bounds
        return np.asarray(rows + shifts[np.searchsorted(starts - shifts, rows, side="right") - 1])


@dataclass(frozen=True, kw_only=True)
class Fields(Document):
    """The fields that a model may use, by kind and in the recipe's order, and the data's labels."""

    schema: Schema  # of the stored rows
    dropped: tuple[str, ...] = ()  # by slimming
    ids: int  # every id is below this
    ranges: dict[str, Ranges] = field(default_factory=dict)  # the ids of each categorical field
    label_rates: tuple[float, ...] = ()  # each label's share of 1s among the stored training rows
    negative_rate: float = 1.0
    target_means: tuple[float, ...] = ()  # of each target in the lineage's first training rows,
    target_spreads: tuple[float, ...] = ()  # and its standard deviation
    shares: dict[str, str] = field(default_factory=dict)  # the fields that use another's ids, each with that field
    first_sizes: dict[str, int] = field(default_factory=dict)  # each field's ids when the model was new: its width
    # Numbers that a warm start puts back on the scale that its weights were trained on: a factor and an offset.
    rescaled: dict[str, tuple[float, float]] = field(default_factory=dict)
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)  # of each label that has several, by number
    class_rates: dict[str, tuple[float, ...]] = field(default_factory=dict)  # each class's share of the training rows
    knots: dict[str, tuple[float, ...]] = field(default_factory=dict)  # of each number, if numbers have embeddings
    item_fields: tuple[str, ...] = omit_default(())  # of events for retrieval: the item, and those that describe it

    @staticmethod
    def of(manifest: Manifest, dropped: Collection[str] = ()) -> "Fields":
        train = manifest.splits["train"]
        targets = [manifest.statistics.get(name, {}) for name in manifest.schema.targets]
        events = manifest.recipe.get("sequences") or {}
        return Fields(
            schema=manifest.schema,
            item_fields=(events["item"], *events.get("item_fields", ())) if "item" in events else (),
            dropped=tuple(name for name in manifest.schema.fields if name in dropped),
            ids=manifest.ids,
            ranges={summary.name: summary.ranges for summary in manifest.fields if summary.ranges},
            label_rates=tuple(
                (positives + 0.5) / (train.labelled(at) + 1) for at, positives in enumerate(train.positives)
            ),
            negative_rate=manifest.negative_rate,
            target_means=tuple(fitted.get("shift", 0.0) for fitted in targets),
            target_spreads=tuple(fitted.get("scale", 1.0) for fitted in targets),
            shares={summary.name: summary.shares for summary in manifest.fields if summary.shares},
            classes={name: tuple(manifest.statistics[name]["classes"]) for name in manifest.schema.classes},
        )

    def kept(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Filter out of `names` the fields that slimming has dropped."""
        return tuple(name for name in names if name not in self.dropped)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Every field: the numeric ones, the vectors, and then the categorical."""
        return self.kept(self.schema.fields)

    @cached_property
    def numeric(self) -> tuple[str, ...]:
        return self.kept(self.schema.dense)

    @cached_property
    def categorical(self) -> tuple[str, ...]:
        """The fields that have ids: those with one a row, and then the lists."""
        return self.kept(self.schema.sparse + self.schema.lists)

    @property
    def embedded(self) -> tuple[str, ...]:
        """The fields that may be in a table: the categorical ones, and the numbers if they have knots."""
        return self.categorical + (self.numeric if self.knots else ())

    @property
    def user_fields(self) -> tuple[str, ...]:
        """Of events for retrieval: the fields that are known before the item is chosen."""
        return tuple(name for name in self.names if name not in self.item_fields)

    @property
    def lists(self) -> tuple[str, ...]:
        return self.kept(self.schema.lists)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.schema.labels

    @property
    def targets(self) -> tuple[str, ...]:
        return self.schema.targets

    @cached_property
    def vectors(self) -> dict[str, int]:
        """The length of each vector field."""
        return {name: length for name, length in self.schema.vectors if name not in self.dropped}

    def num_ids(self, name: str) -> int:
        """How many ids a categorical field has."""
        return len(self.id_ranges([name]))

    def id_ranges(self, names: Collection[str]) -> IdRanges:
        """Give the ids of these categorical fields, together."""
        if set(names) == {*self.schema.sparse, *self.schema.lists}:
            return IdRanges(((0, self.ids),))
        return IdRanges.union(span for name in names for span in self.ranges.get(name, ()))

    def owners_of(self, ids: Ids) -> NDArray[np.intp]:
        """For each id, give the index of its field among the keys of `ranges`."""
        spans = sorted((start, at) for at, own in enumerate(self.ranges.values()) for start, _ in own)
        starts, owners = np.array(spans, np.int64).reshape(-1, 2).T
        return np.asarray(owners[np.searchsorted(starts, ids, side="right") - 1])

    @property
    def sampling_offset(self) -> float:
        """What dropping negatives adds to the first label's logit in the training rows."""
        return -math.log(self.negative_rate)
