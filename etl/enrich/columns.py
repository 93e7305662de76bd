"""The columns that a step may use, and their values as keys, numbers or items of a list."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich.kernels import hashed
from ctrmill.formats.core.columns.arrays import Ints
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features import cells
from ctrmill.formats.features.times import Instants, TimeFormat
from ctrmill.formats.logs.detecting.matching import name_key

_NUMBERS = count()
_BETWEEN, _ESCAPES = "\x1f", (("\x1e", "\x1e0"), ("\x1f", "\x1e1"))  # for a key of several columns


@dataclass(eq=False)
class EventColumn:
    """A column of the events or of a side table, or one that a step makes."""

    name: str
    type: pa.DataType
    outcomes: frozenset[str] = frozenset()  # the `known_at` of each outcome that its value waits for
    is_read: bool = False  # from a log, and not made by a step
    is_member: bool = False  # it lies inside another column, as `user.id` does, and so is not written
    time_format: TimeFormat | None = None  # if it is its log's column `time`
    decimal: str | None = None  # its log's --decimal
    number_for: str | None = None  # a key of the spec that takes this text as numbers. The reader then checks it
    time_for: str | None = None  # likewise, as times
    time_parsers: dict[TimeFormat | None, Callable[[pa.Array], Instants]] = field(default_factory=dict)  # by pattern
    slot: str = field(default_factory=lambda: f"c{next(_NUMBERS)}")  # its name in a batch, which no other has

    def __post_init__(self) -> None:
        self.read_as = self.name  # in its log. A join's prefix changes only `name`

    @property
    def is_text(self) -> bool:
        return bool(self.type == pa.string())

    @property
    def known_at(self) -> str:
        """The name, in a batch, of the time at which this outcome became known."""
        return f"{self.slot}_known"

    def take_as_number(self, place: str) -> None:
        if self.is_text and self.is_read:
            self.number_for = self.number_for or place

    def take_as_time(self, place: str, pattern: TimeFormat | None, parser: Callable[[pa.Array], Instants]) -> None:
        if self.is_read and not pa.types.is_nested(self.type):
            self.time_for = self.time_for or place
            self.time_parsers.setdefault(pattern, parser)

    def numbers(self, rows: pa.RecordBatch) -> pa.Array:
        """Its values as doubles, with null for any that is missing, unreadable or infinite."""
        own = rows[self.slot]
        plain = pa.types.is_floating(own.type) or own.type == pa.bool_()
        values = own.cast(pa.float64()) if plain else pa.array(cells.numbers(own, self.decimal))
        return pc.if_else(pc.is_finite(values), values, None)

    def present(self, rows: pa.RecordBatch) -> pa.Array:
        """Its values, with null for empty text and NaN."""
        values = rows[self.slot]
        if pa.types.is_floating(self.type):
            return pc.if_else(pc.is_nan(values), None, values)
        if self.is_text and not self.is_read:
            values = cells.trimmed(values)
            return pc.if_else(pc.equal(values, ""), None, values)
        return values

    def keys(self, rows: pa.RecordBatch) -> pa.StringArray:
        """Its values as text, so that "7" matches "7.0" and a typed 7 or 7.0, and "007" does not."""
        texts = cells.text(self.present(rows))
        if pa.types.is_decimal(self.type):
            return pc.replace_substring_regex(texts, r"\.0*$|(\.\d*?)0+$", r"\1")
        return cells.Respeller()(texts) if self.is_text else texts

    def from_keys(self, keys: pa.StringArray) -> pa.Array:
        """The inverse of `keys`."""
        return (keys.cast(pa.timestamp("us")) if pa.types.is_timestamp(self.type) else keys).cast(self.type)


def key_of(columns: Sequence[EventColumn], rows: pa.RecordBatch) -> pa.StringArray:
    """One text for each row, which stands for its values of all these columns. It is empty if any is missing."""
    parts = [column.keys(rows) for column in columns] or [pa.repeat("*", len(rows))]
    if len(parts) == 1:
        return parts[0]
    for mark, escaped in _ESCAPES:
        parts = [pc.replace_substring(part, mark, escaped) for part in parts]
    return pc.if_else(reduce(np.logical_and, map(has_key, parts)), pc.binary_join_element_wise(*parts, _BETWEEN), "")


def has_key(keys: pa.StringArray) -> np.ndarray:
    return np.asarray(pc.binary_length(keys)) > 0


def parts_of(keys: pa.StringArray, columns: int) -> list[pa.StringArray]:
    """Split what `key_of` gave for so many columns into each column's own keys."""
    if columns < 2:
        return [keys][:columns]
    parts = [pc.list_element(pc.split_pattern(keys, _BETWEEN), at) for at in range(columns)]
    for mark, escaped in reversed(_ESCAPES):
        parts = [pc.replace_substring(part, escaped, mark) for part in parts]
    return parts


def likeness(columns: Iterable[EventColumn], rows: pa.RecordBatch) -> Ints:
    """Hash each row by its time and its single values in these columns, however those were spelled."""
    own = (each for each in columns if not each.time_format and each.type != pa.binary())
    own = (each for each in own if not pa.types.is_nested(each.type))
    return sum((hashed(each.keys(rows)) * (2 * at + 3) for at, each in enumerate(own)), np.asarray(rows["time"]))


class ColumnSet(list[EventColumn]):
    """The columns of the table `owner`. A name that differs only in case or punctuation finds one too."""

    def __init__(self, owner: str, columns: Iterable[EventColumn]) -> None:
        super().__init__(columns)
        self.owner = owner

    def find(self, name: str) -> EventColumn | None:
        alike = [each for each in self if each.name == name] or [
            each for each in self if name_key(each.name) == name_key(name) and not each.is_member
        ]
        return alike[0] if len(alike) == 1 else None

    def get(self, name: str, place: str, nested: bool = False) -> EventColumn:
        """The column that the spec names at `place`. It must hold single values, unless it may be `nested`."""
        found = self.find(name)
        if found is None:
            raise UsageError(f"{place}: {self.lacks(name)}")
        if pa.types.is_nested(found.type) and not nested:
            raise UsageError(f"{place}: '{name}' holds {found.type}, and single values are needed.")
        return found

    def lacks(self, name: str) -> str:
        """The message for a name that finds no column."""
        names = [each.name for each in self]
        near = difflib.get_close_matches(name, names, 1)
        listed = f"The columns are: {', '.join(names[:30]):.600}. A log with no header needs them named (--columns)."
        hint = f"Did you mean '{near[0]}'?" if near else listed
        return f"there is no column '{name}' in {self.owner}. {hint}"
