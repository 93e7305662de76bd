"""Comparisons, conditions, the handling of nulls, and casts."""

import re
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich.expressions import dates, maths
from ctrmill.etl.enrich.expressions.casts import BOOLEAN, DATE, DOUBLE, NUMBERS, TEXT, TIME, only, with_numpy
from ctrmill.etl.enrich.expressions.syntax import unlisted
from ctrmill.etl.enrich.expressions.values import Function, Value, compare, merged
from ctrmill.formats.core.columns.arrays import is_list
from ctrmill.formats.features.times import MICROS

_TYPES = dict(zip(("tinyint", "smallint", "int", "bigint", "float", "double"), NUMBERS, strict=True))
_TYPES |= {"boolean": BOOLEAN, "string": TEXT, "date": DATE, "timestamp": TIME}


def _equal(a: pa.Array, b: pa.Array) -> pa.Array:
    """As in Spark, NaN equals itself."""
    same = pc.equal(a, b)
    return pc.or_(same, pc.and_(pc.is_nan(a), pc.is_nan(b))) if pa.types.is_floating(a.type) else same


def _less(a: pa.Array, b: pa.Array) -> pa.Array:
    """As in Spark, NaN is above all numbers."""
    below = pc.less(a, b)
    return pc.or_(below, pc.and_not(pc.is_nan(b), pc.is_nan(a))) if pa.types.is_floating(a.type) else below


def _same(a: pa.Array, b: pa.Array) -> pa.Array:
    return pc.coalesce(_equal(a, b), pc.and_(a.is_null(), b.is_null()))


def equal(a: Value, b: Value) -> pa.Array:
    return compare(_equal, a, b)


def _below(a: Value, b: Value) -> pa.Array:
    return compare(_less, a, b, ordered=True)


def _at_most(a: Value, b: Value) -> pa.Array:
    return pc.invert(_below(b, a))


def _is(a: Value, b: Value) -> pa.Array:
    return a.array.is_null() if pa.types.is_null(b.array.type) else compare(_same, a, b)


def _among(value: Value, *choices: Value) -> pa.Array:
    def test(array: pa.Array, *written: pa.Array) -> pa.Array:
        wanted = pa.concat_arrays([each[:1] for each in written])
        found = pc.is_in(pc.add(array, 0.0) if array.type == DOUBLE else array, wanted)  # -0.0 is 0
        return only(pc.and_(array.is_valid(), pc.or_(found, not wanted.null_count)), found)

    written = [each for each in choices if each.literal is not None]
    tests = [equal(value, each) for each in choices if each.literal is None]
    return reduce(pc.or_kleene, [*tests, compare(test, value, *written)] if written else tests)


def _case(*parts: Value) -> Value:
    """Conditions and their results in turn, and last the result for the other rows."""
    conditions = pc.make_struct(*(each.to(BOOLEAN) for each in parts[:-1:2]))
    return merged([*parts[1::2], parts[-1]], partial(pc.case_when, conditions))


def _case_of(value: Value, *parts: Value) -> Value:
    tests = (each if at % 2 else each.giving(equal(value, each)) for at, each in enumerate(parts[:-1]))
    return _case(*tests, parts[-1])


def _coalesce(first: Value, *others: Value) -> Value:
    return merged([first, *others], pc.coalesce)


def _nullif(value: Value, other: Value) -> Value:
    kept = partial(only, pc.invert(equal(value, other).fill_null(False)))
    as_number = value.reread and value.kind == TEXT and other.kind in NUMBERS
    return (value.giving(value.to(DOUBLE)) if as_number else value).moved(kept)


def _extreme(beats: Callable[[pa.Array, pa.Array], pa.Array], first: Value, second: Value, *others: Value) -> Value:
    def better(best: pa.Array, other: pa.Array) -> pa.Array:
        return pc.if_else(pc.coalesce(beats(other, best), best.is_null()), other, best)

    return merged([first, second, *others], lambda *arrays: reduce(better, arrays), ordered=True)


def _cast(name: str, value: Value) -> Value:
    if decimal := re.fullmatch(r"decimal(?:\((\d\d?)(?:, (\d|1[0-8]))?\))?", name):
        digits, places = int(decimal[1] or 10), int(decimal[2] or 0)
        rounded = with_numpy(partial(maths.half_up, places=places), value.to(DOUBLE))
        return value.giving(only(pc.less(pc.abs(rounded), 10.0 ** (digits - places)), rounded), places)
    item = name.removeprefix("array<").removesuffix(">")
    kind = _TYPES.get(item)
    if kind is None or (item != name) != is_list(value.array.type):
        raise unlisted(f"a cast of {value.array.type} to {name}")
    if kind == TIME:
        return value.giving(dates.to_timestamp(value))
    if value.kind == TIME and kind in NUMBERS:
        micros = value.array.cast(pa.int64())
        value = value.giving(with_numpy(lambda at: at / 1e6 if kind in NUMBERS[4:] else at // MICROS, micros))
    return value.giving(value.to(kind))


def _try_cast(value: Value, name: Value) -> Value:
    """Unlike `cast`, it gives null for a number that does not fit, and for text with decimals as a whole number."""
    found = _cast(name.literal, value)
    if not pa.types.is_integer(found.array.type) or value.kind not in (TEXT, *NUMBERS):
        return found
    whole = np.trunc if value.kind in NUMBERS else np.asarray
    fits = with_numpy(lambda before, after: whole(before) == after, value.to(DOUBLE), found.array)
    return found.moved(partial(only, fits))


FUNCTIONS: dict[str, Function] = {
    "=": equal,
    "!=": lambda a, b: pc.invert(equal(a, b)),
    "<=>": _is,
    "<": _below,
    ">": lambda a, b: _below(b, a),
    "<=": _at_most,
    ">=": lambda a, b: _at_most(b, a),
    "between": lambda value, low, high: pc.and_kleene(_at_most(low, value), _at_most(value, high)),
    "in": _among,
    "and": lambda a, *others: reduce(pc.and_kleene, (each.to(BOOLEAN) for each in (a, *others))),
    "or": lambda a, *others: reduce(pc.or_kleene, (each.to(BOOLEAN) for each in (a, *others))),
    "not": lambda value: pc.invert(value.to(BOOLEAN)),
    "case": _case,
    "case of": _case_of,
    "if": lambda condition, then, otherwise: _case(condition, then, otherwise),
    "coalesce": _coalesce,
    **dict.fromkeys(("nvl", "ifnull"), lambda value, otherwise: _coalesce(value, otherwise)),
    "nvl2": lambda value, then, otherwise: _case(value.giving(value.array.is_valid()), then, otherwise),
    "nullif": _nullif,
    "isnull": lambda value: value.array.is_null(),
    "isnotnull": lambda value: value.array.is_valid(),
    "isnan": lambda value: pc.is_nan(value.to(DOUBLE)).fill_null(False),
    "nanvl": lambda a, b: pc.if_else(pc.is_nan(a.to(DOUBLE)), b.to(DOUBLE), a.to(DOUBLE)),
    "least": partial(_extreme, _less),
    "greatest": partial(_extreme, lambda a, b: _less(b, a)),
    "cast": lambda value, name: _cast(name.literal, value),
    "try_cast": _try_cast,
    **{name: partial(_cast, name) for name in _TYPES},
}
