"""The names and roles of the columns in a dataset version."""

from collections import Counter
from dataclasses import dataclass, field

from ctrmill.formats.core.metadata.documents import Document, omit_default


@dataclass(frozen=True)
class RecordFeatures(Document):
    """How TFRecord and OFRecord parts group the fields. What is not named here goes under its own name."""

    label: str = "label"  # the feature that holds the labels
    dense: str = "dense"  # the feature that holds the numbers
    sparse: str = "sparse"  # the feature that holds the ids
    crosses: str | None = None  # a feature for the crosses' ids; otherwise they end `sparse`
    int32: bool = False  # OFRecord stores labels and ids as int32 lists, as OneFlow's scripts expect
    part_digits: int = 5  # part numbers are padded to this width

    def __post_init__(self) -> None:
        if not 0 <= self.part_digits <= 20:
            raise ValueError(f"part_digits must be from 0 to 20, not {self.part_digits}")

    @property
    def names(self) -> tuple[str, ...]:
        return (self.label, self.dense, self.sparse, *([self.crosses] if self.crosses else []))


@dataclass(frozen=True)
class Schema(Document):
    """Field names by role, each in the recipe's order, which is also the order of a `Batch`'s columns."""

    labels: tuple[str, ...] = ()  # none in unlabelled logs and in sequences
    dense: tuple[str, ...] = ()
    sparse: tuple[str, ...] = ()  # one id a row
    crosses: tuple[str, ...] = ()  # the last fields of `sparse` that are crosses of others
    lists: tuple[str, ...] = ()  # any number of ids a row
    keys: tuple[str, ...] = ()  # raw text, carried through; a key may share its name with a field
    weight: str | None = None
    features: RecordFeatures = field(default_factory=RecordFeatures)
    targets: tuple[str, ...] = omit_default(())  # real numbers to predict
    vectors: tuple[tuple[str, int], ...] = omit_default(())  # each with its length
    optional: tuple[str, ...] = omit_default(())  # the labels and targets that a row may lack
    classes: tuple[str, ...] = omit_default(())  # labels of several classes, stored as class numbers after `labels`
    group: str | None = omit_default(None)  # the first key, if rows that share it are a ranked list, stored together

    def __post_init__(self) -> None:
        if self.crosses and self.sparse[-len(self.crosses) :] != self.crosses:
            raise ValueError(f"the crosses {self.crosses} must be the last sparse fields")
        beside = (
            *self.lists,
            *self.key_columns,
            *([self.weight] if self.weight else []),
            *self.targets,
            *self.vector_names,
        )
        # Any version can be converted to any format, so its names must suit both Parquet and the record formats.
        for names in (self.all_labels + self.dense + self.sparse, self.features.names):
            for name, count in Counter(names + beside).items():
                if count > 1:
                    raise ValueError(f"two columns or features would be stored as '{name}'. Rename one of them")

    @property
    def all_labels(self) -> tuple[str, ...]:
        """The columns of `Batch.labels`: the 0/1 labels, and then those of several classes."""
        return self.labels + self.classes

    @property
    def key_columns(self) -> tuple[str, ...]:
        """The names that keys are stored under: their own, with `_key` added where that is taken."""
        taken = {*self.all_labels, *self.targets, *self.fields, *self.features.names, self.weight}
        return tuple(f"{key}_key" if key in taken else key for key in self.keys)

    @property
    def vector_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.vectors)

    @property
    def fields(self) -> tuple[str, ...]:
        """Everything that a model may take as input."""
        return self.dense + self.vector_names + self.sparse + self.lists
