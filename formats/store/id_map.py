"""Maps one version's ids to another's, by field and value, for warm starts and for training on several versions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import join_lists, split_lists
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.features.groups import Cross, Times, Vectors
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.features.transforms import Scaled
from ctrmill.formats.features.vocabulary import FieldSummary, known_values, read_vocabulary
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.versions import Version

Ids = NDArray[np.int64]


def _meaning(recipe: Recipe, version: Version, name: str) -> object:
    """Collect the settings that decide what a field's stored values mean, other than its vocabulary and scaling."""
    rule, transform = recipe.rules[name], recipe.transforms.get(name)
    own: object = bool(recipe.own_ids(name))
    if transform:
        edges = version.manifest.statistics.get(name, {}).get("edges")
        own = replace(transform, fit_max=math.inf) if isinstance(transform, Scaled) else transform, edges
    elif isinstance(rule, Times):
        own = rule.zone, rule.sources[name]
    elif isinstance(rule, Cross):
        own = [(part, recipe.transforms.get(part)) for part in rule.fields]
    elif isinstance(rule, Vectors):
        own = "vector", rule.length
    return own, rule.hash_buckets


@dataclass(frozen=True)
class FieldMap:
    """Maps one field's ids: `sources`, which are sorted, to `targets`, and any other id to `otherwise`."""

    sources: Ids
    targets: Ids
    otherwise: int
    shifted: tuple[int, int, int] = 0, 0, 0  # but a range of buckets, [start, stop), is moved by this much

    def __call__(self, ids: Ids) -> tuple[Ids, NDArray[np.bool_]]:
        """Map ids. Also returns a mask of those whose value has an id of its own in the target."""
        places = np.searchsorted(self.sources, ids).clip(max=len(self.sources) - 1)
        start, stop, shift = self.shifted
        listed, moved = self.sources[places] == ids, (ids >= start) & (ids < stop)
        return np.select([listed, moved], [self.targets[places], ids + shift], self.otherwise), listed | moved


class IdMap:
    """Maps the ids of `source` to those of `target`. A value that has no id there gets its field's rare id."""

    def __init__(self, source: Version, target: Version) -> None:
        self._versions = source, target
        self._summaries = [{field.name: field for field in each.manifest.fields} for each in self._versions]
        self._maps: dict[tuple[str, str], FieldMap] = {}

    @property
    def one_numbering(self) -> bool:
        """Whether both versions give the same ids to the values that they share."""
        source, target = (each.manifest for each in self._versions)
        return source.encoding in target.encodings or target.encoding in source.encodings

    @cached_property
    def changed(self) -> set[str]:
        """The fields that both versions name, but that their recipes define differently."""
        if self.one_numbering:
            return set()
        sides = [(each.recipe, each) for each in self._versions]
        both = self._summaries[0].keys() & self._summaries[1].keys()
        return {name for name in both if _meaning(*sides[0], name) != _meaning(*sides[1], name)}

    def field(self, name: str) -> FieldMap:
        """Return the map of a categorical field that both versions have, and that is not `changed`."""
        source, target = (summaries[name] for summaries in self._summaries)
        if (owners := (source.owner, target.owner)) not in self._maps:
            self._maps[owners] = self._build(source, target)
        return self._maps[owners]

    def _build(self, source: FieldSummary, target: FieldSummary) -> FieldMap:
        assert source.missing_id is not None and target.missing_id is not None
        if target.rare_id is None:
            (start, stop), (first, end) = source.ranges[0], target.ranges[0]
            moved = start, start + min(stop - start, end - first) - (source.missing_id != start), first - start
            return FieldMap(np.array([source.missing_id]), np.array([target.missing_id]), target.missing_id, moved)
        reserved = np.array(list({source.missing_id: target.missing_id, source.rare_id: target.rare_id}.items())).T
        here, there = (
            known_values(read_vocabulary(version.vocabulary, pc.field("field") == field.owner), field.owner)
            for version, field in zip(self._versions, (source, target), strict=True)
        )
        pairs = pa.table({"source": here["id"], "target": there["id"].take(pc.index_in(here["value"], there["value"]))})
        found = np.hstack([reserved, [np.asarray(column) for column in pairs.drop_null().columns]]).astype(np.int64)
        sources, targets = found[:, np.argsort(found[0])]
        return FieldMap(sources, targets, target.rare_id)


@dataclass(frozen=True)
class _Renumbered(Version):
    """A version whose ids are mapped as its rows are read."""

    ids: IdMap

    def read(self, part: Part) -> Iterator[Batch]:
        schema = self.manifest.schema
        for batch in super().read(part):
            sparse = np.empty_like(batch.sparse)
            for at, name in enumerate(schema.sparse):
                sparse[:, at] = self.ids.field(name)(batch.sparse[:, at])[0]
            lists = (
                join_lists(pa.array(self.ids.field(name)(np.asarray(items))[0]), offsets)
                for name, (items, offsets) in zip(schema.lists, map(split_lists, batch.lists), strict=True)
            )
            yield replace(batch, sparse=sparse, lists=tuple(lists))


def with_ids_of(version: Version, target: Version) -> Version:
    """Wrap `version` so that its rows are read with the ids of `target`, an ancestor or a descendant of it."""
    if version.manifest.encoding in target.manifest.encodings:
        return version
    return _Renumbered(version.path, version.manifest, IdMap(version, target))
