"""Takes named columns from a typed log's batches: single values or lists, of numbers, times or valid text.

A name may reach inside a column. `user.age` is a member of a struct or a key of a map, `sparse[3]` is an item of a
list, and `hist.item` is the list of the members `item` in a list of structs.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.features import cells
from ctrmill.formats.features.groups import MAX_COLUMNS
from ctrmill.formats.logs.decoding.text import UTF8
from ctrmill.formats.logs.decoding.verdicts import Verdicts
from ctrmill.formats.logs.opening.log import Log
from ctrmill.formats.records.codecs import columns

MAX_KEYS = 100  # of a map, where none is asked for

_ITEM = re.compile(r"(.+)\[(\d{1,6})\]", re.DOTALL)
_BYTES = pa.binary(), pa.large_binary(), pa.binary_view(), pa.string(), pa.large_string(), pa.string_view()


def is_plain(kind: pa.DataType) -> bool:
    """Whether a column of this type can be read: it holds single values, or lists of them."""
    return not pa.types.is_nested(kind.value_type if arrays.is_list(kind) else kind)


def lengths(lists: pa.Array) -> NDArray[np.int64]:
    """The number of items in each list, with 0 for a null."""
    return np.diff(arrays.split_lists(lists)[1])


def is_single(stored: pa.Array) -> bool:
    """Whether it is a column of lists that hold at most one item each."""
    return arrays.is_list(stored.type) and bool(lengths(stored).max(initial=0) <= 1)


def top_columns(names: Iterable[str], stored: Sequence[str]) -> list[str]:
    """The stored columns that hold these names: `user` for `user.age`."""
    known = set(stored)
    found = ([name] if name in known else [top for top in stored if _is_inside(name, top)] for name in names)
    return list(dict.fromkeys(top for tops in found for top in tops))


def _is_inside(name: str, top: str) -> bool:
    return name.startswith((f"{top}.", f"{top}["))


def members(stored: pa.Array, wanted: Iterable[str] = ()) -> dict[str, pa.Array]:
    """The members of a column of structs, of lists of structs, or of maps with text keys. Any other column has none.

    A map gives the `wanted` keys, or else its first `MAX_KEYS`.
    """
    kind = stored.type
    if pa.types.is_struct(kind):
        return dict(zip(kind.names, stored.flatten(), strict=True))
    if arrays.is_list(kind) and pa.types.is_struct(kind.value_type):
        (items, offsets), absent = arrays.split_lists(stored), arrays.absent_rows(stored)
        return {name: arrays.join_lists(own, offsets, absent) for name, own in members(items).items()}
    if pa.types.is_map(kind):
        keyed = stored.cast(pa.map_(pa.string(), kind.item_type))
        keys = list(wanted) or keyed.keys.unique()[:MAX_KEYS].to_pylist()
        return {key: pc.map_lookup(keyed, key, "last") for key in keys}
    return {}


def inner_names(batch: pa.RecordBatch, wanted: Collection[str]) -> Iterator[str]:
    """The names that reach inside its columns: members, the `wanted` keys of maps, and items of lists of one length."""
    nested = (at for at, kind in enumerate(batch.schema.types) if not (pa.types.is_primitive(kind) or kind in _BYTES))
    for name, stored in ((batch.schema.field(at).name, _unwrapped(batch[at])) for at in nested):
        keys = [each.removeprefix(f"{name}.") for each in wanted if each.startswith(f"{name}.")]
        if inner := members(stored, keys) if keys or not pa.types.is_map(stored.type) else {}:
            named = pa.record_batch({f"{name}.{key}": own for key, own in inner.items()})
            yield from (*named.schema.names, *inner_names(named, wanted))
        elif arrays.is_list(stored.type) and len(sizes := set(lengths(stored).tolist()) - {0}) == 1:
            yield from (f"{name}[{index}]" for index in range(min(sizes.pop(), MAX_COLUMNS)))


def _unwrapped(stored: pa.Array) -> pa.Array:
    """Undo the wrappings that hide plain values: Spark ML's vectors, extension types and dictionaries."""
    if arrays.is_ml_vector(stored.type):
        return arrays.dense_vectors(stored)
    if isinstance(stored, pa.ExtensionArray):
        return _uuid_texts(stored.storage) if stored.type == pa.uuid() else stored.storage
    # A stored dictionary may hold nulls, and all the values of a much larger file.
    return arrays.decoded(stored)


def _uuid_texts(ids: pa.Array) -> pa.StringArray:
    """Values of 16 bytes, spelled as in 123e4567-e89b-12d3-a456-426614174000."""
    content, _ = arrays.split_bytes(ids.cast(pa.binary()).fill_null(bytes(16)))
    digits = np.frombuffer(content.tobytes().hex().encode(), np.uint8).reshape(-1, 32)
    spelled = np.insert(digits, [8, 12, 16, 20], ord("-"), 1).ravel()
    return pc.if_else(ids.is_valid(), arrays.join_bytes(spelled, 36 * np.arange(len(ids) + 1)).cast(pa.string()), None)


def column(batch: pa.RecordBatch, name: str) -> pa.Array:
    """The column of that name, or what the name reaches inside one. It is null where the batch has no such thing."""
    if places := batch.schema.get_all_field_indices(name):
        return _unwrapped(batch.column(places[0]))
    if (item := _ITEM.fullmatch(name)) and arrays.is_list((lists := column(batch, item[1])).type):
        return item_at(lists, int(item[2]))
    for top in batch.schema.names:
        if name.startswith(f"{top}.") and (inner := members(column(batch, top), [rest := name[len(top) + 1 :]])):
            return column(pa.record_batch(inner), rest)
    return pa.nulls(len(batch))


def reached(columns: Mapping[str, pa.Array], name: str) -> pa.Array:
    """`column`, among columns that may differ in length. It is a single null if none of them holds the name."""
    if name in columns:
        return columns[name]
    tops = top_columns([name], list(columns))
    return column(pa.record_batch({tops[0]: columns[tops[0]]}), name) if tops else pa.nulls(1)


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
    """Join the columns of a feature whose kind differs among records into one, of text."""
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
    stored, bad = _unwrapped(stored), np.zeros(len(stored), bool)
    if arrays.is_list(stored.type):
        if arrays.item_type(stored.type) not in (*_BYTES, pa.uuid()):
            return stored, bad
        values, offsets = arrays.split_lists(stored)
        values, wrong = as_utf8(values)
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


def stacked_texts(columns: Iterable[pa.Array]) -> pa.StringArray:
    """The trimmed `texts` of some columns, end to end. On a few rows, one call for all is far quicker than one each."""
    runs = (texts(pa.concat_arrays(list(run))) for _, run in groupby(columns, lambda column: column.type))
    return cells.trimmed(pa.chunked_array(runs, pa.string()))


def plain_columns(batch: pa.RecordBatch, log: Log, verdicts: Verdicts) -> dict[str, pa.Array]:
    """Take the log's columns from a batch of the rows that `verdicts` has kept, and reject those that are unreadable.

    Nested values are allowed only if the log was opened with all its columns.
    """
    found, faults = {}, []
    for name, own in log.stored_names.items():
        values, garbled = as_utf8(column(batch, own))
        faults += [(f"'{name}' is not UTF-8", garbled)]
        if log.schema is None and not is_plain(values.type):  # JSON can change its shape below the sampled rows
            faults += [(f"'{name}' holds nested values", cells.to_mask(values.is_valid()))]
            values = pa.nulls(len(values))
        if arrays.is_list(values.type) and name in log.singles:
            faults += [
                (f"'{name}' holds several values (if it is a list, put it under [[lists]])", lengths(values) > 1)
            ]
            values = item_at(values, 0)
        elif arrays.is_list(values.type):
            faults += [cells.too_long(name, values)]
        found[name] = values
    good = verdicts.reject_all(faults)
    return found if good.all() else {name: values.filter(good) for name, values in found.items()}
