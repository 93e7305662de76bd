"""Keeps track of which rows are kept, and why each other is rejected."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ctrmill.formats.core.errors import DataError

MAX_BAD_ROWS = 100_000  # in one block, if they are also most of it

Faults = list[tuple[str, NDArray[np.bool_]]]  # each a reason, and a mask of the rows that it holds for


class Verdicts:
    """Which of some consecutive rows of a log are kept, and which rejected, each with the first reason found."""

    def __init__(self, path: str, lines: NDArray[np.int64], block: "Verdicts | None" = None) -> None:
        self.path, self.lines = path, lines  # each row's line number. In a typed log, rows count from 1
        self.kept = np.arange(len(lines))
        self._rejected: list[pa.RecordBatch] = []
        self._block, self._bad = block, 0  # the block that these rows are a part of, if any

    def part(self, start: int, stop: int) -> "Verdicts":
        """New verdicts for a range of these rows. Its bad rows count towards the limit of the whole."""
        return Verdicts(self.path, self.lines[start:stop], self)

    def reject(self, bad: NDArray[np.bool_], reason: str | Callable[[int | None], pa.StringArray]) -> None:
        """Reject the rows that `bad` marks among those still kept. Raises a `DataError` past `MAX_BAD_ROWS`.

        `reason` is one for all; or a function that gives those of the first N marked rows, or of all for None.
        """
        places = self.kept[bad]
        if not len(places):
            return
        block = self._block or self
        block._bad += len(places)
        if block._bad > max(MAX_BAD_ROWS, len(block.lines) // 2):
            raise DataError(
                f"{self.path}, line {self.lines[places[0]]}: {reason if isinstance(reason, str) else reason(1)[0]}. "
                f"Most rows near it are bad, and over {MAX_BAD_ROWS:,}, the limit. Mend or remove that part of the log."
            )
        reasons = pa.repeat(reason, len(places)) if isinstance(reason, str) else reason(None)
        self._rejected.append(pa.record_batch({"place": places, "reason": reasons}))
        self.kept = self.kept[~bad]

    def reject_all(self, faults: Faults) -> NDArray[np.bool_]:
        """Reject the rows of several masks, each over the rows kept so far. Returns the mask of those that stay."""
        good = np.ones(len(self.kept), bool)
        for reason, bad in faults:
            if bad.any():
                self.reject(bad[good], reason)
                good &= ~bad
        return good

    def rejected(self) -> tuple[NDArray[np.int64], pa.StringArray]:
        """The indices of the rejected rows, in order, and the reason for each."""
        if not self._rejected:
            return np.zeros(0, np.int64), pa.array([], pa.string())
        found = pa.concat_batches(self._rejected).sort_by("place")
        return np.asarray(found["place"]), found["reason"]
