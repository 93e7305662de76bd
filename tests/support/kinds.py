"""Tasks' metrics and paired differences, from bare arrays."""

from contextlib import ExitStack

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.metadata.schema import Schema
from ctrmill.train.data.fields import Fields
from ctrmill.train.evaluation.labelled_rows import ScoredChunk
from ctrmill.train.evaluation.measuring import TaskMeters
from ctrmill.train.tasks import kinds
from ctrmill.train.tasks.gauc import Groups
from ctrmill.train.tasks.paired import PairedRows
from ctrmill.train.tasks.task import Task

FIELDS = Fields(schema=Schema(labels=("label",), targets=("target",)), ids=0)


def answers(truths, logits):
    logits = np.array(logits, float)
    return np.array(truths, float), logits[:, None] if logits.ndim == 1 else logits


def measure(truths, logits, weights=None, *, by=None, gauc=None, task="label"):
    """What `evaluate` gives for a task."""
    (kind,), (truths, logits) = kinds.bind([Task(task)], FIELDS), answers(truths, logits)
    by, gauc = (None if values is None else pa.array(map(str, values), pa.string()) for values in (by, gauc))
    columns, weights = {} if by is None else {"by": by}, np.ones(len(truths)) if weights is None else weights
    with ExitStack() as stack:
        meters = TaskMeters(kind, list(columns), lambda: Groups(0, stack), gauc is not None)
        meters.add(
            ScoredChunk(np.arange(len(truths)), truths[:, None], logits, np.array(weights, float), columns), 0, gauc
        )
        return meters.figures({})


def compare(truths, a, b, weights=None, keys=(), task="label"):
    """What `compare` gives for a task."""
    (kind,), weights = kinds.bind([Task(task)], FIELDS), np.ones(len(truths)) if weights is None else weights
    return kind.compare(kind, answers(truths, a), answers(truths, b), PairedRows(weights, keys))
