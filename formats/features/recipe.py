"""A recipe says what a log's columns are, and how each becomes a stored field. docs/recipes.md describes the file."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from ctrmill.formats.core import documents, files
from ctrmill.formats.core.documents import Document
from ctrmill.formats.core.schema import Features, Schema
from ctrmill.formats.features.transforms import TRANSFORMS, Transform

MAX_COLUMNS = 10_000
MAX_BUCKETS = 1 << 30

_RANGE = re.compile(r"(.*?)(\d{1,9})\.\.\1(\d{1,9})")


def expand(names: Iterable[str]) -> tuple[str, ...]:
    """Names, with each range such as `I1..I13` spelled out."""
    result: list[str] = []
    for name in names:
        if match := _RANGE.fullmatch(name):
            stem, first, last = match.groups()
            _require(int(first) <= int(last), f"the range '{name}' must run upwards")
            numbers = range(int(first), int(last) + 1)[: MAX_COLUMNS + 1]
            result += [f"{stem}{number:0{len(first)}d}" for number in numbers]
        else:
            result.append(name)
        _require(len(result) <= MAX_COLUMNS, f"at most {MAX_COLUMNS:,} columns can be named")
    return tuple(result)


def _require(holds: object, rule: str) -> None:
    if not holds:
        raise ValueError(rule)


@dataclass(frozen=True, kw_only=True)
class Group(Document):
    """Fields that share their settings. The last three say how a field's values get ids."""

    fields: tuple[str, ...]
    min_count: int | None = None  # by default, the recipe's
    max_values: int | None = None  # keep only this many of the commonest values
    hash_buckets: int | None = None  # hash every value, and keep no vocabulary

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", expand(self.fields))
        for key in ("min_count", "max_values", "hash_buckets"):
            _require(getattr(self, key) is None or getattr(self, key) >= 1, f"{key} must be 1 or more")
        if self.hash_buckets:
            _require(self.hash_buckets <= MAX_BUCKETS, f"hash_buckets must be at most {MAX_BUCKETS:,}")
            _require(not (self.min_count or self.max_values), "hash_buckets excludes min_count and max_values")

    @property
    def names(self) -> tuple[str, ...]:
        """The fields that the group makes."""
        return self.fields

    @property
    def buckets(self) -> int | None:
        """How many ids the values share, where that is fixed and nothing is counted."""
        return self.hash_buckets


@dataclass(frozen=True, kw_only=True)
class Numbers(Group):
    transform: str = "log-standard"  # a key of `TRANSFORMS`
    default: float | None = None  # stands in for a missing or unreadable number, before the transform
    quantiles: int | None = None  # how many buckets
    fit_max: tuple[float, ...] = ()  # one a field: a larger number counts as this when the scale is fitted
    clamp: bool = False  # keep min-max results inside [0, 1]

    def __post_init__(self) -> None:
        super().__post_init__()
        kind = TRANSFORMS.get(self.transform)
        _require(kind, f"transform must be one of {', '.join(TRANSFORMS)}, not {self.transform!r:.40}")
        _require(len(self.fit_max) in (0, len(self.fields)), "fit_max must hold one number for each field")
        _require(abs(self.default or 0) < 3.4e38, "default must fit a 32-bit float")
        counted = self.min_count or self.max_values or self.hash_buckets
        _require(self.build(0).makes == "category" or not counted, f"'{self.transform}' numbers have no vocabulary")

    def build(self, index: int) -> Transform:
        """The transform of the group's field at `index`. A setting that it has no use for is refused."""
        given: dict[str, Any] = {"default": self.default, "quantiles": self.quantiles, "clamp": self.clamp or None}
        given["fit_max"] = self.fit_max[index] if self.fit_max else None
        settings = {key: value for key, value in given.items() if value is not None}
        for key in settings:
            takers = [name for name, kind in TRANSFORMS.items() if key in (each.name for each in fields(kind))]
            _require(self.transform in takers, f"{key} needs transform = {' or '.join(map(repr, takers))}")
        return TRANSFORMS[self.transform](**settings)

    @property
    def buckets(self) -> int | None:
        return self.quantiles or self.hash_buckets


@dataclass(frozen=True, kw_only=True)
class Categories(Group):
    default: str = ""  # stands in for a missing value


@dataclass(frozen=True, kw_only=True)
class Lists(Group):
    separator: str = "|"  # between items, in text
    max_items: int | None = None  # keep only the last so many

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.separator, "separator must not be empty")
        _require(self.max_items is None or self.max_items >= 1, "max_items must be 1 or more")


@dataclass(frozen=True, kw_only=True)
class Cross(Group):
    """One field, whose value is the combination of the values of `fields`."""

    name: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name or "_x_".join(self.fields),)


@dataclass(frozen=True, kw_only=True)
class Sequences(Document):
    """The log's rows are events. Those that share `by` become one list, in the order of `order`."""

    by: str
    order: str


@dataclass(frozen=True, kw_only=True)
class Recipe(Document):
    columns: tuple[str, ...] = ()  # their order in a log that has no header
    labels: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    weight: str | None = None
    min_count: int = 200
    max_values: int | None = None  # for each field whose group sets none
    first_id: int = 0
    rare_is_missing: bool = False  # one id a field stands for missing, rare and unseen values
    numbers: tuple[Numbers, ...] = ()
    categories: tuple[Categories, ...] = ()
    lists: tuple[Lists, ...] = ()
    crosses: tuple[Cross, ...] = ()
    plain_text: bool = False  # a line has no columns: its words are the one list's items
    sequences: Sequences | None = None
    features: Features = field(default_factory=Features)

    def __post_init__(self) -> None:
        for key in ("columns", "labels", "keys"):
            object.__setattr__(self, key, expand(getattr(self, key)))
        _require(self.min_count >= 1, "min_count must be 1 or more")
        _require(self.max_values is None or self.max_values >= 1, "max_values must be 1 or more")
        _require(0 <= self.first_id <= 1024, "first_id must be between 0 and 1024")
        made = [name for group in self.groups for name in group.names]
        _require(made, "a recipe needs a field: add [[numbers]], [[categories]] or [[lists]]")
        _require(len(made) <= MAX_COLUMNS, f"a recipe may have at most {MAX_COLUMNS:,} fields")
        for label in self.labels:
            _require(label not in made, f"the label '{label}' is also a field, so a model would read its own answer")
        stored = [*made, *self.labels, *([] if self.weight is None else [self.weight])]
        _require(all(name.strip() for name in (*stored, *self.keys)), "a name must not be empty")
        for names in (stored, self.keys, [name for name in self.columns if name != "_"]):
            for name, times in Counter(names).items():
                _require(times == 1, f"'{name}' is listed {times} times")
        crossable = set(self.coded) - {name for group in (*self.lists, *self.crosses) for name in group.names}
        for cross in self.crosses:
            _require(len(set(cross.fields)) == len(cross.fields) > 1, "a cross needs two or more different fields")
            for name in cross.fields:
                _require(name in crossable, f"'{name}' is crossed, so it must be a category or a log-squared number")
        if self.sequential:
            rule = self.sequences
            _require(not (rule and self.plain_text), "plain_text excludes [sequences]")
            alone = len(stored) == 1 and self.lists and not self.lists[0].max_items
            _require(alone, "text and sequences have one field, a list with no max_items, and no label or weight")
            _require(set(self.keys) <= {rule and rule.by}, "the only key of sequences is their `by`, and text has none")
            _require(not rule or len(self.inputs) == 3, "sequences need three columns: `by`, `order` and the list's")
        absent = set(self.inputs) - set(self.columns)
        _require(not (self.columns and absent), f"columns lacks {', '.join(sorted(absent))}")
        _ = self.schema  # which refuses names that would collide in a part

    @property
    def sequential(self) -> bool:
        return self.plain_text or self.sequences is not None

    @property
    def groups(self) -> tuple[Group, ...]:
        return (*self.numbers, *self.categories, *self.crosses, *self.lists)

    @cached_property
    def rules(self) -> dict[str, Group]:
        """Each field's settings."""
        return {name: group for group in self.groups for name in group.names}

    @cached_property
    def numeric(self) -> dict[str, Numbers]:
        return {name: group for group in self.numbers for name in group.fields}

    @cached_property
    def transforms(self) -> dict[str, Transform]:
        return {name: group.build(index) for group in self.numbers for index, name in enumerate(group.fields)}

    @cached_property
    def coded(self) -> tuple[str, ...]:
        """The fields that a parsed block holds as text: categories, crosses, lists, and numbers made categories."""
        numeric = self.transforms
        return tuple(name for name in self.rules if name not in numeric or numeric[name].makes == "category")

    @cached_property
    def counted(self) -> tuple[str, ...]:
        """The fields that have a vocabulary: the coded ones that are not hashed."""
        return tuple(name for name in self.coded if not self.rules[name].buckets)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that are read from a log."""
        read = (name for group in self.groups for name in group.fields)
        others = (self.sequences.by, self.sequences.order) if self.sequences else (self.weight,) if self.weight else ()
        return tuple(dict.fromkeys((*self.labels, *read, *self.keys, *others)))

    @cached_property
    def schema(self) -> Schema:
        dense = tuple(name for name, transform in self.transforms.items() if transform.makes == "number")
        lists = tuple(name for group in self.lists for name in group.names)
        others = {*dense, *lists}
        sparse = tuple(name for name in self.rules if name not in others)
        crosses = tuple(cross.names[0] for cross in self.crosses)
        return Schema(self.labels, dense, sparse, crosses, lists, self.keys, self.weight, self.features)

    def threshold(self, name: str) -> int:
        """The least count at which a value of the field gets an id of its own."""
        return self.rules[name].min_count or self.min_count

    def unlabelled(self) -> "Recipe":
        """The same fields, from logs that have neither labels nor a weight."""
        return replace(self, labels=(), weight=None)


def load_recipe(name: files.Location, min_count: int | None = None, max_values: int | None = None) -> Recipe:
    """A preset or a user's file. The two limits replace the recipe's own, but not those that a group sets."""
    limits = {key: value for key, value in (("min_count", min_count), ("max_values", max_values)) if value is not None}
    return documents.check(Recipe, documents.read_toml(name, "recipes") | limits, str(name))
