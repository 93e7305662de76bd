"""Parses a column as text, categories, numbers, labels, lists or vectors. Parquet and its CSV copy give the same."""

from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import decoded, is_list, join_lists, of_numbers, split_lists
from ctrmill.formats.features.strings import unwrap

SPACES = " \t\r\n"
LARGEST = float(np.finfo(np.float32).max)
HIVE_NULL = "\\N"
NULLS = ["", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "None", HIVE_NULL]
FALSE, TRUE = ["0", "false", "no"], ["1", "true", "yes"]
EMPTY_LABEL, BAD_LABEL = -2, -1  # what `labels` gives for an empty cell, and for any other that is not a label
BRACKETS, QUOTES = r"^[\[({]|[\])}]$", "^['\"]|['\"]$"  # around a list, and around an item
ZERO_FRACTION = r"^([+-]?\d+)\.0*$"
MAX_ITEMS = 100_000  # in a list. A row with more is rejected

# The one spelling of keys: regex replacements, in order, that Arrow, TensorFlow and Spark all apply. They undo what
# writers do to a value: NumPy 2 prints 7 as np.int64(7), pandas as 7.0 beside a gap, and Hive writes \N for none.
RESPELLINGS = (
    (r"^(?:np|numpy)\.(?:u?int\d+|float\d+|str_)\('?([^']*)'?\)$", r"\1"),
    (r"^(-?\d+)\.0$", r"\1"),
    (r"^\\N$", ""),
)
ODDLY_SPELLED = "|".join(pattern for pattern, _ in RESPELLINGS)
CURRENCY = r"^([+-]?)\p{Sc} ?(.)|(\d) ?\p{Sc}$", r"\1\2\3"  # drops the sign of $6.74 or 3 €

DIGITS, DECIMAL = r"^\d{1,18}$", r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?"

_NUMBER = rf"(?i)^({DECIMAL}|[+-]?nan(\(\w*\))?)$"
_CALL = r"^(?:np\.|numpy\.)?(?:array|tensor|DenseVector|WrappedArray)\((\[[^=]*\]|[^=]*)(?:,\s*\w+=.*)?\)$"
_SCALAR_CALL = r"(?:np|numpy)\.(?:float|u?int)\d+\(([^()]*)\)"
_VECTOR_MARKS = r"""^[\[({]+|[\])}]+$|['"]"""
_CODED_TEXT = pa.dictionary(pa.int32(), pa.string())

Column: TypeAlias = pa.Array | pa.ChunkedArray


def unchunked(column: Column) -> pa.Array:
    """The column as one array."""
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def to_mask(column: Column) -> NDArray[np.bool_]:
    """A column of booleans as a writable NumPy array."""
    return np.array(unchunked(column).to_numpy(zero_copy_only=False), bool)


def matches(column: Column, pattern: str) -> NDArray[np.bool_]:
    """Mark the values in which RE2 finds the `pattern`."""
    return to_mask(pc.match_substring_regex(column, pattern))


def texts_among(column: Column) -> pa.StringArray | None:
    """A text column's values, each only once if it is dictionary-encoded. None for a column of any other type."""
    values = unchunked(column).dictionary if pa.types.is_dictionary(column.type) else column
    return unchunked(values) if values.type == pa.string() else None


def may_need_decimal(kind: pa.DataType) -> bool:
    """Whether a column of this type may spell its numbers with a decimal comma or with marks between thousands."""
    return not (pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def text(column: Column) -> Column:
    """A column of any plain type as text, with "" for a null."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return text(column.cast(kind.value_type))
    if pa.types.is_floating(kind):
        # Data frames turn a column of integers into floats as soon as one is missing.
        wide = column.cast(pa.float64())
        integral = pc.and_(pc.equal(wide, pc.floor(wide)), pc.less(pc.abs(wide), 2.0**63))
        digits = pc.if_else(integral, wide, 0.0).cast(pa.int64(), safe=False).cast(pa.string())
        column = pc.if_else(pc.is_nan(wide), "", pc.if_else(integral, digits, column.cast(pa.string())))
    elif pa.types.is_timestamp(kind) or pa.types.is_time(kind):
        utc = column.cast(pa.timestamp(kind.unit)) if pa.types.is_timestamp(kind) else column
        column = pc.utf8_rtrim(pc.replace_substring_regex(utc.cast(pa.string()), r"(\.\d*?)0*$", r"\1"), ".")
    column = column if column.type == pa.string() else column.cast(pa.string())
    return column.fill_null("") if column.null_count else column


def trimmed(column: Column) -> pa.StringArray:
    """A column as `text`, with no white space around its values."""
    return unchunked(pc.ascii_trim(text(column), SPACES))


def blanked(values: pa.StringArray, missing: Collection[str]) -> pa.StringArray:
    """The values, with "" in place of those in `missing`."""
    return pc.if_else(pc.is_in(values, pa.array(missing)), "", values) if missing else values


class Respeller:
    """Applies `RESPELLINGS` to trimmed values. `changed` says whether any so far has needed it."""

    changed = False

    def __call__(self, values: pa.StringArray) -> pa.StringArray:
        content = unwrap(values)[1].tobytes()
        if (b"." in content or b"\\" in content) and matches(values, ODDLY_SPELLED).any():
            self.changed = True
            for pattern, replacement in RESPELLINGS:
                values = pc.replace_substring_regex(values, pattern, replacement)
        return values


def cleaned(values: pa.StringArray, missing: Collection[str], respell: Respeller | None) -> pa.StringArray:
    """Respell trimmed values, with "" for those that are in `missing` before or after that."""
    values = blanked(values, missing)
    other = respell(values) if respell else values
    return values if other is values else blanked(other, missing)


def categories(
    column: Column, default: str = "", missing: Collection[str] = (), respell: Respeller | None = None
) -> pa.DictionaryArray:
    """A column as trimmed, dictionary-encoded text. Empty values, and those in `missing`, become `default`."""
    coded = unchunked(
        column if column.type == _CODED_TEXT and not column.null_count else text(column).dictionary_encode()
    )
    distinct = coded.dictionary
    padded = unwrap(distinct)[1].min(initial=255) <= ord(" ")
    values = cleaned(trimmed(distinct) if padded else distinct, missing, respell)
    if default:
        values = pc.if_else(pc.equal(values, ""), default, values)
    return coded if values is distinct or values.equals(distinct) else values.dictionary_encode().take(coded.indices)


def numbers(column: Column, decimal: str | None = None) -> NDArray[np.float64]:
    """A column as floats: NaN where missing, and infinity where unreadable or beyond a 32-bit float."""
    return np.asarray(decoded(coded_numbers(column, decimal)))


def coded_numbers(column: Column, decimal: str | None = None) -> pa.Array:
    """`numbers` as an Arrow array. Those parsed from text stay dictionary-encoded, as few of them differ."""
    if column.type == pa.float64() or pa.types.is_integer(column.type):
        return _in_range(np.asarray(unchunked(column).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)))
    coded = categories(column)
    values = _parse(coded.dictionary, decimal if may_need_decimal(column.type) else None)
    return pa.DictionaryArray.from_arrays(coded.indices, _in_range(values), safe=False)


def _in_range(values: NDArray[np.float64]) -> pa.Array:
    beyond = np.abs(values) > LARGEST
    return of_numbers(np.where(beyond, np.inf, values) if beyond.any() else values)


def without_currency(values: pa.StringArray) -> pa.StringArray:
    """Drop the currency signs of trimmed numbers. Gives the very same array if a look at its bytes shows none."""
    content = unwrap(values)[1]
    possible = content.max(initial=0) > 127 or (content == ord("$")).any()
    return pc.replace_substring_regex(values, *CURRENCY) if possible and matches(values, CURRENCY[0]).any() else values


def _parse(values: pa.StringArray, decimal: str | None) -> NDArray[np.float64]:
    values = pc.if_else(pc.is_in(values, pa.array(NULLS)), "nan", without_currency(values))
    if decimal:
        mark, groups = (".", "[, '\u00a0\u202f’]") if decimal == "point" else (",", "[. '\u00a0\u202f’]")
        grouped = pc.match_substring_regex(
            values, rf"^[+-]?[1-9]\d{{0,2}}({groups}\d{{2,3}})*{groups}\d{{3}}(\{mark}\d*)?$"
        )
        values = pc.if_else(grouped, pc.replace_substring_regex(values, groups, ""), values)
        if decimal == "comma":  # a point that is left cannot be read
            values = pc.replace_substring(pc.replace_substring(values, ".", "?"), ",", ".")
    try:
        return np.asarray(values.cast(pa.float64()))
    except pa.ArrowInvalid:
        values = pc.ascii_lower(pc.replace_substring(values, "−", "-"))
        for word, digit in (("false", "0"), ("true", "1")):
            values = pc.if_else(pc.equal(values, word), digit, values)
        return np.asarray(pc.if_else(pc.match_substring_regex(values, _NUMBER), values, "inf").cast(pa.float64()))


def _plain_words(words: pa.StringArray) -> pa.StringArray:
    return pc.replace_substring_regex(pc.utf8_lower(pc.ascii_trim(words, SPACES)), ZERO_FRACTION, r"\1")


def labels(column: Column, spellings: Sequence[object] = (), missing: Collection[str] = ()) -> NDArray[np.int8]:
    """Parse labels as 0, 1, `EMPTY_LABEL` or `BAD_LABEL`. Two `spellings`, for 0 and 1, replace the usual ones."""
    coded = categories(column, missing=missing)
    if spellings:
        words, choices = _plain_words(coded.dictionary), [_plain_words(pa.array([str(each)])) for each in spellings]
    else:
        words = pc.replace_substring_regex(pc.ascii_lower(coded.dictionary), r"^([01])([.,]0+)?(e[+-]?0+)?$", r"\1")
        choices = [pa.array(FALSE), pa.array(TRUE)]
    known = [to_mask(pc.is_in(words, choice)) for choice in choices]
    empty = to_mask(pc.is_in(coded.dictionary, pa.array([*NULLS, "nan", "NaN"])))
    return np.select([*known, empty], [0, 1, EMPTY_LABEL], BAD_LABEL).astype(np.int8).take(np.asarray(coded.indices))


def parse_ids(values: pa.StringArray, count: int) -> NDArray[np.int64]:
    """Each value as a whole number below `count`; `count` itself where it is empty; and otherwise -1."""
    digits = pc.replace_substring_regex(values, ZERO_FRACTION, r"\1")
    found = np.asarray(pc.if_else(pc.match_substring_regex(digits, DIGITS), digits, "-1").cast(pa.int64()))
    return np.select([to_mask(pc.equal(values, "")), found < count], [count, found], -1)


def vectors(column: Column, decimal: str | None = None, missing: Collection[str] = ()) -> pa.ListArray:
    """Each row's floats, as `numbers` reads them. In text, any of `,;|` and spaces part them, within any brackets.

    What NumPy, PyTorch and Spark print around a vector or its items, such as array(...) or np.float32(...), is dropped.
    """
    column = unchunked(column)
    if not is_list(column.type):
        cell = blanked(trimmed(column), [*NULLS, "nan", "NaN", *missing])
        if pc.any(pc.match_substring(cell, "(")).as_py():
            cell = pc.replace_substring_regex(pc.replace_substring_regex(cell, _CALL, r"\1"), _SCALAR_CALL, r"\1")
        cell = pc.replace_substring_regex(cell, _VECTOR_MARKS, "")
        spaced = pc.replace_substring_regex(cell, r"[\s;|]+" if decimal == "comma" else r"[\s;|,]+", " ")
        column = lists(spaced, " ")
    items, offsets = split_lists(column)
    values = numbers(items.cast(pa.float64()) if pa.types.is_floating(items.type) else items, decimal)
    return join_lists(pa.array(values.astype(np.float32)), offsets)


def lists(
    column: Column,
    separator: str = "|",
    max_items: int | None = None,
    brackets: bool = False,
    missing: Collection[str] = (),
    respell: Respeller | None = None,
) -> pa.ListArray:
    """A column as lists of dictionary-encoded text: each row's last `max_items` items that are not empty.

    Text is split at `separator`. With `brackets`, those around a list and the quotes around its items are dropped.
    """
    column = unchunked(column)
    if not is_list(column.type):
        cell = pc.replace_substring_regex(trimmed(column), BRACKETS, "") if brackets else text(column)
        column = pc.split_pattern(cell, separator, max_splits=MAX_ITEMS)  # see `too_long`
    items = trimmed(column.flatten())
    items = cleaned(trimmed(pc.replace_substring_regex(items, QUOTES, "")) if brackets else items, missing, respell)
    owners = np.repeat(np.arange(len(column)), np.asarray(pc.list_value_length(column).fill_null(0)))
    kept = np.flatnonzero(np.asarray(pc.binary_length(items)))
    if max_items:
        ends = np.cumsum(np.bincount(owners[kept], minlength=len(column)))
        kept = kept[ends[owners[kept]] - np.arange(len(kept)) <= max_items]
    offsets = np.searchsorted(owners[kept], np.arange(len(column) + 1)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items.take(kept).dictionary_encode())


def too_long(name: str, column: Column, separator: str = "|") -> tuple[str, NDArray[np.bool_]]:
    """A reason to reject rows, and the mask of those whose list, typed or in text, has over `MAX_ITEMS` items."""
    column, reason = unchunked(column), f"'{name}' holds over {MAX_ITEMS:,} items, the limit"
    if is_list(column.type):
        return reason, np.diff(split_lists(column)[1]) > MAX_ITEMS
    if column.type == _CODED_TEXT:
        return reason, too_long(name, column.dictionary, separator)[1].take(np.asarray(column.indices))
    spelled = text(column)
    if (long := np.asarray(pc.binary_length(spelled)) >= MAX_ITEMS).any():
        long = np.asarray(pc.count_substring(spelled, separator)) >= MAX_ITEMS
    return reason, long


def flat_text(column: Column) -> pa.StringArray:
    """A column as `text`, with the items of any lists joined by `|`."""
    if not is_list(column.type):
        return unchunked(text(column))
    items = lists(column)
    return pc.binary_join(pa.ListArray.from_arrays(items.offsets, text(items.values)), "|")
