"""A run's metrics on a split: for each task, over all rows and in each segment."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.store import leases
from ctrmill.formats.store.versions import Version
from ctrmill.train.data import feed
from ctrmill.train.inference import scoring
from ctrmill.train.inference.scoring import Scores
from ctrmill.train.models.esmm import Esmm
from ctrmill.train.report.findings import Curves, Evaluation, Segment, Split, Task
from ctrmill.train.runs import checkpoints
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks import metrics
from ctrmill.train.tasks.metrics import Codes


def evaluate(
    run: Run, versions: Sequence[Version], split: Split, by: str | None, gauc: str | None, towers: int | None
) -> Evaluation:
    newest = versions[-1]  # the others, if any, have its columns and its sampling
    require_labels(run, newest)
    keys = {key: _position(key, newest) for key in (by, gauc) if key is not None}
    parts = _parts(versions, split)
    network = checkpoints.load(run, towers)
    with (
        leases.in_use(*(version.path for version in versions)),
        network.towers.failures(),
        terminal.progress("Scoring", sum(part.rows for part in parts)) as advance,
    ):
        rate = newest.manifest.negative_rate if split == "train" else 1.0
        scores = scoring.score(network, parts, keys=keys, negative_rate=rate, advance=advance)
    main = next(iter(scores.values()))
    if gauc is not None and (unkeyed := np.count_nonzero(~_present(main.keys[gauc]))):
        terminal.log.warning(f"{unkeyed:,} rows have no '{gauc}', so GAUC leaves them out.")
    unclicked = None
    if isinstance(model := network.model, Esmm):
        stored = (version.manifest.splits[split] for version in versions)
        unclicked = sum(each.positives[model.conversion] for each in stored if each.rows) - int(
            scores["pay"].labels.sum()
        )
    return Evaluation(
        step=run.best.state.step,
        split=split,
        by=by,
        gauc_by=gauc,
        tasks={task: summarise(found, by, gauc) for task, found in scores.items()},
        curves={task: _curves(found) for task, found in scores.items()},
        unclicked_conversions=unclicked,
    )


def require_labels(run: Run, version: Version) -> None:
    """The vocabulary's digest covers the fields alone, and a model takes labels by position."""
    own, other = run.record.shape.schema.labels, version.manifest.schema.labels
    if not other:
        raise DataError(f"{version.path} has no labels to measure against. `ctrmill predict` scores unlabelled logs.")
    if own != other:
        raise DataError(
            f"{run.folder} was trained on the labels {', '.join(own)}, but {version.path} has {', '.join(other)}. "
            "Prepare those logs with the same labels, in the same order."
        )


def _position(key: str, version: Version) -> int:
    keys = version.manifest.schema.keys
    if key not in keys:
        raise UsageError(
            f"{version.path} has no key '{key}'. Its keys are: {', '.join(keys) or 'none'}. "
            "Add the column to `keys` in the recipe, prepare the same logs again, and name that dataset here."
        )
    return keys.index(key)


def _parts(versions: Sequence[Version], split: Split) -> list[feed.Source]:
    parts = feed.sources(versions, split)
    if not any(part.rows for part in parts):
        filled = {name for version in versions for name, found in version.manifest.splits.items() if found.rows}
        raise DataError(
            f"The {split} split of {versions[-1].path} is empty. "
            f"Name another dataset, or give --split {' or '.join(sorted(filled, reverse=True))}."
        )
    return parts


def _curves(scores: Scores) -> Curves:
    rows = scores.labels, scores.logits, scores.weights
    roc = np.stack(metrics.roc_points(*rows), axis=1).round(5).tolist()
    return Curves(tuple(map(tuple, roc)), tuple(metrics.calibration_bins(*rows)))


def _present(key: pa.ChunkedArray) -> NDArray[np.bool_]:
    return np.asarray(pc.not_equal(key, ""), np.bool_)


def _encode(key: pa.ChunkedArray) -> tuple[Codes, pa.Array]:
    """Each row's code, and each code's value."""
    encoded = key.cast(pa.large_string()).combine_chunks().dictionary_encode()
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary


def summarise(scores: Scores, by: str | None, gauc: str | None) -> Task:
    segments: list[Segment] = []
    if by is not None and len(scores.labels):
        codes, values = _encode(scores.keys[by])
        found = zip(
            values.to_pylist(),
            np.bincount(codes, scores.labels).astype(np.int64).tolist(),
            metrics.measure_segments(scores.labels, scores.logits, codes, scores.weights),
            _gaucs(scores, gauc, codes, len(values)),
            strict=True,
        )
        segments = [
            Segment(value=value, positives=ones, **vars(each), **grouped) for value, ones, each, grouped in found
        ]
    return Task(
        positives=int(scores.labels.sum()),
        segments=tuple(sorted(segments, key=lambda segment: (-segment.rows, segment.value))),
        **asdict(scores.metrics()),
        **_gaucs(scores, gauc, np.zeros(len(scores.labels), np.int64), 1)[0],
    )


def _gaucs(scores: Scores, key: str | None, segments: Codes, count: int) -> list[dict[str, Any]]:
    """The GAUC fields of each segment's `Figures`. Rows that lack the key are not one user, so they are left out."""
    if key is None:
        return [{}] * count
    kept = _present(scores.keys[key])
    labels, logits, groups = scores.labels[kept], scores.logits[kept], _encode(scores.keys[key])[0][kept]
    return [
        {"gauc": found.auc, "gauc_groups": found.groups, "gauc_skipped": found.skipped}
        for found in metrics.grouped_auc_segments(labels, logits, groups, segments[kept], count, scores.weights[kept])
    ]
