"""Makes a smaller run from a larger one: picks the fields to drop, fine-tunes, and measures both models."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from timeit import timeit

import tensorflow as tf

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage.publisher import new_folder
from ctrmill.formats.store.versions import Version
from ctrmill.train import training
from ctrmill.train.data import parts
from ctrmill.train.devices.towers import Towers
from ctrmill.train.inference.scorer import BATCH_ROWS, Scorer
from ctrmill.train.models import registry
from ctrmill.train.runs.plan import choose_settings
from ctrmill.train.runs.request import TrainRequest
from ctrmill.train.runs.run import RECORD, Run, delete
from ctrmill.train.runs.sample import sample
from ctrmill.train.tasks.figures import Figures
from ctrmill.train.tasks.kinds import RANKING_METRICS

PACE = 0.1  # of the run's rates
TIMINGS = 7

Quota = tuple[list[str], int]  # some fields, and how many of them stay


def _kinds(run: Run) -> tuple[list[str], list[str]]:
    """Split the model's fields into numeric ones, which include vectors and bucketed numbers, and the rest."""
    fields, groups = run.record.fields, run.encoding.manifest.recipe.get("numbers", ())
    numbers = {*fields.schema.dense, *fields.vectors, *(name for group in groups for name in group["fields"])}
    return [name for name in fields.names if name in numbers], [name for name in fields.names if name not in numbers]


def quotas(run: Run, keep: int | None, shares: tuple[float | None, float | None]) -> list[Quota]:
    """Turn `slim`'s flags into groups of fields, each with the number to keep. Raises `UsageError` for bad ones."""
    run.require("click")
    if run.architecture not in registry.BUILT_IN:
        raise UsageError(
            "`slim` must know a model's layers, so it takes only ctrmill's own models. Use `rank`, leave the least "
            "important fields out of your model, and `fit` it with --warm-start."
        )
    fields = run.record.fields.names
    if (keep is None) == (shares == (None, None)):
        raise UsageError("Give either --keep N, or one or both of --keep-numeric and --keep-categorical.")
    if strays := [share for share in shares if share is not None and not 0 <= share <= 1]:
        raise UsageError(f"A share of the fields is from 0 to 1, not {strays[0]}.")
    by_kind = [
        (group, len(group) if share is None else math.floor(share * len(group) + 0.5))
        for group, share in zip(_kinds(run), shares, strict=True)
    ]
    found = by_kind if keep is None else [(list(fields), keep)]
    if not 0 < (kept := sum(count for _, count in found)) < len(fields):
        raise UsageError(f"That keeps {kept} of the model's {len(fields)} fields. Keep at least one, and not all.")
    return found


def losers(order: Sequence[str], groups: Sequence[Quota]) -> list[str]:
    """List the fields that miss their group's quota. `order` has the most important first."""
    return [name for group, count in groups for name in [name for name in order if name in group][count:]]


def fine_tune(request: TrainRequest) -> Run:
    """Train the slimmed model for an epoch at low rates, as the run's own would overfit it, and publish its run.

    That pace is for this pass alone. The new run gets the older one's back, as a warm start takes a run's settings.
    """
    assert request.warm_start
    settings, pace = request.warm_start.record.settings, min(PACE, request.warm_start.best.state.plateau)
    gentle = {key: settings[key] * pace for key in ("learning_rate", "table_learning_rate") if settings[key]}
    gentle |= {
        "epochs": 1,
        "validations_per_epoch": 10,
        "validate_every": None,
        "patience": None,
        "plateau_factor": 1.0,
    }
    with new_folder(request.out, last=RECORD) as staged:
        tuning = replace(request, out=staged, overwrite=False, resumable=False, overrides=gentle | request.overrides)
        run = training.train(tuning).run
        run.record = replace(run.record, settings=asdict(choose_settings(request, None)))
        run.commit()
        if request.overwrite:
            delete(request.out)
    published = Run.open(request.out)
    published.protect_data()
    return published


def _speeds(scorers: Sequence[Scorer], versions: Sequence[Version]) -> list[int]:
    """Time scoring, in rows a second. Models take turns and each has its best time, so other load matters little."""
    batch = sample(parts.of_split(versions, "train"), BATCH_ROWS)
    assert batch is not None
    seconds = [[timeit(partial(scorer.logits, batch), number=1) for scorer in scorers] for _ in range(TIMINGS)]
    return [round(len(batch) / min(own)) for own in zip(*seconds, strict=True)]


def compare(runs: Sequence[Run], versions: Sequence[Version], towers: Towers) -> list[Figures]:
    """Give each run's size, speed, and main task's metrics: on the test split, and as `valid_*` on the valid one."""
    scorers, found = [Scorer.load(run, towers) for run in runs], []
    for scorer, speed in zip(scorers, _speeds(scorers, versions), strict=True):
        arrays = [(spec.rows * spec.dim, spec.dtype) for spec in scorer.model.table_specs]
        arrays += [(math.prod(weight.shape), weight.dtype) for weight in scorer.model.weights]
        count, size = sum(count for count, _ in arrays), sum(count * tf.as_dtype(kind).size for count, kind in arrays)
        found.append(
            Figures(fields=len(scorer.model.fields.names), parameters=count, bytes=size, rows_per_second=speed)
        )
        for split, prefix in (("valid", "valid_"), ("test", "")):
            main = next(iter(scorer.metrics(parts.of_split(versions, split)).values()), Figures())
            found[-1].update({prefix + key: main.get(key) for key in RANKING_METRICS})
    return found
