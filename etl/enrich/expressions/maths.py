"""Arithmetic and the functions of numbers. Whole numbers wrap around, and dividing by zero gives null."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich.expressions import dates
from ctrmill.etl.enrich.expressions.casts import BIGINT, DATE, DOUBLE, only, with_numpy
from ctrmill.etl.enrich.expressions.values import Function, Value, decimal_places, number_type
from ctrmill.formats.core.errors import UsageError

_OF_ONE = {"sqrt": np.sqrt, "cbrt": np.cbrt, "exp": np.exp, "expm1": np.expm1, "sign": np.sign, "signum": np.sign}
_OF_ONE |= {"sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan}
_OF_ONE |= {"tanh": np.tanh, "radians": np.radians, "degrees": np.degrees}


def half_up(values: Any, places: int) -> Any:
    """Round halves away from zero, as they are written: 2.675 gives 2.68, though its double is a little less."""
    if values.dtype.kind == "i":
        unit, wide = 10 ** max(-places, 0), values.astype(np.int64)
        return (np.sign(wide) * ((np.abs(wide) + unit // 2) // unit * unit)).astype(values.dtype)
    size, up, down = np.abs(values, dtype=np.float64), 10.0 ** max(places, 0), 10.0 ** max(-places, 0)
    low = np.floor(size * up / down)
    rounded = (low + (size >= (low + 0.5) * down / up)) * down / up
    return np.where(low < 2.0**52, np.copysign(rounded, values) + 0.0, values).astype(values.dtype)


def _arithmetic(kernel: Function, combine: Callable[[list[int]], int], a: Value, b: Value) -> Value:
    """Decimals are rounded to their places after each step, so that 0.1 + 0.2 is 0.3."""
    kind, places = number_type(a, b), decimal_places([a, b], combine)
    found = kernel(a.to(kind), b.to(kind))
    return a.giving(found if places is None else with_numpy(partial(half_up, places=places), found), places)


def _add(sign: int, a: Value, b: Value) -> Any:
    if isinstance(b.literal, timedelta):
        return dates.shifted(a, sign * b.literal)
    if a.kind == DATE and pa.types.is_integer(b.kind):
        return dates.add_days(sign, a, b)
    return _arithmetic(pc.add if sign > 0 else pc.subtract, max, a, b)


def _divided(function: Function, a: pa.Array, b: pa.Array) -> pa.Array:
    found = with_numpy(function, a, b)
    return only(pc.not_equal(b, 0), found) if b.null_count or not np.asarray(b).all() else found


def _doubles(*values: Value) -> list[pa.Array]:
    number_type(*values)
    return [value.to(DOUBLE) for value in values]


def _remainder(function: Function, a: Value, b: Value) -> Value:
    places = decimal_places([a, b])
    if places is None:
        return _arithmetic(partial(_divided, function), max, a, b)
    unit = 10.0**places  # in whole units, as the double 0.3 is not a multiple of 0.1
    found = _divided(lambda x, y: function(np.rint(x * unit), np.rint(y * unit)) / unit, *_doubles(a, b))
    return a.giving(found, places)


def _positive_remainder(a: Any, b: Any) -> Any:
    rest = np.fmod(a, b)
    return np.where(rest < 0, np.fmod(rest + b, b), rest)


def _quotient(a: Value, b: Value) -> pa.Array:
    if pa.types.is_integer(number_type(a, b)):
        return _divided(lambda x, y: (x - np.fmod(x, y)) // y, a.to(BIGINT), b.to(BIGINT))
    return a.giving(_divided(np.divide, *_doubles(a, b))).to(BIGINT)


def _round(value: Value, places: Value | None = None) -> Value:
    wanted = places.constant(int, "number of places") if places else 0
    if abs(wanted) > 18:
        raise UsageError("round takes from -18 to 18 places.")
    found = with_numpy(partial(half_up, places=wanted), value.to(number_type(value)))
    return value.giving(found, None if value.places is None else min(value.places, max(wanted, 0)))


def _whole(kernel: Function, value: Value) -> pa.Array:
    return value.array if value.kind == BIGINT else value.giving(kernel(*_doubles(value))).to(BIGINT)


def _signed(kernel: Function, value: Value) -> Value:
    return value.giving(kernel(value.to(number_type(value))), value.places)


def _logarithm(function: Function, above: float, value: Value) -> pa.Array:
    (numbers,) = _doubles(value)
    return only(pc.invert(pc.less_equal(numbers, above)), with_numpy(function, numbers))


def _log(first: Value, second: Value | None = None) -> pa.Array:
    natural = _logarithm(np.log, 0, first)
    return with_numpy(np.divide, _logarithm(np.log, 0, second), natural) if second else natural


def _power(base: Any, exponent: Any) -> Any:
    return np.where((np.abs(base) == 1) & ~np.isfinite(exponent), np.nan, np.power(base, exponent))  # as in Java


def _of_one(function: Function, value: Value) -> pa.Array:
    return with_numpy(function, *_doubles(value))


FUNCTIONS: dict[str, Function] = {
    "+": partial(_add, 1),
    "-": partial(_add, -1),
    "*": partial(_arithmetic, pc.multiply, sum),
    "/": lambda a, b: _divided(np.divide, *_doubles(a, b)),
    "div": _quotient,
    **dict.fromkeys(("%", "mod"), partial(_remainder, np.fmod)),
    "pmod": partial(_remainder, _positive_remainder),
    "negative": partial(_signed, pc.negate),
    "abs": partial(_signed, pc.abs),
    "round": _round,
    "floor": partial(_whole, pc.floor),
    **dict.fromkeys(("ceil", "ceiling"), partial(_whole, pc.ceil)),
    "log": _log,
    "ln": partial(_logarithm, np.log, 0),
    "log2": partial(_logarithm, np.log2, 0),
    "log10": partial(_logarithm, np.log10, 0),
    "log1p": partial(_logarithm, np.log1p, -1),
    **dict.fromkeys(("pow", "power"), lambda a, b: with_numpy(_power, *_doubles(a, b))),
    "atan2": lambda a, b: with_numpy(lambda y, x: np.arctan2(y + 0.0, x + 0.0), *_doubles(a, b)),
    **{name: partial(_of_one, function) for name, function in _OF_ONE.items()},
}
