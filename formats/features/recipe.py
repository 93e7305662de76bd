"""A recipe says what a log's columns are, and how each becomes a stored field. docs/recipes.md describes the file."""

import tomllib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.metadata.schema import RecordFeatures, Schema
from ctrmill.formats.core.storage import files
from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import (
    MAX_COLUMNS,
    Categories,
    Cross,
    FieldGroup,
    Lists,
    Numbers,
    Times,
    Values,
    Vectors,
    expand,
    require,
)
from ctrmill.formats.features.times import TimeFormat
from ctrmill.formats.features.transforms import Transform


@dataclass(frozen=True)
class RecipeText:
    """A recipe as TOML, such as the result of `init`."""

    recipe: str


RecipeSource = files.Location | Mapping[str, Any] | RecipeText


@dataclass(frozen=True, kw_only=True)
class Sequences(Document):
    """The log's rows are events. Those that share `by` are one sequence, in the order of `order`.

    With no `item`, a sequence is stored as a list, for word2vec. With it, each event stays a row, for retrieval.
    """

    by: str  # the column whose rows become one list, such as the user
    order: str  # the column that orders a list, such as the time
    item: str | None = None  # for retrieval: the category to recommend. Each of its values gets an id
    item_fields: tuple[str, ...] = ()  # the fields that describe the item
    user_fields: tuple[str, ...] = ()  # those that are known before it is chosen, such as the user's age or device

    def __post_init__(self) -> None:
        for key in ("item_fields", "user_fields"):
            object.__setattr__(self, key, expand(getattr(self, key)))
        require(self.item or not (self.item_fields or self.user_fields), "item_fields and user_fields need `item`")


@dataclass(frozen=True, kw_only=True)
class Recipe(Document):
    columns: tuple[str, ...] = ()  # their order in a log that has no header; `_` skips one
    labels: tuple[str, ...] = ()  # columns of 0 or 1
    keys: tuple[str, ...] = ()  # columns stored as raw text, to join on or to group metrics by; may be fields too
    weight: str | None = None  # a column of row weights, 0 or more
    # the least count at which a value gets its own id; by default, it follows from the rows. --min-count replaces it
    min_count: int | None = None
    max_values: int | None = None  # only so many of a field's commonest values get ids; --max-values replaces it
    first_id: int = 0  # where ids start
    rare_is_missing: bool = False  # one id a field stands for missing, rare and unseen values
    numbers: tuple[Numbers, ...] = ()  # columns of numbers
    categories: tuple[Categories, ...] = ()  # columns with one value a row
    lists: tuple[Lists, ...] = ()  # columns with any number of values a row
    crosses: tuple[Cross, ...] = ()  # one field from two or more categories, calendar parts or log-squared numbers
    plain_text: bool = False  # a line has no columns: its words are the one list's items
    sequences: Sequences | None = None  # the rows are users' events, for word2vec or for retrieval
    features: RecordFeatures = field(default_factory=RecordFeatures)  # names and types in TFRecord and OFRecord parts
    targets: tuple[str, ...] = ()  # columns of real numbers to predict, stored as they are
    optional: tuple[str, ...] = ()  # the labels and targets that a row may lack; it then does not count for that task
    # a label's own spellings, for 0 and then for 1, in any case: `{click = ["f", "t"]}`
    label_values: dict[str, tuple[str | int, str | int]] = field(default_factory=dict, hash=False)
    missing: tuple[str, ...] = ()  # other spellings of an empty cell or item, such as `'NULL'`; not for numbers
    time: str | None = None  # the column that a split by time follows; its `[[times]]` may give a format
    times: tuple[Times, ...] = ()  # columns of times; each makes a category for each calendar part, such as `when_hour`
    vectors: tuple[Vectors, ...] = ()  # columns with the same number of floats in every row
    classes: tuple[str, ...] = ()  # labels whose value is one of up to 1,000 classes, such as a rating or a topic
    as_written: bool = False  # `7.0`, `np.int64(7)` and `\N` are values of their own, and not `7`, `7` and missing
    group: str | None = None  # rows that share this column's value, such as a query, are a ranked list. It is a key too

    def __post_init__(self) -> None:
        for key in ("columns", "labels", "keys", "targets", "classes", "optional"):
            object.__setattr__(self, key, expand(getattr(self, key)))
        if self.group is not None:
            require(self.group not in self.outcomes, f"the group '{self.group}' cannot be a label or a target")
            require(not (self.plain_text or self.sequences), "text and sequences have no `group`")
            object.__setattr__(self, "keys", (self.group, *(key for key in self.keys if key != self.group)))
        require(self.min_count is None or self.min_count >= 1, "min_count must be 1 or more")
        if self.sequences and self.sequences.item:
            self._settle_events(self.sequences, self.sequences.item)
        require(self.max_values is None or self.max_values >= 1, "max_values must be 1 or more")
        require(0 <= self.first_id <= 1024, "first_id must be between 0 and 1024")
        made = [name for group in self.groups for name in group.names]
        require(made, "a recipe needs a field: add [[numbers]], [[categories]] or [[lists]]")
        require(len(made) <= MAX_COLUMNS, f"a recipe may have at most {MAX_COLUMNS:,} fields")
        for label in self.outcomes:
            require(label not in made, f"the label '{label}' is also a field, so a model would read its own answer")
        stored = [*made, *self.outcomes, *([] if self.weight is None else [self.weight])]
        require(all(name.strip() for name in (*stored, *self.keys)), "a name must not be empty")
        for names in (stored, self.keys, [name for name in self.columns if name != "_"]):
            for name, times in Counter(names).items():
                require(times == 1, f"'{name}' is listed {times} times")
        self._check_shares()
        crossable = set(self.coded) - {name for group in (*self.lists, *self.crosses) for name in group.names}
        for cross in self.crosses:
            require(len(set(cross.fields)) == len(cross.fields) > 1, "a cross needs two or more different fields")
            for name in cross.fields:
                require(name in crossable, f"'{name}' is crossed, so it must be a category or a log-squared number")
        self._check_outcomes()
        self._check_times()
        if self.sequential:
            self._check_sequences(len(stored))
        absent = set(self.inputs) - set(self.columns)
        require(not (self.columns and absent), f"columns lacks {', '.join(sorted(absent))}")
        _ = self.schema  # which refuses names that would collide in a part

    def _check_outcomes(self) -> None:
        for name in self.optional:
            require(name in self.outcomes, f"optional names '{name}', which is neither a label nor a target")
        for name, pair in self.label_values.items():
            require(name in self.labels, f"label_values names '{name}', which is not a label")
            different = len({str(each).strip().lower() for each in pair}) == 2
            require(different, f"label_values must give '{name}' two different spellings: for 0, and then for 1")

    def _check_shares(self) -> None:
        groups = {name: group for group in (*self.categories, *self.lists) for name in group.fields}
        for name, group in groups.items():
            if group.shares not in (None, name):
                owner = groups.get(group.shares)
                require(owner, f"'{name}' shares '{group.shares}', which is neither a category nor a list")
                require(owner and owner.shares in (None, group.shares), f"'{group.shares}' itself shares another field")
                own = owner is not group and (group.limited or group.ids)
                require(not own, f"'{name}' shares '{group.shares}', so that field alone says how values get ids")

    def _check_times(self) -> None:
        for column, times in Counter(name for group in self.times for name in group.fields).items():
            require(times == 1, f"'{column}' is listed {times} times in [[times]]")
            require(column not in self.outcomes, f"'{column}' is a time, so it cannot be a label or a target")
            kind = Numbers if self.time_format(column).unit else Categories
            alike = isinstance(self.rules.get(column), kind | None)
            require(
                alike, f"'{column}' is a time, and in that format may be a field only in [[{kind.__name__.lower()}]]"
            )

    def _check_sequences(self, stored: int) -> None:
        rule = self.sequences
        require(not (rule and self.plain_text), "plain_text excludes [sequences]")
        alone = stored == 1 and self.lists and not self.lists[0].max_items
        others = ". For retrieval with more fields, name the `item` under [sequences]" if rule else ""
        require(alone, f"text and sequences have one field, a list with no max_items, and no label or weight{others}")
        require(not (self.time or self.times), "text and sequences have no `time` and no [[times]]")
        require(set(self.keys) <= {rule and rule.by}, "the only key of sequences is their `by`, and text has none")
        require(not rule or len(self.inputs) == 3, "sequences need three columns: `by`, `order` and the list's")

    def _settle_events(self, rule: Sequences, item: str) -> None:
        """Check a recipe for retrieval, and put the user, the item and the time first among its keys."""
        columns = rule.by, item, rule.order
        require(len(set(columns)) == 3, "`by`, `item` and `order` must be three different columns")
        require(not (self.outcomes or self.weight or self.plain_text), "events for retrieval have no label or weight")
        require(self.time in (None, rule.order), "`time` must be the `order` of [sequences]")
        require(isinstance(self.rules.get(item), Categories), f"the item '{item}' must be listed in [[categories]]")
        users = {
            rule.by,
            *rule.user_fields,
            *(name for own in self.times for name in own.names if rule.order in own.fields),
        }
        for name in (*rule.item_fields, *rule.user_fields):
            require(name in self.rules, f"[sequences] names '{name}', which is no field")
        for name in self.rules:  # an item's field that is taken for the user's would give the answer away
            sides = (name in users) + (name in (item, *rule.item_fields))
            require(sides == 1, f"'{name}' must be in just one of item_fields and user_fields, under [sequences]")
        object.__setattr__(self, "keys", tuple(dict.fromkeys((*columns, *self.keys))))

    def for_retrieval(self) -> "Recipe":
        """This recipe of [sequences], with each event kept as a row. Its one list becomes the category to recommend."""
        assert self.sequences
        if self.item:
            return replace(self, time=self.sequences.order)
        shared = {
            key: getattr(self.lists[0], key) for key in ("fields", "min_count", "max_values", "hash_buckets", "ids")
        }
        rule = replace(self.sequences, item=self.lists[0].fields[0])
        return replace(self, sequences=rule, lists=(), categories=(Categories(**shared),), time=rule.order)

    @property
    def item(self) -> str | None:
        """The field to recommend, if the rows are events for retrieval."""
        return self.sequences.item if self.sequences else None

    @property
    def outcomes(self) -> tuple[str, ...]:
        """What a model may predict: the 0/1 labels, the targets, and the labels of several classes."""
        return self.labels + self.targets + self.classes

    @property
    def sequential(self) -> bool:
        """Whether a stored row is one sequence of words or items, for word2vec."""
        return self.plain_text or (self.sequences is not None and not self.item)

    @property
    def groups(self) -> tuple[FieldGroup, ...]:
        return (*self.numbers, *self.vectors, *self.categories, *self.times, *self.crosses, *self.lists)

    @cached_property
    def rules(self) -> dict[str, FieldGroup]:
        """Each field's group of settings. A field that shares another's ids gets its `hash_buckets` and `ids`."""
        rules = {name: group for group in self.groups for name in group.names}
        for name, owner in self.shares.items():
            own, shared = rules[name], rules[owner]
            assert isinstance(own, Values) and isinstance(shared, Values)
            rules[name] = replace(own, hash_buckets=shared.hash_buckets, ids=shared.ids)
        return rules

    @cached_property
    def shares(self) -> dict[str, str]:
        """Maps each field that shares another's ids to that field."""
        pairs = ((name, group.shares) for group in (*self.categories, *self.lists) for name in group.fields)
        return {name: owner for name, owner in pairs if owner and owner != name}

    def sharing(self, owner: str) -> tuple[str, ...]:
        """A field, and those that use its ids."""
        return owner, *(name for name, shared in self.shares.items() if shared == owner)

    def own_ids(self, name: str) -> int | None:
        """How many ids a field has, if its values are ids already."""
        rule = self.rules[name]
        return rule.ids if isinstance(rule, Values) else None

    def read_label(self, name: str, column: cells.Column) -> tuple[NDArray[np.int8], NDArray[np.bool_]]:
        """A label's values, with -1 where there is none; and the rows that must be rejected for it."""
        labels = cells.labels(column, self.label_values.get(name, ()), self.missing)
        return np.maximum(labels, -1), labels == cells.BAD_LABEL if name in self.optional else labels < 0

    def time_format(self, column: str) -> TimeFormat:
        return next((group.time_format for group in self.times if column in group.fields), TimeFormat())

    @cached_property
    def numeric(self) -> dict[str, Numbers]:
        return {name: group for group in self.numbers for name in group.fields}

    @property
    def quantities(self) -> tuple[str, ...]:
        """The columns that are parsed as numbers: the numeric fields, the weight and the targets."""
        return *self.numeric, *filter(None, [self.weight]), *self.targets

    @cached_property
    def transforms(self) -> dict[str, Transform]:
        return {name: group.build(index) for group in self.numbers for index, name in enumerate(group.fields)}

    @cached_property
    def coded(self) -> tuple[str, ...]:
        """The fields that a parsed block holds as text: all but vectors, and numbers that are not made categories."""
        others = {name for name, transform in self.transforms.items() if transform.makes != "category"}
        return tuple(name for name, rule in self.rules.items() if not (name in others or isinstance(rule, Vectors)))

    @cached_property
    def looked_up(self) -> tuple[str, ...]:
        """The fields whose values are found in a vocabulary: the coded ones that are neither hashed nor ids."""
        return tuple(name for name in self.coded if not self.rules[name].buckets)

    @cached_property
    def counted(self) -> tuple[str, ...]:
        """The fields that have a vocabulary of their own."""
        return tuple(name for name in self.looked_up if name not in self.shares)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that are read from a log."""
        read = (name for group in self.groups if group.names and not isinstance(group, Cross) for name in group.fields)
        others = (self.sequences.by, self.sequences.order) if self.sequences else (self.weight,) if self.weight else ()
        return tuple(dict.fromkeys((*self.outcomes, *read, *self.keys, *others, *filter(None, [self.time]))))

    @cached_property
    def schema(self) -> Schema:
        dense = tuple(name for name, transform in self.transforms.items() if transform.makes == "number")
        lists = tuple(name for group in self.lists for name in group.names)
        vectors = tuple((name, group.length or 0) for group in self.vectors for name in group.fields)
        others = {*dense, *lists, *dict(vectors)}
        sparse = tuple(name for name in self.rules if name not in others)
        crosses = tuple(cross.names[0] for cross in self.crosses)
        fields = self.labels, dense, sparse, crosses, lists, self.keys, self.weight, self.features
        return Schema(*fields, self.targets, vectors, self.optional, self.classes, self.group)

    def threshold(self, name: str) -> int:
        """The least count at which a value of the field gets an id of its own."""
        assert self.min_count, "`prepare` sets it once it knows the number of rows"
        rule = self.rules[name]
        return rule.min_count or (1 if isinstance(rule, Times) or name == self.item else self.min_count)

    def unlabelled(self) -> "Recipe":
        """This recipe for logs that have no labels, targets or weight."""
        return self._unlabelled

    @cached_property
    def _unlabelled(self) -> "Recipe":
        return replace(self, labels=(), targets=(), classes=(), optional=(), label_values={}, weight=None)

    def with_lengths(self, lengths: Mapping[str, int]) -> "Recipe":
        """This recipe with `lengths` filled in for the vectors that state none."""
        vectors: list[Vectors] = []
        for group in self.vectors:
            measured = (Vectors(fields=(name,), length=lengths.get(name)) for name in group.fields)
            vectors += [group] if group.length else measured
        return replace(self, vectors=tuple(vectors))

    def for_scoring(self, fields: Collection[str]) -> "Recipe":
        """This recipe cut down to what a trained model of these fields reads: no keys, `time` or unused columns."""
        crosses = tuple(cross for cross in self.crosses if cross.names[0] in fields)
        wanted = {*fields, *(name for cross in crosses for name in cross.fields)}

        def kept(groups: Sequence[FieldGroup]) -> tuple[Any, ...]:
            return tuple(self._own_group(name) for group in groups for name in group.fields if name in wanted)

        times = (
            replace(group, fields=(column,), parts=tuple(part for part in group.parts if f"{column}_{part}" in wanted))
            for group in self.times
            for column in group.fields
        )
        return replace(
            self,
            keys=(),
            group=None,
            time=None,
            numbers=kept(self.numbers),
            vectors=kept(self.vectors),
            categories=kept(self.categories),
            times=tuple(group for group in times if group.parts),
            lists=kept(self.lists),
            crosses=crosses,
        )

    def _own_group(self, name: str) -> FieldGroup:
        """A fitted field's settings, in a group of its own. The manifest says whose ids it shares."""
        rule = self.rules[name]
        if isinstance(rule, Numbers):
            return replace(rule, fields=(name,), fit_max=())
        return replace(rule, fields=(name,), shares=None) if isinstance(rule, Values) else replace(rule, fields=(name,))


def load_recipe(name: RecipeSource, min_count: int | None = None, max_values: int | None = None) -> Recipe:
    """Load a preset, a file, a dict or a draft. The two limits replace the recipe's own, but not a group's."""
    limits = {key: value for key, value in (("min_count", min_count), ("max_values", max_values)) if value is not None}
    name = tomllib.loads(name.recipe) if isinstance(name, RecipeText) else name
    if isinstance(name, Mapping):
        return documents.check(Recipe, dict(name) | limits, "The recipe")
    return documents.check(Recipe, documents.read_toml(name, "formats.features") | limits, str(name))
