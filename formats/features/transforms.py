"""The transforms of numeric fields, one class each.

To add one, list its class in `TRANSFORMS`, and write its TensorFlow twin in `train/inference/export/transforms.py`.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.features import cells
from ctrmill.formats.features.summaries import Counts, Floats, Histogram, Moments, exact_squares, exact_sum

DECIMALS = 6  # all that the text format holds
MAX_QUANTILES = 1024

Fitted = dict[str, Any]  # `shift` and `scale`, or `edges`
Statistics = dict[str, Fitted]  # by field


@dataclass(frozen=True)
class Transform:
    """Turns a column of numbers into a model's input. Its attributes are the recipe keys that it accepts."""

    makes: ClassVar[Literal["number", "category", "bucket"]] = "number"  # only a category has a vocabulary
    log: ClassVar[bool] = False  # sign(x) ln(1 + |x|) is taken first

    default: float | None = None

    def summarize(self, numbers: Floats, counts: Counts) -> Any:
        """Summarise, for `fit`, rows that hold each number `counts` times. Summaries add, and None is empty."""

    def fit(self, summary: Any) -> Fitted:
        """Compute the statistics that the manifest stores. `summary` is None if no training row had a number."""
        return {}

    def apply(self, numbers: Floats, fitted: Fitted) -> Any:
        """Compute the model's input for each number [N]. NaN is a missing number, and infinity an unreadable one."""
        raise NotImplementedError

    def examples(self, fitted: Fitted, random: np.random.Generator, count: int) -> Floats:
        """Draw `count` raw numbers like those that it was fitted to, with which to check an export."""
        return random.choice(fitted.get("edges") or random.lognormal(2, 2, count), count)

    def _filled(self, numbers: Floats) -> Floats:
        return np.where(np.isfinite(numbers), numbers, np.nan if self.default is None else self.default)

    def _present(self, numbers: Floats, counts: Counts) -> tuple[Floats, Counts]:
        filled = self._filled(numbers)
        held = ~np.isnan(filled) & (counts > 0)
        return filled[held] + 0.0, counts[held]


@dataclass(frozen=True)
class Unscaled(Transform):
    """The number itself as a float32, to 6 decimals, and 0 where there is none."""

    @property
    def limits(self) -> tuple[float, float]:
        return -cells.LARGEST, cells.LARGEST

    def apply(self, numbers: Floats, fitted: Fitted) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            values = (self._logged(self._filled(numbers)) - fitted.get("shift", 0.0)) / fitted.get("scale", 1.0)
        values = values.clip(*self.limits)
        values[np.isnan(values)] = 0
        return np.asarray(values.round(DECIMALS) + 0.0, np.float32)  # adding 0 turns −0 into 0

    def examples(self, fitted: Fitted, random: np.random.Generator, count: int) -> Floats:
        usual = random.normal(fitted.get("shift", 0), fitted.get("scale", 1), count)
        return np.sign(usual) * np.expm1(np.minimum(np.abs(usual), 80)) if self.log else usual

    def _logged(self, numbers: Floats) -> Floats:
        return np.copysign(np.log1p(np.abs(numbers)), numbers) if self.log else numbers


@dataclass(frozen=True)
class Scaled(Unscaled):
    """Gives (x − shift) / scale. By default, the shift is the least training number, and the scale is their range."""

    fit_max: float = math.inf

    def summarize(self, numbers: Floats, counts: Counts) -> Moments | None:
        values, counts = self._present(numbers, counts)
        if not len(values):
            return None
        values = self._logged(np.minimum(values, self.fit_max))
        return Moments(int(counts.sum()), float(values.min()), float(values.max()), *self._sums(values, counts))

    def _sums(self, values: Floats, counts: Counts) -> tuple[Any, ...]:
        return ()

    def fit(self, summary: Moments | None) -> Fitted:
        least, most = (summary.least, summary.most) if summary else (0.0, 0.0)
        return {"shift": least, "scale": most - least or 1.0}


@dataclass(frozen=True)
class MinMax(Scaled):
    """Training numbers span 0 to 1. With `clamp`, so do all others."""

    clamp: bool = False

    @property
    def limits(self) -> tuple[float, float]:
        return (0.0, 1.0) if self.clamp else super().limits


class Standard(Scaled):
    """Training numbers have mean 0 and standard deviation 1."""

    def _sums(self, values: Floats, counts: Counts) -> tuple[Any, ...]:
        # The spread of timestamps, say, would be lost in the rounding of their squares. That of logs is not.
        squares = exact_sum(values * values, counts) if self.log else exact_squares(values, counts)
        return exact_sum(values, counts), squares

    def fit(self, summary: Moments | None) -> Fitted:
        if not summary or summary.least == summary.most:
            return super().fit(summary)
        mean = summary.total / summary.count
        variance = float(summary.squares / summary.count - mean**2)
        return {"shift": float(mean), "scale": math.sqrt(max(variance, 0)) or 1.0}


class SignedLog(Unscaled):
    """Gives sign(x) ln(1 + |x|), with no scaling."""

    log = True


class LogMinMax(MinMax):
    log = True


class LogStandard(Standard):
    log = True


class LogSquared(Transform):
    """A category: floor((ln x)²) for x > 2, and otherwise x without its fraction, as text."""

    makes = "category"

    def apply(self, numbers: Floats, fitted: Fitted) -> pa.DictionaryArray:
        values = self._filled(numbers)
        buckets = np.where(values > 2, np.log(np.maximum(values, 2)) ** 2, np.maximum(values, -1e18))
        coded = pa.array(np.trunc(buckets) + 0.0).dictionary_encode()
        return pa.DictionaryArray.from_arrays(coded.indices, cells.text(coded.dictionary))


@dataclass(frozen=True)
class Quantiles(Transform):
    """A bucket, of `quantiles` that hold as many training rows each: from 0, or −1 where there is no number."""

    makes = "bucket"
    quantiles: int = 0

    def __post_init__(self) -> None:
        if not 2 <= self.quantiles <= MAX_QUANTILES:
            raise ValueError(f"set quantiles to between 2 and {MAX_QUANTILES}")

    def summarize(self, numbers: Floats, counts: Counts) -> Histogram | None:
        values, counts = self._present(numbers, counts)
        return Histogram.of(values, counts) if len(values) else None

    def fit(self, summary: Histogram | None) -> Fitted:
        return {"edges": summary.edges(self.quantiles).tolist() if summary else []}

    def apply(self, numbers: Floats, fitted: Fitted) -> NDArray[np.int64]:
        values = self._filled(numbers)
        return np.where(np.isnan(values), -1, np.searchsorted(fitted["edges"], values, "right"))


TRANSFORMS: dict[str, type[Transform]] = {
    "none": Unscaled,
    "log": SignedLog,
    "standard": Standard,
    "log-standard": LogStandard,
    "min-max": MinMax,
    "log-min-max": LogMinMax,
    "log-squared": LogSquared,
    "quantiles": Quantiles,
}
