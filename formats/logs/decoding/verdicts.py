"""Which rows of a block are kept, and why each other is rejected."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Faults = list[tuple[str, NDArray[np.bool_]]]  # a reason, and the rows that it holds for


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
