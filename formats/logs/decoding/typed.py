"""From the columns of a typed log to plain ones: single values or lists, of numbers, times or valid text.

A name may also reach inside a column: `user.age` is a member of a struct, and `sparse[3]` an item of a list.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.features import cells
from ctrmill.formats.logs.decoding.text import UTF8
from ctrmill.formats.logs.decoding.verdicts import Verdicts
from ctrmill.formats.records.codecs import columns

_ITEM = re.compile(r"(.+)\[(\d{1,6})\]", re.DOTALL)
_BYTES = pa.binary(), pa.large_binary(), pa.binary_view(), pa.string(), pa.large_string(), pa.string_view()


def is_plain(kind: pa.DataType) -> bool:
    """Whether a column of this type can be read: it holds single values, or lists of them."""
    return not pa.types.is_nested(kind.value_type if arrays.is_list(kind) else kind)


def lengths(lists: pa.Array) -> NDArray[np.int64]:
    return np.diff(arrays.split_lists(lists)[1])


def is_single(stored: pa.Array) -> bool:
    """Whether it is a column of lists that hold at most one item each."""
    return arrays.is_list(stored.type) and bool(lengths(stored).max(initial=0) <= 1)


def top_columns(names: Sequence[str], stored: Sequence[str]) -> list[str]:
    """The stored columns that hold these names: `user` for `user.age`."""
    known = set(stored)
    found = ([name] if name in known else [top for top in stored if _is_inside(name, top)] for name in names)
    return list(dict.fromkeys(top for tops in found for top in tops))


def _is_inside(name: str, top: str) -> bool:
    return name.startswith((f"{top}.", f"{top}["))


def _members(struct: pa.Array, name: str) -> pa.RecordBatch:
    return arrays.batch_of(struct.flatten(), [f"{name}.{member.name}" for member in struct.type], len(struct))


def inner_names(batch: pa.RecordBatch) -> Iterator[str]:
    """The names that reach inside its columns: members of structs, and items of lists that all have one length."""
    for name, stored in zip(batch.schema.names, map(_unwrapped, batch.columns), strict=True):
        if pa.types.is_struct(stored.type):
            members = _members(stored, name)
            yield from (*members.schema.names, *inner_names(members))
        elif arrays.is_list(stored.type) and len(sizes := set(lengths(stored).tolist()) - {0}) == 1:
            yield from (f"{name}[{index}]" for index in range(sizes.pop()))


def _unwrapped(stored: pa.Array) -> pa.Array:
    if arrays.is_ml_vector(stored.type):
        return arrays.dense_vectors(stored)
    if isinstance(stored, pa.ExtensionArray):
        return stored.storage
    # A stored dictionary may hold nulls, and all the values of a much larger file.
    return arrays.decoded(stored)


def column(batch: pa.RecordBatch, name: str) -> pa.Array:
    """The column of that name, or what the name reaches inside one. It is null where the batch has no such thing."""
    if places := batch.schema.get_all_field_indices(name):
        return _unwrapped(batch.column(places[0]))
    if (item := _ITEM.fullmatch(name)) and arrays.is_list((lists := column(batch, item[1])).type):
        return item_at(lists, int(item[2]))
    for top in batch.schema:
        if pa.types.is_struct(top.type) and _is_inside(name, top.name):
            return column(_members(batch[top.name], top.name), name)
    return pa.nulls(len(batch))


def of_records(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Decoded records with one list for each feature. A feature list's steps are joined."""
    versions: dict[str, list[pa.Array]] = {}
    for name, lists in zip(columns.column_names(batch.schema, batch.schema), batch.columns, strict=True):
        if arrays.is_sequence(lists.type):
            steps, outer = arrays.split_lists(lists)
            values, inner = arrays.split_lists(steps)
            lists = arrays.join_lists(values, inner[outer], arrays.absent_rows(lists))
        versions.setdefault(name, []).append(lists)
    return arrays.batch_of([_merged(each) for each in versions.values()], list(versions), len(batch))


def _merged(versions: list[pa.Array]) -> pa.Array:
    """A feature whose kind differs among records is read as text."""
    versions = [each for each in versions if each.null_count < len(each)] or versions[:1]
    if len(versions) == 1:
        return versions[0]
    spelled = []
    for lists in versions:
        values, offsets = arrays.split_lists(lists)
        values = values if values.type == pa.binary() else cells.text(values).cast(pa.binary())
        spelled.append(arrays.join_lists(values, offsets, arrays.absent_rows(lists)))
    return pc.coalesce(*spelled)


def item_at(lists: pa.Array, index: int) -> pa.Array:
    """Each list's item at `index`, and null where it is too short."""
    values, offsets = arrays.split_lists(lists)
    return values.take(pa.array(offsets[:-1] + index, mask=np.diff(offsets) <= index))


def as_utf8(stored: pa.Array) -> tuple[pa.Array, NDArray[np.bool_]]:
    """The column with its bytes as strings, and which rows hold bytes that are not UTF-8. Those become null."""
    bad = np.zeros(len(stored), bool)
    if arrays.is_list(stored.type):
        if arrays.item_type(stored.type) not in _BYTES:
            return stored, bad
        values, offsets = arrays.split_lists(stored)
        values, wrong = as_utf8(arrays.decoded(values))
        bad[np.searchsorted(offsets, np.flatnonzero(wrong), "right") - 1] = True
        return arrays.join_lists(values, offsets, arrays.absent_rows(stored)), bad
    if not (stored.type in _BYTES or pa.types.is_fixed_size_binary(stored.type)):
        return stored, bad
    content = stored.cast(pa.binary())
    try:
        return content.cast(pa.string()), bad
    except pa.ArrowInvalid:
        bad = ~cells.matches(content.fill_null(b""), UTF8)
        return content.take(pa.array(np.arange(len(bad)), mask=bad)).cast(pa.string()), bad


def texts(stored: pa.Array) -> pa.StringArray:
    """Any column as text for people to read: empty where it has no such form."""
    try:
        return cells.flat_text(as_utf8(stored)[0])
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return pa.repeat("", len(stored))


def plain_columns(
    batch: pa.RecordBatch, names: Mapping[str, str], singles: Collection[str], verdicts: Verdicts, strict: bool = False
) -> dict[str, pa.Array]:
    """The columns of the rows that can be read. The others are rejected in `verdicts`, which has kept `batch` so far.

    `names` gives each wanted column's own name in the batch. Those among `singles` may hold one value a row.
    If it is `strict`, none may hold nested values.
    """
    found, faults = {}, []
    for name, own in names.items():
        values, garbled = as_utf8(column(batch, own))
        faults += [(f"'{name}' is not UTF-8", garbled)]
        if not is_plain(values.type) and strict:  # only JSON can change its shape below the sampled rows
            faults += [(f"'{name}' holds nested values", cells.to_mask(values.is_valid()))]
            values = pa.nulls(len(values))
        if name in singles and arrays.is_list(values.type):
            several = lengths(values) > 1
            faults += [(f"'{name}' holds several values (if it is a list, put it under [[lists]])", several)]
            values = item_at(values, 0)
        found[name] = values
    good = verdicts.reject_all(faults)
    return found if good.all() else {name: values.filter(good) for name, values in found.items()}
