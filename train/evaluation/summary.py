"""One task's metrics with their intervals, over all rows and in each segment, counted a chunk at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from ctrmill.train.evaluation.columns import memberships
from ctrmill.train.evaluation.groups import GroupedAuc, Groups, Numbering
from ctrmill.train.report.findings import Curves, Figures, Segment, TaskFigures
from ctrmill.train.tasks.intervals import Ratio, auc_bounds
from ctrmill.train.tasks.metrics import Codes, ErrorSums, Floats, ScoreCounts, sigmoid

FEW_ROWS = 100  # with this many of a class, an AUC's standard error is about 0.03


class _LabelSegments:
    """A 0/1 label's rows, divided in one way. `groups` is for GAUC."""

    def __init__(self, groups: Groups | None) -> None:
        self.counts, self._groups = ScoreCounts(), groups
        self._losses, self._calibration, self._negatives = Ratio(), Ratio(), Ratio()

    def add(self, labels: Floats, logits: Floats, weights: Floats, segments: Codes, groups: pa.Array | None) -> None:
        self.counts.add(labels, logits, weights, segments)
        self._losses.add(weights * np.logaddexp(0, logits * (1 - 2 * labels)), weights, segments)
        self._calibration.add(weights * sigmoid(logits), weights * labels, segments)
        self._negatives.add(0 * weights, weights * (1 - labels), segments)
        if self._groups:
            self._groups.add(labels, logits, weights, groups, segments)

    def figures(self) -> Iterator[Figures]:
        metrics, rows = self.counts.by_segment(), (self._calibration.effective_rows, self._negatives.effective_rows)
        auc = auc_bounds(self.counts.aucs()[0], self.counts.share_variances(), rows)
        bounds = {"auc": auc, "logloss": self._losses.bounds(), "calibration": self._calibration.bounds()}
        gaucs = [GroupedAuc(None, 0, 0)] * len(metrics)
        if self._groups and metrics:
            gaucs, bounds["gauc"] = self._groups.aucs(len(metrics))
        columns = metrics, gaucs, self.counts.positives.tolist(), _intervals(bounds)
        for own, gauc, ones, intervals in zip(*columns, strict=True):
            rough = min(ones, own.rows - ones) < FEW_ROWS
            yield Figures(**vars(own), **vars(gauc), positives=ones, intervals=intervals, rough=rough)


class _TargetSegments:
    """A target's rows, divided in one way."""

    def __init__(self) -> None:
        self.counts, self._squares, self._errors = ErrorSums(), Ratio(), Ratio()

    def add(self, values: Floats, scores: Floats, weights: Floats, segments: Codes, groups: pa.Array | None) -> None:
        self.counts.add(values, scores, weights, segments)
        self._squares.add(weights * np.square(scores - values), weights, segments)
        self._errors.add(weights * np.abs(scores - values), weights, segments)

    def figures(self) -> Iterator[Figures]:
        bounds = {"rmse": np.sqrt(self._squares.bounds()), "mae": self._errors.bounds()}
        for own, intervals in zip(self.counts.by_segment(), _intervals(bounds), strict=True):
            yield Figures(**vars(own), positives=0, intervals=intervals, rough=own.rows < FEW_ROWS)


def _intervals(bounds: Mapping[str, Floats]) -> Iterator[dict[str, tuple[float, float]]]:
    """From [2, segments] by metric, to each segment's intervals. One that is NaN is left out."""
    for pairs in zip(*(own.T.tolist() for own in bounds.values()), strict=True):
        yield {name: (low, high) for name, (low, high) in zip(bounds, pairs, strict=True) if low >= 0}


class Summary:
    def __init__(self, target: bool, by: Sequence[str], groups: Callable[[], Groups] | None) -> None:
        """`groups` is for GAUC, which a target does not have."""
        self._target, self._values = target, {name: Numbering(pa.large_string()) for name in by}

        def segments() -> _LabelSegments | _TargetSegments:
            return _TargetSegments() if target else _LabelSegments(groups() if groups else None)

        self._whole, self._divided = segments(), {name: segments() for name in by}

    def add(
        self, truths: Floats, outputs: Floats, weights: Floats, columns: dict[str, pa.Array], groups: pa.Array | None
    ) -> None:
        """All are 1-D. A row whose truth is NaN does not count."""
        counted = ~np.isnan(truths)

        def include(into: _LabelSegments | _TargetSegments, rows: Codes, segments: Codes) -> None:
            into.add(truths[rows], outputs[rows], weights[rows], segments, groups and groups.take(rows))

        include(self._whole, rows := np.flatnonzero(counted), np.zeros_like(rows))
        for name, segments in self._divided.items():
            rows, values = memberships(columns[name])
            include(segments, rows[counted[rows]], self._values[name](values.filter(counted[rows])))

    def task(self, ranges: Mapping[str, Sequence[str]]) -> TaskFigures:
        """A column's segments come largest first, after any of its `ranges`, which keep their order."""
        segments: list[Segment] = []
        for name, divided in self._divided.items():
            named = zip(self._values[name].values.to_pylist(), divided.figures(), strict=True)
            found = (Segment(by=name, value=value, **vars(figures)) for value, figures in named)
            places = {value: at for at, value in enumerate(ranges.get(name, ()))}
            segments += sorted(found, key=lambda each: (places.get(each.value, len(places)), -each.rows, each.value))
        none = Figures(rows=0, positives=0, auc=None, logloss=None, calibration=None)
        return TaskFigures(target=self._target, segments=tuple(segments), **vars(next(self._whole.figures(), none)))

    def curves(self) -> Curves:
        if not isinstance(counts := self._whole.counts, ScoreCounts):
            return Curves((), ())
        roc = np.stack(counts.roc_points(), axis=1).round(5).tolist()
        return Curves(tuple(map(tuple, roc)), tuple(counts.calibration_bins()))
