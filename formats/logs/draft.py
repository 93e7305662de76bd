"""A first recipe, from a sample of a log. Every guess is written down beside what it led to."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.features import cells
from ctrmill.formats.logs import decimals
from ctrmill.formats.logs.layout import Row, numbered
from ctrmill.formats.logs.log import Reading
from ctrmill.formats.logs.matching import fold
from ctrmill.formats.logs.sample import Sample, take_sample
from ctrmill.formats.logs.typed import is_plain
from ctrmill.formats.records.codecs import arrays

SAMPLE_ROWS = 20_000

# Words in a column's name.
_OUTCOME = "label|target|y|click(ed)?|conver(sion|ted)|purchased?|pay|paid|buy|bought|attributed"
_ID = "id|uid|uuid|guid|key"
_GROUP = "user|uid|customer|visitor|session|search|query|request|segment"
_CODE = f"{_ID}|c|cat|category|categorical|code|type|zip|pos|hour|weekday|month"
_QUANTITY = "i|num|number|numeric|numerical|count|cnt|total|sum|avg|mean|price|amount|cost|age|year|score|rate"
_TIME = "time|timestamp|ts|date|datetime|hour|day"

_DAY_MONTH = r"\d\d?[-./]\d\d?|\d\d?[-/ ][A-Z][A-Za-z]{2,8}|[A-Z][a-z]{2,8} \d\d?,?"
_DATE = rf"^(\d{{4}}[-/]\d\d[-/]\d\d|({_DAY_MONTH})[-./ ]\d{{4}})"

_AMOUNT = r"^([-+]?\p{Sc} ?-?\d[\d.,]*|[-+]?\d[\d.,]*( ?[%\p{Sc}]| [A-Za-z]{1,3}))$"  # $6.74, 12%, 3 kg
_LIST_MARKS = "|", ",", ";"  # each is a role too

# Each role's table, its setting, and its comment.
_GROUPS = {
    "standard": ("numbers", 'transform = "standard"', "Centred and scaled."),
    "tailed": ("numbers", 'transform = "log-standard"', "Long-tailed, so the log is taken first."),
    "category": ("categories", "", "Text, or numbers that are codes by their name or their leading zeros."),
    "integer": ("categories", "", "Whole numbers, taken as codes. Move any that measure something to [[numbers]]."),
    **{mark: ("lists", f'separator = "{mark}"', "Several values a row.") for mark in _LIST_MARKS},
}


@dataclass(frozen=True)
class Column:
    name: str
    texts: pa.StringArray
    numbers: NDArray[np.float64]
    kind: pa.DataType

    def named(self, words: str) -> bool:
        parts = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", self.name)
        return any(re.fullmatch(words, part.lower()) for part in parts)

    def share(self, pattern: str) -> float:
        return float(cells.matches(self.texts, pattern).mean())

    @cached_property
    def present(self) -> NDArray[np.float64]:
        return self.numbers[np.isfinite(self.numbers)]

    @property
    def numeric(self) -> bool:
        return len(self.present) > 50 * int(np.isinf(self.numbers).sum())

    @property
    def binary(self) -> bool:
        return bool((cells.labels(self.texts) >= 0).mean() > 0.95)

    @property
    def unique(self) -> bool:
        return len(self.texts) >= 50 and len(self.texts.unique()) > 0.99 * len(self.texts)


def draft(path: str, reading: Reading, labels: Sequence[str] = ()) -> str:
    """The text of a recipe for the log."""
    sample = take_sample(path, reading, SAMPLE_ROWS, _is_header)
    names, positional = _names(sample), sample.header is None or numbered(sample.header)
    sample = sample.only(range(1, len(names) + 2))
    columns = [_column(sample, index, name) for index, name in enumerate(names) if name != "_"]
    chosen, why = _labels(columns, labels, path)
    roles: dict[str, list[str]] = {role: [] for role in (*_GROUPS, "key")}
    notes = []
    for column in columns:
        if column.name in chosen:
            continue
        if reason := _unfit(column, [label for label in columns if label.name in chosen]):
            notes.append(f"Left out: {_quoted(column.name)}, which {reason}.")
            continue
        lone = column.unique and (column.named(_ID) or not column.numeric) and _role(column) not in _LIST_MARKS
        if lone or (column.named(_GROUP) and (column.named(_ID) or fold(column.name) in _GROUP.split("|"))):
            roles["key"].append(column.name)
        if not lone:
            roles[_role(column)].append(column.name)
        if not column.numeric and column.share(_AMOUNT) > 0.5:
            notes.append(f"{_quoted(column.name)} looks like numbers with a unit. Remove the unit to use them.")
    text = (
        _comment(f"Drafted by `ctrmill init` from {len(sample.numbers):,} rows. These are guesses: check them.") + "\n"
    )
    if positional:
        text += _comment("The columns in order, as the log does not name them.") + _array(
            "columns", names[reading.skip_columns :]
        )
    if positional and len(columns) == 40:
        text += _comment("If this is Criteo's layout, it needs no recipe: the default one is `criteo`.")
    text += _comment(why) + _array("labels", chosen)
    if roles["key"]:
        text += _comment("Kept as raw text beside each row, to join on and to group metrics by.")
        text += _array("keys", roles["key"])
    text += _comment("A value that the training rows hold fewer times is rare, and shares its field's rare id.")
    text += f"min_count = {10 if len(sample.numbers) >= 1000 else 2}\n"
    text += "\n" * bool(notes) + "".join(map(_comment, notes))
    for role, (table, setting, comment) in _GROUPS.items():
        if roles[role]:
            text += f"\n{_comment(comment)}[[{table}]]\n{_array('fields', roles[role])}{setting}".rstrip() + "\n"
    return text


def _is_header(row: Row) -> bool:
    names = pa.array([name.strip() for name in row if name.strip()], pa.string())
    values = np.isfinite(cells.numbers(names)) | (cells.labels(names) >= 0)
    return numbered(row) or (len(names) >= max(2, len(row) - 2) and not values.any())


def _names(sample: Sample) -> list[str]:
    """Each column's name, or _ for one to skip."""
    path, reading, header = sample.source.path, sample.source.reading, sample.header
    if not sample.numbers or sample.width < 2:
        raise DataError(f"{path} has no rows of two or more columns. Check the file, or pass --separator.")
    skip, width = reading.skip_columns, max(map(len, sample.rows)) if reading.pad_rows else sample.width
    if reading.names or header is None or numbered(header):
        skip = max(skip, header is not None and header[0] == "" and not reading.names)
        return ["_"] * skip + (list(reading.names) or [f"column{number + 1}" for number in range(width - skip)])
    names = ["_"] * skip * (width == len(header) + skip) + [name.strip() or "_" for name in header]
    names = ["_" if index < skip or re.fullmatch(r"Unnamed: \d+", name) else name for index, name in enumerate(names)]
    if repeated := [name for name, times in Counter(names).items() if times > 1 and name != "_"]:
        raise DataError(f"{path} has several columns named {repeated[0]!r}. Rename them, or pass --columns.")
    return names


def _column(sample: Sample, index: int, name: str) -> Column:
    texts, kind = sample.column(index), pa.string() if sample.table is None else sample.table.schema.types[index]
    decimal = sample.source.reading.decimal if cells.is_text(kind) else None
    column = Column(name, texts, cells.numbers(texts, decimal), kind)
    spellings = (Column(name, texts, cells.numbers(texts, mark), kind) for mark in ("comma", "point"))
    if not (decimal or column.numeric) and column.share(",") and any(other.numeric for other in spellings):
        raise DataError(f"{sample.source.path}: '{name}' holds numbers with commas. {decimals.ADVICE}")
    return column


def _labels(columns: list[Column], given: Sequence[str], path: str) -> tuple[list[str], str]:
    binary = [column for column in columns if column.binary]
    names = [column.name for column in binary]
    for name in given:
        if name not in names:
            raise UsageError(
                f"--label: {path} has no column '{name}' of 0s and 1s. It has: {', '.join(names) or 'none'}."
            )
    if given:
        return list(given), "What to predict."
    if named := [column.name for column in binary if re.fullmatch(rf"(is|has|did)?({_OUTCOME})\d?", fold(column.name))]:
        return named, "What to predict: guessed by name, from the columns of 0s and 1s."
    if not binary:
        raise DataError(f"{path} has no column of 0s and 1s to predict. Add one, or check --separator and --header.")
    guess = min(binary, key=lambda c: (not c.named(_OUTCOME), c is not columns[0], c is not columns[-1]))
    return [guess.name], f"What to predict: A GUESS, among the columns of 0s and 1s: {', '.join(map(_quoted, names))}."


def _unfit(column: Column, labels: list[Column]) -> str | None:
    """Why the column should not be a field."""
    if not is_plain(column.kind):
        return "holds nested values"
    if column.binary and re.fullmatch(rf"(is|has|did)?({_OUTCOME})", fold(column.name)):
        return "seems to be another outcome, and so unknown when a row is scored"
    stamps = column.named(_TIME) and column.numeric and np.median(column.present) > 1e6
    if stamps or column.share(_DATE) > 0.5:
        return "is a date or a time: later logs will not repeat it. To use its hour or weekday, add that as a column"
    for label in labels:
        if _separation(column, cells.labels(label.texts) == 1) > 0.99:
            return f"alone all but gives away {_quoted(label.name)}: a LEAK, unless it is known before the outcome"
    return None


def _separation(column: Column, positive: NDArray[np.bool_]) -> float:
    """The AUC of the column alone: of each value's rate where values recur, or else of the numbers, either way up."""
    if min(positive.sum(), (~positive).sum()) < 10:
        return 0.5
    codes = np.asarray(column.texts.dictionary_encode().indices)
    if codes.max() < min(positive.sum(), (~positive).sum()) / 2:
        scores = (np.bincount(codes, positive) / np.bincount(codes))[codes]
    else:
        scores = np.where(np.isfinite(column.numbers), column.numbers, -np.inf)
    negatives = np.sort(scores[~positive])
    below = np.searchsorted(negatives, scores[positive]) + np.searchsorted(negatives, scores[positive], "right")
    return 0.5 + abs(float(below.mean()) / 2 / len(negatives) - 0.5)


def _role(column: Column) -> str:
    if arrays.is_list(column.kind) or column.share(r"\S\|\S") > 0.1:
        return "|"
    for mark in ",;":  # these occur in plain text too, but its pieces do not recur as a list's items do
        if column.share(rf"\S{mark}") > 0.1:
            items = pc.utf8_trim_whitespace(pc.split_pattern(column.texts, mark).flatten())
            if not column.numeric and 2 * len(items.unique()) < len(column.texts.unique()):
                return mark
    values = column.present
    if not column.numeric or column.share(r"^0\d") > 0:
        return "category"
    tailed = np.abs(values).max() > 20 * max(float(np.median(np.abs(values))), 1)
    if (values == np.floor(values)).all() and not (column.named(_QUANTITY) and not column.named(_ID)):
        if column.named(_CODE):
            return "category"
        if not (tailed or column.unique):
            return "integer"
    return "tailed" if tailed else "standard"


def _quoted(name: str) -> str:
    """A TOML string, with no character that could end a comment or steer a terminal."""
    return "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(name, ensure_ascii=False))


def _comment(text: str) -> str:
    return textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ") + "\n"


def _array(key: str, names: Sequence[str]) -> str:
    """Runs such as C1, C2, C3 become ranges."""
    runs: list[list[str]] = []
    for name in names:
        last = re.fullmatch(r"(.*?)([1-9]\d{0,7})", runs[-1][-1]) if runs else None
        if last and name == f"{last[1]}{int(last[2]) + 1}":
            runs[-1].append(name)
        else:
            runs.append([name])
    items = [_quoted(item) for run in runs for item in ([f"{run[0]}..{run[-1]}"] if len(run) > 2 else run)]
    if len(line := f"{key} = [{', '.join(items)}]\n") <= 100:
        return line
    return f"{key} = [\n" + "".join(f"    {item},\n" for item in items) + "]\n"
