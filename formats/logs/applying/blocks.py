"""Applies a recipe to a log's raw columns, which gives the columns of a `Block`, and rejects bad rows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.columns.arrays import offsets_of, split_lists
from ctrmill.formats.features import cells, times
from ctrmill.formats.features.block import Block
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying import events
from ctrmill.formats.logs.decoding.verdicts import Faults, Verdicts
from ctrmill.formats.logs.detecting import decimals
from ctrmill.formats.logs.opening.log import Log
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.logs.reading.raw_rows import read_raw


def read_blocks(piece: Piece) -> Iterator[Block]:
    """The piece's rows in order, with the recipe applied. Every row is either kept or rejected."""
    for rows in read_raw(piece):
        log, verdicts, parsed = rows.log, rows.verdicts, rows.verdicts.kept
        table = convert(rows.columns, log, verdicts, rows.first_row)
        kept = np.arange(len(parsed)) if len(table) == len(parsed) else np.searchsorted(parsed, verdicts.kept)
        table = decimals.check(table, log, rows.columns, kept, rows.lines, verdicts)
        yield Block(table, rows.rejected())


def convert(columns: Mapping[str, cells.Column], log: Log, verdicts: Verdicts, first_row: int) -> pa.RecordBatch:
    """A `Block`'s table. Rows with a bad label, target, weight, time, vector or id are rejected in `verdicts`."""
    recipe, decimal = log.recipe, log.source.reading.decimal
    if recipe.sequences:
        return events.convert(columns, log, verdicts, first_row)
    faults: Faults = []
    result = _outcomes(columns, recipe, decimal, faults) | _fields(columns, recipe, decimal, faults)
    for name in recipe.keys:
        result[f"key:{name}"] = cells.blanked(cells.trimmed(cells.flat_text(columns[name])), recipe.missing)
    for name in recipe.coded:
        if count := recipe.own_ids(name):
            faults += [(f"'{name}' is not an id from 0 to {count - 1:,}", _not_ids(result[f"field:{name}"], count))]
    table, good = pa.record_batch(result), verdicts.reject_all(faults)
    return (table if good.all() else table.filter(good)).append_column("row", pa.array(verdicts.kept + first_row))


def _outcomes(
    columns: Mapping[str, cells.Column], recipe: Recipe, decimal: str | None, faults: Faults
) -> dict[str, pa.Array]:
    """The labels, the targets and the weight."""
    result: dict[str, NDArray[np.generic]] = {}
    for name in recipe.labels:
        result[f"label:{name}"], bad = recipe.read_label(name, columns[name])
        spellings = " or ".join(map(repr, recipe.label_values.get(name, (0, 1))))
        faults += [(f"the label '{name}' is not {spellings}", bad)]
    for name in recipe.targets:
        column = cells.categories(columns[name], missing=recipe.missing) if recipe.missing else columns[name]
        result[f"target:{name}"] = target = cells.numbers(column, decimal).astype(np.float32)
        bad = np.isinf(target) if name in recipe.optional else ~np.isfinite(target)
        faults += [(f"the target '{name}' is not a number", bad)]
    if recipe.weight:
        result["weight"] = weight = cells.numbers(columns[recipe.weight], decimal).astype(np.float32)
        faults += [(f"the weight '{recipe.weight}' is not a number of 0 or more", ~np.isfinite(weight) | (weight < 0))]
    return {name: pa.array(values) for name, values in result.items()}


def _times(columns: Mapping[str, cells.Column], recipe: Recipe, faults: Faults) -> dict[str, pa.Array]:
    """The calendar parts, and the instant that the rows are split by."""

    @cache
    def instants(column: str) -> times.Instants:
        return recipe.time_format(column).parse(columns[column], recipe.missing)

    result = {}
    for group in recipe.times:
        for name, (column, part) in group.sources.items():
            found = instants(column)
            numbers = times.PARTS[part](times.local_clock(found, group.zone))
            coded = pa.array(numbers, mask=found <= times.UNREADABLE).dictionary_encode("encode")
            result[f"field:{name}"] = pa.DictionaryArray.from_arrays(coded.indices, cells.text(coded.dictionary))
            result[f"unreadable:{name}"] = pa.array(found == times.UNREADABLE)
    if recipe.time:
        spelling = recipe.time_format(recipe.time).format or "ISO 8601"
        reason = f"'{recipe.time}' is not a time in {spelling} (its format goes in the recipe's [[times]])"
        faults += [(reason, instants(recipe.time) <= times.UNREADABLE)]
        result["instant"] = pa.array(instants(recipe.time))
    return result


def _fields(
    columns: Mapping[str, cells.Column], recipe: Recipe, decimal: str | None, faults: Faults
) -> dict[str, pa.Array]:
    result = _times(columns, recipe, faults)
    for name, transform in recipe.transforms.items():
        result[f"number:{name}"] = numbers = cells.coded_numbers(columns[name], decimal)
        if transform.makes == "category":
            result[f"field:{name}"] = transform.apply(np.asarray(arrays.decoded(numbers)), {})
    for name, length in recipe.schema.vectors:
        result[f"vector:{name}"] = vectors = cells.vectors(columns[name], decimal, recipe.missing)
        items, offsets = split_lists(vectors)
        unread = np.diff(offsets_of(np.isinf(np.asarray(items)))[offsets]) > 0
        faults += [(f"'{name}' is not a vector of plain numbers, such as [0.5, 0.25]", unread)]
        if length:
            faults += [(f"'{name}' does not hold {length} numbers", ~np.isin(vectors.value_lengths(), (0, length)))]
    for group in recipe.categories:
        for name in group.fields:
            result[f"field:{name}"] = cells.categories(columns[name], group.default, recipe.missing)
    for cross in recipe.crosses:
        result[f"field:{cross.names[0]}"] = _cross([result[f"field:{name}"] for name in cross.fields])
    for rule in recipe.lists:
        for name in rule.fields:
            result[f"field:{name}"] = cells.lists(
                columns[name], rule.separator, rule.max_items, rule.brackets, recipe.missing
            )
    return result


def _not_ids(column: pa.Array, count: int) -> NDArray[np.bool_]:
    """The rows that hold a value which is not an id below `count`."""
    items, offsets = split_lists(column)
    bad = (cells.parse_ids(items.dictionary, count) < 0).take(np.asarray(items.indices))
    return np.diff(offsets_of(bad)[offsets]) > 0


def _cross(parts: Sequence[pa.DictionaryArray]) -> pa.DictionaryArray:
    """The values joined by `|`, with `\\` before any `|` or `\\` of their own. Missing if all of them are."""
    escaped = (pc.replace_substring(part.dictionary, "\\", "\\\\") for part in parts)
    texts = [pc.replace_substring(values, "|", "\\|") for values in escaped]
    values, codes = texts[0], parts[0].indices
    for part, words in zip(parts[1:], texts[1:], strict=True):
        pairs = pa.array(np.asarray(codes).astype(np.int64) * len(words) + np.asarray(part.indices)).dictionary_encode()
        left, right = np.divmod(np.asarray(pairs.dictionary), len(words))
        values, codes = pc.binary_join_element_wise(values.take(left), words.take(right), "|"), pairs.indices
    return pa.DictionaryArray.from_arrays(codes, pc.if_else(pc.equal(values, "|" * (len(parts) - 1)), "", values))
