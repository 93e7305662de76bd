"""One task's metrics with their intervals, over all rows and in each segment, counted a chunk at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from ctrmill.train.evaluation.columns import memberships
from ctrmill.train.evaluation.groups import Groups, Numbering
from ctrmill.train.report.findings import Curves, Figures, Segment, Task
from ctrmill.train.tasks.intervals import Ratio, auc_bounds
from ctrmill.train.tasks.metrics import Codes, ErrorSums, Floats, ScoreCounts, sigmoid

FEW_ROWS = 100  # with this many of a class, an AUC's standard error is about 0.03


class _Segments:
    """The rows, divided in one way."""

    def __init__(self, target: bool, groups: Groups | None) -> None:
        self.counts = ErrorSums() if target else ScoreCounts()
        self._groups, self._ratios = groups, defaultdict[str, Ratio](Ratio)

    def add(self, truths: Floats, outputs: Floats, weights: Floats, segments: Codes, groups: pa.Array | None) -> None:
        self.counts.add(truths, outputs, weights, segments)
        if isinstance(self.counts, ErrorSums):
            terms = {"rmse": (np.square(outputs - truths), 1), "mae": (np.abs(outputs - truths), 1)}
        else:
            losses = np.logaddexp(0, outputs * (1 - 2 * truths))
            terms = {"logloss": (losses, 1), "calibration": (sigmoid(outputs), truths), "negatives": (0, 1 - truths)}  # type: ignore[dict-item]
        for name, (above, below) in terms.items():
            self._ratios[name].add(weights * above, weights * below, segments)
        if self._groups:
            self._groups.add(truths, outputs, weights, groups, segments)

    def _bounds(self) -> dict[str, Floats]:
        ratios = self._ratios
        if isinstance(self.counts, ErrorSums):
            return {"rmse": np.sqrt(ratios["rmse"].bounds()), "mae": ratios["mae"].bounds()}
        rows = ratios["calibration"].effective_rows, ratios["negatives"].effective_rows
        auc = auc_bounds(self.counts.aucs()[0], self.counts.share_variances(), rows)
        return {"auc": auc, "logloss": ratios["logloss"].bounds(), "calibration": ratios["calibration"].bounds()}

    def figures(self) -> Iterator[Figures]:
        metrics, target = self.counts.by_segment(), isinstance(self.counts, ErrorSums)
        bounds, grouped = self._bounds(), [{}] * len(metrics)  # type: ignore[var-annotated]
        if self._groups and metrics:
            gaucs, bounds["gauc"] = self._groups.aucs(len(metrics))
            grouped = list(map(vars, gaucs))
        pairs = {name: [tuple(pair) for pair in own.T.tolist()] for name, own in bounds.items()}
        for at, (own, ones) in enumerate(zip(metrics, self.counts.positives.tolist(), strict=True)):
            yield Figures(
                **vars(own),
                **grouped[at],
                positives=ones,
                intervals={name: found[at] for name, found in pairs.items() if found[at][0] >= 0},
                rough=(own.rows if target else min(ones, own.rows - ones)) < FEW_ROWS,
            )


class Summary:
    def __init__(self, target: bool, by: Sequence[str], groups: Callable[[], Groups] | None) -> None:
        """`groups` is for GAUC, which a target does not have."""
        self._target, self._values = target, {name: Numbering(pa.large_string()) for name in by}
        self._whole, *divided = (_Segments(target, groups() if groups and not target else None) for _ in (None, *by))
        self._divided = dict(zip(by, divided, strict=True))

    def add(
        self, truths: Floats, outputs: Floats, weights: Floats, columns: dict[str, pa.Array], groups: pa.Array | None
    ) -> None:
        """All are 1-D. A row whose truth is NaN does not count."""
        counted = ~np.isnan(truths)

        def include(into: _Segments, rows: Codes, segments: Codes) -> None:
            into.add(truths[rows], outputs[rows], weights[rows], segments, groups and groups.take(rows))

        include(self._whole, rows := np.flatnonzero(counted), np.zeros_like(rows))
        for name, segments in self._divided.items():
            rows, values = memberships(columns[name])
            include(segments, rows[counted[rows]], self._values[name](values.filter(counted[rows])))

    def task(self) -> Task:
        segments: list[Segment] = []
        for name, divided in self._divided.items():
            named = zip(self._values[name].values.to_pylist(), divided.figures(), strict=True)
            found = (Segment(by=name, value=value, **vars(figures)) for value, figures in named)
            segments += sorted(found, key=lambda segment: (-segment.rows, segment.value))
        none = Figures(rows=0, positives=0, auc=None, logloss=None, calibration=None)
        return Task(target=self._target, segments=tuple(segments), **vars(next(self._whole.figures(), none)))

    def curves(self) -> Curves:
        if not isinstance(counts := self._whole.counts, ScoreCounts):
            return Curves((), ())
        roc = np.stack(counts.roc_points(), axis=1).round(5).tolist()
        return Curves(tuple(map(tuple, roc)), tuple(counts.calibration_bins()))
