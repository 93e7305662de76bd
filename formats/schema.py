"""What the rows of a dataset version hold."""

from dataclasses import dataclass, field

from ctrmill.formats.documents import Document


@dataclass(frozen=True)
class Features(Document):
    """How TFRecord and OFRecord parts group the fields. Lists, keys and the weight go under their own names."""

    label: str = "label"
    dense: str = "dense"
    sparse: str = "sparse"
    crosses: str | None = None  # a feature of their own; otherwise they end `sparse`
    int32: bool = False  # OFRecord stores labels and ids as int32 lists, as OneFlow's scripts expect
    part_digits: int = 5  # part numbers are padded to this width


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
    features: Features = field(default_factory=Features)

    @property
    def fields(self) -> tuple[str, ...]:
        """Everything that a model may take as input."""
        return self.dense + self.sparse + self.lists
