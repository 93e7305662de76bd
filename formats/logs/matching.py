"""Which of a file's columns are the recipe's: by their names, or else by their order."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features import cells
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.log import Log
from ctrmill.formats.logs.sample import ENOUGH_ROWS, Row, Sample, is_plain
from ctrmill.formats.records.codecs import arrays

_FIT = "Check that the recipe is for these logs (`ctrmill init` drafts one)"
UNLABELLED = "Logs without labels are for `predict`, or `prepare --unlabelled --vocabulary DATASET`"


def fold(name: str) -> str:
    """A name, less the case, accents and punctuation that differ between copies of a file."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", name).casefold()) or name.strip()


def numbered(row: Row) -> bool:
    """Whether these are the names that pandas, Spark or R make up: 0, 1, 2 or _c0, _c1, _c2."""
    names = [name.strip() for name in (row[1:] if row[:1] == [""] else row)]
    stem = names[0][:-1] if names else ""
    runs = ([f"{stem}{number}" for number in range(first, first + len(names))] for first in (0, 1))
    return len(names) > 3 and stem.lower().strip("_ ") in ("", "c", "v", "x", "f", "col", "column") and names in runs


def match(sample: Sample, full: Recipe) -> Log:
    source, reading, header = sample.source, sample.source.reading, sample.header
    recipe = full.unlabelled() if reading.unlabelled else full
    wanted = set(recipe.inputs)
    if header is None and not sample.rows:
        return Log(source, recipe, recipe.inputs)
    foreign = reading.header == "yes" and not set(map(fold, wanted)) & set(map(fold, header or ()))
    if header is None or reading.names or foreign or (numbered(header) and not wanted <= set(header)):
        names = _by_position(sample, full)
    else:
        names = _by_name(sample, header, recipe)
    if absent := [name for name in recipe.inputs if name not in names]:
        raise DataError(f"{source.path}: --columns lacks {_some(absent)}, which the recipe reads.")
    if repeated := [name for name, times in Counter(names).items() if times > 1 and name in wanted]:
        raise DataError(f"{source.path} has several columns named {_some(repeated)}. Rename them, or pass --columns.")
    listed = {*recipe.schema.lists, *recipe.schema.vector_names}
    for name, kind in zip(names, sample.types, strict=False):
        if name in wanted and (not is_plain(kind) or (arrays.is_list(kind) and name not in listed)):
            raise DataError(f"{source.path}: '{name}' holds {kind}. Flatten it, or put a plain list under [[lists]].")
    return Log(source, recipe, tuple(name if name in wanted else "" for name in names))


def _some(names: Sequence[str]) -> str:
    return ", ".join(f"'{name:.40}'" for name in names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")


def _refuse_partitions(path: str, absent: Sequence[str]) -> None:
    """Hive keeps such columns, as in day=3/part-0, out of the files. A version's id digests the files alone."""
    folders = {fold(name) for name in re.findall("/([^/=]+)=[^/]*(?=/)", path)}
    if held := [name for name in absent if fold(name) in folders]:
        raise DataError(
            f"{path} holds {_some(held)} only in a folder's name, and partition columns are not read. Read the top "
            "folder with Spark, and save it unpartitioned or give `ctrmill.prepare` the DataFrame; or do without them."
        )


def _by_name(sample: Sample, header: Row, recipe: Recipe) -> list[str]:
    path, skip = sample.source.path, sample.source.reading.skip_columns
    names = [name.strip() for name in header]
    if sample.width == len(names) + skip:  # R writes no name above its row names
        names = [""] * skip + names
    names[:skip] = [""] * len(names[:skip])
    exact = set(names)
    by_folded = {fold(name): name for name in recipe.inputs if name not in exact}
    wanted = set(recipe.inputs)
    names = [name if name in wanted else by_folded.get(fold(name), name) for name in names]
    found = set(names)
    if absent := [name for name in recipe.inputs if name not in found]:
        _refuse_partitions(path, absent)
        near = difflib.get_close_matches(absent[0], found - wanted, n=1)
        unlabelled = set(absent) <= {*recipe.labels, recipe.weight}
        fix = UNLABELLED if unlabelled else f"Its columns are {_some(list(filter(None, names)))}. {_FIT}"
        raise DataError(
            f"{path} has no column {_some(absent)}{f', though it has {near[0]!r}' if near else ''}. "
            f"{fix}. Or name its columns in order with --columns."
        )
    if sample.width == len(names) + 1 and _ends_empty(sample):
        return [*names, ""]
    if sample.width == len(names) - 1 and not names[-1]:
        return names[:-1]
    if sample.width > len(names) and len(sample.rows) >= ENOUGH_ROWS:
        raise DataError(
            f"{path}: its header has {len(names)} fields, but most rows have {sample.width}. If they start with row "
            f"numbers, pass --skip-columns {sample.width - len(names)}; if values hold the separator, quote them."
        )
    _check_trimmed(sample, len(names))
    return names


def _ends_empty(sample: Sample) -> bool:
    """Whether a separator closes every row."""
    return not any(row[-1].strip() for row in sample.rows)


def _check_trimmed(sample: Sample, width: int) -> None:
    short = [line for line, row in zip(sample.numbers, sample.rows, strict=True) if len(row) < width]
    habit = len(short) >= ENOUGH_ROWS and all(row[-1] for row in sample.rows)
    if habit and not sample.source.reading.pad_rows:
        raise DataError(
            f"{sample.source.path}: {len(short)} of the first {len(sample.rows)} rows, from line {short[0]}, have "
            f"under {width} fields, and none ends in an empty one. If trailing tabs or separators were trimmed, pass "
            "--pad-rows to read the absent cells as missing."
        )


def _label_share(sample: Sample, names: Sequence[str], recipe: Recipe) -> float:
    """The share of rows that hold labels where these names put them."""
    valid = [~recipe.read_label(name, sample.column(names.index(name)))[1] for name in recipe.labels if name in names]
    return float(np.all(valid, axis=0).mean()) if valid and sample.rows else 1.0


def _by_position(sample: Sample, recipe: Recipe) -> list[str]:
    path, reading = sample.source.path, sample.source.reading
    order = reading.names or recipe.columns
    if not order:
        raise DataError(
            f"{path} has no header that names the recipe's columns ({_some(recipe.inputs)}); it starts with "
            f"{_some(sample.header or sample.rows[0])}. {_FIT}, or name the columns in order with --columns."
        )
    index = sample.header is not None and sample.header[0] == "" and sample.width == len(order) + 1  # pandas's
    names = [""] * max(reading.skip_columns, index) + list(order)
    bare = [name for name in names if name not in (*recipe.labels, recipe.weight)]
    width = max(map(len, sample.rows)) if reading.pad_rows and sample.rows else sample.width
    labelled = _label_share(sample, names, recipe) > 0.9
    if reading.unlabelled and width <= len(bare) and not (reading.pad_rows and labelled):
        names, labelled = bare, True
    elif width == len(names) + 1 and not sample.types and _ends_empty(sample) and labelled:
        names = [*names, ""]
    if all(len(row) < len(names) for row in sample.rows):  # --pad-rows would read them all as missing
        _refuse_partitions(path, [name for name in names if name in recipe.inputs])
    full = any(len(row) == len(names) for row in sample.rows)
    if width == len(names) or (not sample.types and (full or (reading.pad_rows and width < len(names))) and labelled):
        _check_trimmed(sample, len(names))
        _check_first_row(sample, names, recipe)
        if reading.unlabelled and not labelled and names[reading.skip_columns] not in recipe.labels:
            raise DataError(f"{path} has no labels where the recipe puts them. Name its columns with --columns.")
        return names
    if full and len(sample.rows) < ENOUGH_ROWS:
        return names
    raise DataError(f"{path} has {width} fields a row, and {len(names)} are expected. {_advice(sample, names, recipe)}")


def _advice(sample: Sample, names: list[str], recipe: Recipe) -> str:
    extra = sample.width - len(names)
    if extra > 0 and _label_share(sample, [""] * extra + names, recipe) > 0.9:
        skip = sample.source.reading.skip_columns + extra
        return f"If each starts with a row number or an id, pass --skip-columns {skip}; or name them with --columns."
    if extra < 0 and sample.width > 1 and _label_share(sample, names, recipe) > 0.9 and not sample.types:
        return "If trailing tabs or separators were trimmed, pass --pad-rows; otherwise check the recipe."
    if -extra == len(recipe.labels) and sample.width > 1:
        return f"It seems to have no label. {UNLABELLED}."
    return f"{_FIT}, and --separator; or name the columns with --columns."


def _check_first_row(sample: Sample, names: list[str], recipe: Recipe) -> None:
    """Names that are not the recipe's say nothing of the columns' order, so they are not passed over unasked."""
    if sample.header is not None or sample.source.reading.header or len(sample.rows[0]) != len(names):
        return
    typed = [
        cell for name, cell in zip(names, sample.rows[0], strict=True) if name in (*recipe.labels, *recipe.numeric)
    ]
    if len(typed) > 1 and all(re.match(r"\s*[^\W\d]", cell) and cell not in cells.NO_NUMBER for cell in typed):
        raise DataError(
            f"{sample.source.path} starts with names that are not the recipe's: {_some(sample.rows[0])}. If its "
            "columns are in the recipe's order, pass --header yes; if not, also name them with --columns."
        )
