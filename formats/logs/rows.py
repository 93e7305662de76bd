"""Applies a recipe to a log's raw columns, which gives the columns of a `Block`, and rejects bad rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.features import cells
from ctrmill.formats.logs import events
from ctrmill.formats.logs.log import Log


class Verdicts:
    """Tracks which rows of a block are kept, and why each other was rejected. The first reason found stands."""

    def __init__(self, count: int) -> None:
        self.kept = np.arange(count)
        self._rejected: list[pa.RecordBatch] = []

    def reject(self, bad: NDArray[np.bool_], reasons: str | pa.StringArray) -> None:
        """`bad` marks rows among those still kept. There is one reason for all, or one for each."""
        places = self.kept[bad]
        if len(places):
            reasons = pa.repeat(reasons, len(places)) if isinstance(reasons, str) else reasons
            self._rejected.append(pa.record_batch({"place": places, "reason": reasons}))
            self.kept = self.kept[~bad]

    def rejected(self) -> tuple[NDArray[np.int64], pa.StringArray]:
        if not self._rejected:
            return np.zeros(0, np.int64), pa.array([], pa.string())
        found = pa.concat_batches(self._rejected).sort_by("place")
        return np.asarray(found["place"]), found["reason"]


def convert(columns: Mapping[str, cells.Column], log: Log, verdicts: Verdicts, first_row: int) -> pa.RecordBatch:
    """The rows that `verdicts` still keeps, less those with a bad label or weight."""
    recipe, decimal = log.recipe, log.source.reading.decimal
    if recipe.sequences:
        return events.convert(columns, log, verdicts, first_row)
    checked: dict[str, NDArray[np.generic]] = {f"label:{name}": cells.labels(columns[name]) for name in recipe.labels}
    faults = [(f"the label '{name}' is not 0 or 1", checked[f"label:{name}"] == -1) for name in recipe.labels]
    if recipe.weight:
        checked["weight"] = weight = cells.numbers(columns[recipe.weight], decimal).astype(np.float32)
        faults += [(f"the weight '{recipe.weight}' is not a number of 0 or more", ~np.isfinite(weight) | (weight < 0))]
    good = np.ones(len(verdicts.kept), bool)
    for reason, bad in faults:
        verdicts.reject(bad[good], reason)
        good &= ~bad

    result: dict[str, pa.Array] = {name: pa.array(values) for name, values in checked.items()}
    for name, transform in recipe.transforms.items():
        result[f"number:{name}"] = numbers = cells.coded_numbers(columns[name], decimal)
        if transform.makes == "category":
            result[f"field:{name}"] = transform.apply(np.asarray(cells.plain(numbers)), {})
    for group in recipe.categories:
        result |= {f"field:{name}": cells.categories(columns[name], group.default) for name in group.fields}
    for cross in recipe.crosses:
        result[f"field:{cross.names[0]}"] = _cross([result[f"field:{name}"] for name in cross.fields])
    for listed in recipe.lists:
        for name in listed.fields:
            result[f"field:{name}"] = cells.lists(columns[name], listed.separator, listed.max_items)
    result |= {f"key:{name}": cells.trimmed(cells.shown(columns[name])) for name in recipe.keys}
    table = pa.record_batch(result)
    return (table if good.all() else table.filter(good)).append_column("row", pa.array(verdicts.kept + first_row))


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
