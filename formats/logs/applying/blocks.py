"""Applies a recipe to a log's raw rows. The result is a `Block`: parsed columns, and the rejected rows."""

from collections.abc import Iterator, Sequence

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
from ctrmill.formats.logs.reading.pieces import Piece
from ctrmill.formats.logs.reading.raw_rows import RawRows, read_raw


def read_blocks(piece: Piece, recipe: Recipe) -> Iterator[Block]:
    """Read a piece's rows in order, and apply the recipe that its log was opened for, or a part of that recipe."""
    recipe = recipe.unlabelled() if piece.log.source.reading.unlabelled else recipe
    return (to_block(rows, recipe) for rows in read_raw(piece))


def to_block(rows: RawRows, recipe: Recipe) -> Block:
    """Parse the rows. Those with a bad label, target, weight, time, number, vector, list or id are rejected."""
    respell = None if recipe.as_written or recipe.plain_text else cells.Respeller()
    result = events.columns(rows, recipe, respell) if recipe.sequences else {}
    if recipe.item or not recipe.sequences:
        result |= _outcomes(rows, recipe) | _times(rows, recipe) | _numbers(rows, recipe)
        _add_values(result, rows, recipe, respell)
    respelled = bool(respell and (respell.changed or any(_has_currency(rows.columns[name]) for name in recipe.numeric)))
    table = rows.drop_faulty(pa.record_batch(result)).append_column("row", pa.array(rows.rows))
    return Block(table, rows.rejected(), respelled)


def _has_currency(column: cells.Column) -> bool:
    return (texts := cells.texts_among(column)) is not None and cells.without_currency(texts) is not texts


def _outcomes(rows: RawRows, recipe: Recipe) -> dict[str, pa.Array]:
    """The labels, the targets and the weight."""
    columns, faults = rows.columns, rows.faults
    result: dict[str, NDArray[np.generic]] = {}
    for name in recipe.labels:
        result[f"label:{name}"], bad = recipe.read_label(name, columns[name])
        spellings = " or ".join(map(repr, recipe.label_values.get(name, (0, 1))))
        faults += [(f"the label '{name}' is not {spellings}", bad)]
    for name in recipe.targets:
        result[f"target:{name}"] = target = np.asarray(arrays.decoded(rows.numbers(name, recipe.missing)), np.float32)
        bad = np.isinf(target) if name in recipe.optional else ~np.isfinite(target)
        faults += [(f"the target '{name}' is not a number", bad)]
    if recipe.weight:
        result["weight"] = weight = np.asarray(arrays.decoded(rows.numbers(recipe.weight)), np.float32)
        faults += [(f"the weight '{recipe.weight}' is not a number of 0 or more", ~np.isfinite(weight) | (weight < 0))]
    found = {name: pa.array(values) for name, values in result.items()}
    for name in recipe.classes:
        found[f"class:{name}"] = column = cells.categories(columns[name], missing=recipe.missing)
        empty = (np.asarray(pc.binary_length(column.dictionary)) == 0).take(np.asarray(column.indices))
        faults += [] if name in recipe.optional else [(f"the label '{name}' is empty", empty)]
    return found


def _times(rows: RawRows, recipe: Recipe) -> dict[str, pa.Array]:
    """The calendar parts, and the instant that the rows are split by."""
    result, parsed = {}, {}
    for group in recipe.times:
        for name, (column, part) in group.sources.items():
            if column not in parsed:
                parsed[column] = group.time_format.parse(rows.columns[column], recipe.missing)
            numbers = times.PARTS[part](times.local_clock(parsed[column], group.zone))
            coded = pa.array(numbers, mask=parsed[column] <= times.UNREADABLE).dictionary_encode("encode")
            result[f"field:{name}"] = pa.DictionaryArray.from_arrays(coded.indices, cells.text(coded.dictionary))
            result[f"unreadable:{name}"] = pa.array(parsed[column] == times.UNREADABLE)
    if time := recipe.time:
        own, known = recipe.time_format(time), time in parsed and time not in rows.log.from_zero
        instants = parsed[time] if known else rows.instants(time, own, recipe.missing)
        reason = f"'{time}' is not a time in {own.format or 'ISO 8601'} (its format goes in the recipe's [[times]])"
        rows.faults.append((reason, instants <= times.UNREADABLE))
        result["instant"] = pa.array(instants)
    return result


def _numbers(rows: RawRows, recipe: Recipe) -> dict[str, pa.Array]:
    """The numbers and the vectors."""
    result, faults, decimal = {}, rows.faults, rows.log.source.reading.decimal
    for name, transform in recipe.transforms.items():
        result[f"number:{name}"] = numbers = rows.numbers(name)
        if transform.makes == "category":
            result[f"field:{name}"] = transform.apply(np.asarray(arrays.decoded(numbers)), {})
    for name, length in recipe.schema.vectors:
        result[f"vector:{name}"] = vectors = cells.vectors(rows.columns[name], decimal, recipe.missing)
        items, offsets = split_lists(vectors)
        unread = np.diff(offsets_of(np.isinf(np.asarray(items)))[offsets]) > 0
        faults += [(f"'{name}' is not a vector of plain numbers, such as [0.5, 0.25]", unread)]
        if length:
            faults += [(f"'{name}' does not hold {length} numbers", ~np.isin(vectors.value_lengths(), (0, length)))]
    return result


def _add_values(result: dict[str, pa.Array], rows: RawRows, recipe: Recipe, respell: cells.Respeller | None) -> None:
    """Add the categories, crosses, lists and keys to `result`, whose other fields the crosses may read."""
    columns, faults, missing = rows.columns, rows.faults, recipe.missing
    for group in recipe.categories:
        for name in group.fields:
            result[f"field:{name}"] = cells.categories(columns[name], group.default, missing, respell)
    for cross in recipe.crosses:
        result[f"field:{cross.names[0]}"] = _cross([result[f"field:{name}"] for name in cross.fields])
    for rule in recipe.lists:
        for name in rule.fields:
            spelling = rule.separator, rule.max_items, rule.brackets
            result[f"field:{name}"] = cells.lists(
                columns[name], *spelling, (*missing, *filter(None, [rule.padding])), respell
            )
            faults += [cells.too_long(name, columns[name], rule.separator)]
    for name in recipe.keys:
        result[f"key:{name}"] = key_texts(columns[name], recipe, respell)
    for name in recipe.coded:
        if count := recipe.own_ids(name):
            faults += [(f"'{name}' is not an id from 0 to {count - 1:,}", _not_ids(result[f"field:{name}"], count))]


def key_texts(column: cells.Column, recipe: Recipe, respell: cells.Respeller | None) -> pa.StringArray:
    """A key's column as it is stored: trimmed text, with "" where it is missing."""
    return cells.cleaned(cells.trimmed(cells.flat_text(column)), recipe.missing, respell)


def _not_ids(column: pa.Array, count: int) -> NDArray[np.bool_]:
    """The rows that hold a value which is not an id below `count`."""
    items, offsets = split_lists(column)
    bad = (cells.parse_ids(items.dictionary, count) < 0).take(np.asarray(items.indices))
    return np.diff(offsets_of(bad)[offsets]) > 0


def _cross(parts: Sequence[pa.DictionaryArray]) -> pa.DictionaryArray:
    """Cross fields: their values joined by `|`, with `\\` before any `|` or `\\` of their own. Empty if all are."""
    escaped = (pc.replace_substring(part.dictionary, "\\", "\\\\") for part in parts)
    texts = [pc.replace_substring(values, "|", "\\|") for values in escaped]
    values, codes = texts[0], parts[0].indices
    for part, words in zip(parts[1:], texts[1:], strict=True):
        pairs = pa.array(np.asarray(codes).astype(np.int64) * len(words) + np.asarray(part.indices)).dictionary_encode()
        left, right = np.divmod(np.asarray(pairs.dictionary), len(words))
        values, codes = pc.binary_join_element_wise(values.take(left), words.take(right), "|"), pairs.indices
    return pa.DictionaryArray.from_arrays(codes, pc.if_else(pc.equal(values, "|" * (len(parts) - 1)), "", values))
