"""Spells and parses column types, and casts columns, refusing any loss that was not allowed."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.core.errors import DataError, UsageError

TYPES = {
    "int32": pa.int32(),
    "int64": pa.int64(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "string": pa.string(),
    "bytes": pa.binary(),
}
LOSSY = "or allow the loss with --lossy (in Python and Spark, the option lossy)"
STEPS = "#steps"  # ends the column name of a feature list that shares its name with a context feature

_NAMES = {kind: name for name, kind in TYPES.items()}
_TYPE = re.compile(rf"({'|'.join(TYPES)})(\[([1-9]\d{{0,7}})?\](\[\])?)?")
_FLOATS, _TEXT = (pa.float32(), pa.float64()), (pa.string(), pa.large_string())
_PLAIN = {
    **{kind: kind for kind in TYPES.values()},
    **dict.fromkeys([pa.bool_(), pa.int8(), pa.int16(), pa.uint8(), pa.uint16()], pa.int32()),
    **dict.fromkeys([pa.uint32(), pa.uint64()], pa.int64()),
    **dict.fromkeys([pa.large_string(), pa.string_view(), pa.null()], pa.string()),
    **dict.fromkeys([pa.large_binary(), pa.binary_view()], pa.binary()),
    pa.float16(): pa.float32(),
}


def type_name(kind: pa.DataType) -> str:
    """Spell an Arrow type as `--schema` does, such as `float32[13]`."""
    if arrays.is_list(kind):
        return f"{type_name(kind.value_type)}[{getattr(kind, 'list_size', '')}]"
    return _NAMES.get(kind, str(kind))


def parse_type(name: str) -> pa.DataType:
    """The inverse of `type_name`."""
    match = _TYPE.fullmatch(name.strip())
    if not match:
        shapes = "add [] for a list, [N] for one of N, or [][] for a list of lists"
        raise UsageError(f"'{name}' is not a type. Use {', '.join(TYPES)}; {shapes}.")
    kind = pa.list_(TYPES[match[1]], int(match[3] or -1)) if match[2] else TYPES[match[1]]
    return pa.list_(kind) if match[4] else kind


def parse_schema(text: str) -> pa.Schema:
    """Parse a schema such as `label:int64,dense:float32[13],tags:string[]`."""
    pairs = [column.rpartition(":") for column in text.split(",")]
    if not all(name.strip() for name, _, _ in pairs):
        raise UsageError(f"The schema '{text}' must be NAME:TYPE pairs, such as label:int64,dense:float32[13].")
    return pa.schema([(name.strip(), parse_type(kind)) for name, _, kind in pairs])


def distinct(schema: pa.Schema, source: str) -> pa.Schema:
    """Return `schema`, or refuse it if two columns share a name."""
    for name, count in Counter(schema.names).items():
        if count > 1:
            raise DataError(f"{source}: {count} columns are named '{name}'. Give each a name of its own.")
    return schema


def column_names(found: pa.Schema, wanted: pa.Schema) -> list[str]:
    """Name decoded columns. A feature list gets the ending `STEPS` if a context feature has its name."""
    names: list[str] = found.names
    sequences = list(map(arrays.is_sequence, found.types))
    if not any(sequences):
        return names
    context = {field.name for field in found if not (arrays.is_sequence(field.type) or field.type == pa.null())}
    taken = context | {name.removesuffix(STEPS) for name in wanted.names if name.endswith(STEPS)}
    return [name + STEPS * (sequence and name in taken) for name, sequence in zip(names, sequences, strict=True)]


def refuse_others(batch: pa.RecordBatch, schema: pa.Schema, source: str) -> None:
    """Refuse a batch with a column that `schema` lacks, as its values would be lost."""
    if batch.schema.names == schema.names:
        return
    if others := sorted(set(column_names(batch.schema, schema)) - set(schema.names)):
        raise DataError(f"{source}: '{others[0]}' is not in the schema, and would be dropped. Add it, {LOSSY}.")


def plain_item(column: pa.Field, format: str) -> pa.DataType:
    """Choose the one of `TYPES` that holds the column's values. Raises `DataError` if none does."""
    item = arrays.item_type(column.type)
    if pa.types.is_fixed_size_binary(item):
        return pa.binary()
    if pa.types.is_decimal(item):
        return pa.float64() if item.scale > 0 else pa.int64()
    if item not in _PLAIN:
        cause = (
            f"'{column.name}' is {type_name(column.type)}, and {format} holds only numbers, strings and lists of them"
        )
        raise DataError(f"{cause}. Cast or flatten the column first, or give a schema with another type for it.")
    return _PLAIN[item]


def _are_large(floats: pa.Array) -> pa.Array:
    """Mark the floats so large that their type no longer holds every whole number."""
    return pc.greater_equal(pc.abs(floats), 2.0**53 if floats.type == pa.float64() else 2.0**24)


def float_texts(floats: pa.Array) -> pa.Array:
    """Spell floats with the fewest digits that read back exactly. A whole number keeps all its digits, up to 38."""
    whole = pc.and_(_are_large(floats), pc.less(pc.abs(floats), 1e38))
    if not pc.any(whole).as_py():
        return floats.cast(pa.string())
    exact = pc.if_else(whole, floats, None).cast(pa.decimal256(76, 0))
    return pc.coalesce(exact.cast(pa.string()), floats.cast(pa.string()))


def refuse_rounded(words: pa.Array, floats: pa.Array) -> None:
    """Raise `ValueError` if one of the `words` spells a whole number, and its float is another number."""
    large = _are_large(floats)
    words, floats = words.filter(large), floats.filter(large)
    digits, wide = pc.match_substring_regex(words, r"^[+-]?\d+(\.0*)?$"), pa.decimal256(76, 0)
    exact = pc.replace_substring_regex(words.filter(digits), r"\..*", "").cast(wide)
    changed = words.filter(digits).filter(pc.not_equal(exact, floats.filter(digits).cast(wide)))
    # With an exponent, a word may also be a float's own shortest spelling, as 1e+20 is.
    meant, shortest = words.cast(pa.float64()), floats.cast(pa.string()).cast(pa.float64())
    other = pc.and_(pc.not_equal(meant, floats), pc.not_equal(meant, shortest))
    other = pc.and_(other, pc.equal(meant, pc.floor(meant)))
    if len(changed := changed or words.filter(other)):
        raise ValueError(f"{changed[0]} would change as a {type_name(floats.type)}")


def _from_decimals(values: pa.Array, whole: bool, lossy: bool) -> pa.Array:
    """Cast decimals to int64 if `whole`, and otherwise to the float64 that has the same digits."""
    wide = values.cast(pa.decimal256(76, values.type.scale))
    cast = wide.cast(pa.int64(), safe=False) if whole else values.cast(pa.string()).cast(pa.float64())
    if lossy:
        return cast
    changed = pc.not_equal((cast.cast(pa.string()) if whole else float_texts(cast)).cast(wide.type), wide)
    if pc.any(changed).as_py():
        raise ValueError(f"{values.filter(changed)[0]} would become {cast.filter(changed)[0]}")
    if not whole:
        refuse_rounded(values.cast(pa.string()), cast)
    return cast


def _cast_values(values: pa.Array, kind: pa.DataType, lossy: bool) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type == pa.float16():  # Arrow can widen it, but not compare it
        values = values.cast(pa.float32())
    if values.type == kind or values.null_count == len(values):
        return values if values.type == kind else pa.nulls(len(values), kind)
    if pa.types.is_decimal(values.type) and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return _cast_values(_from_decimals(values, pa.types.is_integer(kind), lossy), kind, lossy)
    numbers = [pa.types.is_primitive(each) or pa.types.is_decimal(each) for each in (values.type, kind)]
    cast = _converted(values, kind, not all(numbers))
    if any(numbers) and not lossy:
        _refuse_changed(values, cast)
    return cast


def _converted(values: pa.Array, kind: pa.DataType, safe: bool = False) -> pa.Array:
    spelled = pa.types.is_floating(values.type) and kind in _TEXT
    return (float_texts(values) if spelled else values).cast(kind, safe=safe)


def _refuse_changed(values: pa.Array, cast: pa.Array) -> None:
    """Raise `ValueError` unless every value comes back from `cast` as it was."""
    back = _converted(cast, values.type)
    changed = pc.not_equal(back, values)
    if pa.types.is_floating(values.type):
        changed = pc.and_not(changed, pc.and_(pc.is_nan(values), pc.is_nan(back)))
    if pa.types.is_integer(values.type) and pa.types.is_integer(cast.type):  # a change of sign survives the way back
        changed = pc.or_(changed, pc.not_equal(pc.sign(cast), pc.sign(values)))
    if pc.any(changed).as_py():
        raise ValueError(f"{values.filter(changed)[0]} would become {cast.filter(changed)[0]}")
    if cast.type in _FLOATS and (pa.types.is_integer(values.type) or values.type in _TEXT):
        # Some processors bring 2**63 back as the largest int64, which hides that it was rounded.
        large = _are_large(cast)
        refuse_rounded(values.filter(large).cast(pa.string()), cast.filter(large))


def cast(column: pa.Array, kind: pa.DataType, lossy: bool) -> pa.Array:
    """Cast a column, taking a single value as a list of one. A loss raises `ValueError`, unless `lossy`."""
    if column.type == kind:
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), kind)
    if arrays.is_ml_vector(column.type) and arrays.is_list(kind):
        column = arrays.dense_vectors(column)
    if not arrays.is_list(column.type) and not arrays.is_list(kind):
        return _cast_values(column, kind, lossy)
    (values, offsets), absent = arrays.split_lists(column), arrays.absent_rows(column)
    values = cast(values, kind.value_type if arrays.is_list(kind) else kind, lossy)
    wanted = getattr(kind, "list_size", None) if arrays.is_list(kind) else 1
    counts = np.diff(offsets) if absent is None else np.diff(offsets)[~absent]
    if wanted is not None and (counts != wanted).any():
        raise TypeError(f"a row has {counts[counts != wanted][0]} values")
    if arrays.is_list(kind):
        return arrays.join_lists(values, offsets, absent).cast(kind)
    return values if absent is None else values.take(pa.array(offsets[:-1], mask=absent))


def conform(batch: pa.RecordBatch, schema: pa.Schema, source: str, lossy: bool = False) -> pa.RecordBatch:
    """Cast `batch` to `schema`. A column that it lacks is null.

    A feature that has different kinds in different records is decoded as several columns of one name. They are merged.
    """
    if batch.schema.equals(schema):
        return batch
    found: dict[str, list[pa.Array]] = {}
    for name, column in zip(column_names(batch.schema, schema), batch.columns, strict=True):
        found.setdefault(name, []).append(column)
    result = []
    for field in schema:
        try:
            versions = [cast(column, field.type, lossy) for column in found.get(field.name) or [pa.nulls(len(batch))]]
        except (ValueError, TypeError, pa.ArrowNotImplementedError) as error:
            fix = "Choose a type or a format that holds it" + (f", {LOSSY}" if type(error) is ValueError else "")
            raise DataError(f"{source}: '{field.name}' cannot be {type_name(field.type)}: {error}. {fix}.") from None
        result.append(pc.coalesce(*versions) if len(versions) > 1 else versions[0])
    return pa.record_batch(result, schema=schema) if result else batch.select([])
