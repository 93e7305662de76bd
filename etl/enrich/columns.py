"""The columns that a step may use. In SQL each has a name of ours, so users' names are never read as SQL."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from pyspark.sql import types

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.features import cells
from ctrmill.formats.logs.detecting.matching import name_key

_NUMBERS = count()


@dataclass(eq=False)
class Column:
    name: str
    type: types.DataType
    outcomes: frozenset["Column"] = frozenset()  # its value is known only once all of these are
    is_read: bool = False  # from a log, and not made by a step
    is_member: bool = False  # it lies inside another column, as `user.id` does, and so is not written
    is_time: bool = False  # it spells its log's column `time`
    sql: str = field(default_factory=lambda: f"_ctrmill_{next(_NUMBERS)}")
    number_for: str | None = None  # a key of the spec that takes this text as numbers. The reader then parses it

    @property
    def is_text(self) -> bool:
        return isinstance(self.type, types.StringType)

    @property
    def is_plain(self) -> bool:
        return not isinstance(self.type, types.ArrayType | types.MapType | types.StructType)

    @property
    def parsed(self) -> str:
        """The column of the numbers that the reader found in this text, with infinity where it found none."""
        return f"{self.sql}_number"

    @property
    def known_at(self) -> str:
        """The column of the time at which this outcome became known."""
        return f"{self.sql}_known"

    @property
    def stored(self) -> list[str]:
        """What a frame holds of a column that is read from a log."""
        return [self.sql, self.parsed] if self.number_for else [self.sql]

    def take_as_number(self, place: str) -> None:
        if self.is_text and self.is_read:
            self.number_for = self.number_for or place

    def as_number(self) -> str:
        """SQL for its value as a double, or null."""
        value = self.parsed if self.number_for else f"try_cast({self.sql} as double)"
        return f"if(abs({value}) < double('infinity'), {value}, null)"

    def as_present(self) -> str:
        """SQL for its value, or null where that is empty text or NaN."""
        if isinstance(self.type, types.FloatType | types.DoubleType):
            return f"if(isnan({self.sql}), null, {self.sql})"
        return f"nullif(trim({self.sql}), '')" if self.is_text and not self.is_read else self.sql

    def as_key(self) -> str:
        """SQL for its value as text, so that "7" matches "7.0" and a typed 7 or 7.0, and "007" does not."""
        value = self.as_present()
        if isinstance(self.type, types.FractionalType):
            whole = f"try_cast({value} as decimal(38, 0))"
            return f"if({whole} = {value}, string({whole}), string({value}))"
        if not self.is_text:
            return f"string({value})"
        respelled = value
        for pattern, replacement in cells.RESPELLINGS:
            respelled = f"regexp_replace({respelled}, r\"{pattern}\", '{replacement and '$1'}')"
        return f"if(instr({value}, '.') > 0, {respelled}, {value})"


def key_of(columns: Sequence[Column]) -> str:
    """SQL for one text that stands for the values of all these columns, or null if any is missing."""
    if not columns:
        return "''"
    *others, last = (column.as_key() for column in columns)
    return f"concat({''.join(f'string(length({each})), chr(58), {each}, ' for each in others)}{last})"


class Columns:
    """Columns by their names. One that differs only in case or punctuation is found too, as in a recipe."""

    def __init__(self, owner: str, columns: Iterable[Column] = ()) -> None:
        self.owner = owner
        self._columns = list(columns)

    def __iter__(self) -> Iterator[Column]:
        return iter(self._columns)

    def find(self, name: str) -> Column | None:
        alike = [each for each in self if each.name == name] or [
            each for each in self if name_key(each.name) == name_key(name) and not each.is_member
        ]
        return alike[0] if len(alike) == 1 else None

    def get(self, name: str, place: str) -> Column:
        """A column of single values, which the spec names at `place`."""
        found = self.find(name)
        if found is None:
            raise UsageError(f"{place}: {self.lacks(name)}")
        if not found.is_plain:
            raise UsageError(f"{place}: '{name}' holds {found.type.simpleString()}, and single values are needed.")
        return found

    def lacks(self, name: str) -> str:
        names = [each.name for each in self]
        near = difflib.get_close_matches(name, names, 1)
        listed = f"The columns are: {', '.join(names[:30]):.600}. A log with no header needs them named (--columns)."
        hint = f"Did you mean '{near[0]}'?" if near else listed
        return f"there is no column '{name}' in {self.owner}. {hint}"

    def add(self, column: Column, place: str, fix: str = "Choose another name") -> Column:
        if any(each.name.casefold() == column.name.casefold() for each in self):
            raise UsageError(f"{place}: there is already a column '{column.name}'. {fix}.")
        self._columns.append(column)
        return column
