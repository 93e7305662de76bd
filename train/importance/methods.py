"""Ranks a run's fields. A new method is a function in `METHODS`, which scores the fields that matter more higher."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.store import leases
from ctrmill.formats.store.versions import Version
from ctrmill.train import report
from ctrmill.train.devices.towers import Towers
from ctrmill.train.importance import first_layer, gates, permutation
from ctrmill.train.importance.ranked_model import RankedModel, RankOptions
from ctrmill.train.models import registry
from ctrmill.train.report.findings import Agreement, Method, Ranking
from ctrmill.train.runs.run import Run
from ctrmill.train.tasks.correlation import spearman

METHODS: dict[str, Callable[[RankedModel], Method]] = {
    "dropout": gates.by_dropout,
    "cost": gates.by_cost,
    "permutation": permutation.by_permutation,
    "weight": first_layer.by_weight,
    "gradient": first_layer.by_gradient,
}
# These measure the loss, so they suit any model. The others read a built-in model's first layer, and rank noise high.
DEFAULT_METHODS = "dropout", "cost", "permutation"
REPORT_ROWS = 10_000


def _check(run: Run, version: Version, names: Sequence[str], options: RankOptions) -> None:
    run.require("click")
    run.require_labels(version)
    if unknown := [name for name in names if name not in METHODS]:
        raise UsageError(f"There is no method '{unknown[0]}'. The methods are: {', '.join(METHODS)}.")
    if unfit := [name for name in names if name not in DEFAULT_METHODS and run.architecture not in registry.BUILT_IN]:
        raise UsageError(
            f"The method '{unfit[0]}' must know a model's layers, so it ranks only ctrmill's own models. "
            f"For this one, use {', '.join(DEFAULT_METHODS)}."
        )
    fields = run.record.fields.names
    if unknown := [name for name in options.costs if name not in fields]:
        raise UsageError(f"--cost names '{unknown[0]}', and the model's fields are: {', '.join(fields)}.")
    if options.costs and "cost" not in names:
        raise UsageError("Only the method `cost` uses --cost. Add --method cost.")
    if (options.joint or options.penalty) and not {"dropout", "cost"} & set(names):
        raise UsageError("Only the methods `dropout` and `cost` use --joint and --penalty. Add one of them.")


def correlation(first: Method, second: Method) -> float | None:
    return spearman(list(first.scores.values()), [second.scores[name] for name in first.scores])


def _scored(name: str, ranked: RankedModel) -> Method:
    terminal.log.info("Ranking by %s.", name)
    method = METHODS[name](ranked)
    if not np.isfinite(list(method.scores.values())).all():
        raise DataError(
            f"The model overflows on the {ranked.split} rows, so {name} has no scores. Look for huge numbers."
        )
    scores = dict(sorted(method.scores.items(), key=lambda item: -item[1]))
    return replace(method, scores=scores, meaning=f"{method.meaning} Higher matters more.")


def rank(run: Run, versions: Sequence[Version], names: Sequence[str], options: RankOptions, towers: Towers) -> Ranking:
    """Run the methods in `names`. The result also has the stored ones that were run before on the same rows."""
    _check(run, versions[-1], names, options)
    with leases.in_use(*(version.path for version in versions)), towers.failures():
        ranked = RankedModel(run, versions, towers, options)
        if run.best.probe:
            _ = ranked.scorer  # loading it checks that a user's code is still what it was
        methods = {name: _scored(name, ranked) for name in names}
    ids, split, rows = tuple(version.manifest.id for version in versions), ranked.split, len(ranked.rows)
    if (earlier := report.ranking(run)) and (earlier.versions, earlier.split, earlier.rows) == (ids, split, rows):
        methods = earlier.methods | methods
    agreement = tuple(
        Agreement(first, second, correlation(methods[first], methods[second]))
        for first, second in itertools.combinations(methods, 2)
    )
    return Ranking(step=run.best.state.step, versions=ids, split=split, rows=rows, methods=methods, agreement=agreement)


def for_report(run: Run, towers: Towers) -> tuple[Ranking, ...]:
    """Make a quick ranking on the validation rows, so that the report can show a leak. A stored one is kept instead."""
    try:
        versions = run.versions()
        if report.ranking(run) or not any(version.manifest.splits["valid"].rows for version in versions):
            return ()
        return (rank(run, versions, ["permutation"], RankOptions(rows=REPORT_ROWS), towers),)
    except DataError:  # such as rows of one class. The evaluation stands without it
        return ()


def order(run: Run, versions: Sequence[Version], name: str, towers: Towers, *, named: bool) -> list[str]:
    """List the fields by one method, the most important first. If the run has no such ranking, one is made and stored.

    If the user `named` the versions, a ranking that was made on others will not do.
    """
    _check(run, versions[-1], [name], RankOptions())
    ranking = report.ranking(run)
    ids = tuple(version.manifest.id for version in versions)
    if ranking is None or name not in ranking.methods or (named and ranking.versions != ids):
        report.add(run, ranking := rank(run, versions, [name], RankOptions(), towers))
    else:
        terminal.log.info("Going by the run's stored ranking, made on %s rows.", f"{ranking.rows:,} {ranking.split}")
    return list(ranking.methods[name].scores)
