"""The results of measuring a task, in the form that commands return, print and store."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.int64]
TextTable = tuple[list[str], list[list[object]]]  # a header, and rows

# The keys that --json promises for every task, whatever its kind: always, and in the result of `evaluate`.
UNDEFINED = {"rows": 0, "auc": None, "logloss": None, "calibration": None, "auc_error": 0.0, "rmse": None, "mae": None}
NO_DETAILS = {"positives": 0, "gauc": None, "gauc_groups": 0, "gauc_skipped": 0, "rough": False}


@dataclass(frozen=True)
class Metric:
    """The name and direction of one measure of quality."""

    key: str  # in `Figures`, and in the setting `monitor`
    title: str
    sign: int  # 1 if higher is better, -1 if lower is, and 0 if models are not ranked by it
    note: str  # shown under its value in the report
    root: bool = False  # it is the square root of the ratio of its `Kind.terms`


class Figures(dict[str, Any]):
    """One task's results by key, which may also be read as attributes: `figures.auc`. None means undefined.

    The keys are `kind`, `rows`, and those of the kind's metrics. `evaluate` adds `intervals` (95%, by metric), `rough`
    (there are few rows) and `segments`, each of which has the same figures with its `by` and `value`.
    """

    def __missing__(self, key: str) -> Any:
        """Give the default of a key that an earlier release did not store."""
        return (UNDEFINED | NO_DETAILS | {"intervals": {}, "segments": ()})[key]

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None

    @classmethod
    def __get_pydantic_core_schema__(cls, _: object, handler: Any) -> Any:
        """Read any JSON object, and the objects within it, as `Figures`."""
        from pydantic_core.core_schema import no_info_after_validator_function as after

        return after(lambda content: json.loads(json.dumps(content), object_hook=cls), handler(dict[str, Any]))


class Curve(NamedTuple):
    """The content of a line chart: a curve, and a dashed line to judge it by. Points are [N, 2]."""

    title: str
    x_title: str
    y_title: str
    points: ArrayLike
    guide_name: str
    guide: ArrayLike
