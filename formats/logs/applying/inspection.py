"""Opens logs for a recipe: asks the source for the columns that it reads, and checks their first rows against it."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.features import cells
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs import source
from ctrmill.formats.logs.applying import checks
from ctrmill.formats.logs.detecting.matching import WantedColumns
from ctrmill.formats.logs.opening.frames import PathsOrFrame
from ctrmill.formats.logs.opening.log import Log, Reading


def open_logs(logs: PathsOrFrame, recipe: Recipe, reading: Reading | None = None) -> list[Log]:
    """Find the logs, drop repeated ones, and check each against the recipe. Each warning is given once."""
    reading = reading or Reading()
    return inspect(source.find_files(logs, reading, sidecars=recipe.plain_text), recipe, reading)


def inspect(found: source.Inputs, recipe: Recipe, reading: Reading) -> list[Log]:
    """`open_logs`, for logs that have been found already."""
    return inspect_groups([found], recipe, reading)[0]


def inspect_groups(
    groups: Sequence[source.Inputs], recipe: Recipe, reading: Reading, fitted: bool = True
) -> list[list[Log]]:
    """`inspect`, for several groups of logs. A log that is in more than one stays in the last.

    Pass `fitted=False` for a recipe that no version has yet: more is then refused, as the user can still mend it.
    """
    checked = [check_logs(found, recipe, reading, fitted) for found in groups]
    for topic, warning in (each for _, warnings in checked for each in warnings.items()):
        terminal.log.warning(warning, extra={"topic": topic})
    return source.each_once([logs for logs, _ in checked])


def check_logs(
    found: source.Inputs, recipe: Recipe, reading: Reading, fitted: bool = True
) -> tuple[list[Log], dict[str, str]]:
    """Open and check each log. Returns the logs, and the warnings by topic, which it does not print."""
    read = recipe.unlabelled() if reading.unlabelled else recipe
    wanted = WantedColumns(
        read.inputs,
        recipe.columns,
        outcomes=(*recipe.outcomes, *([recipe.weight] if recipe.weight else [])),
        labels={name: partial(_not_labels, recipe, name) for name in recipe.labels},
        numbers=read.quantities,
        times=[recipe.time] if recipe.time and not recipe.time_format(recipe.time).format else [],
        plain_text=recipe.plain_text,
    )
    checker = checks.LogChecker(read, fitted)
    return [checker.check(each) for each in source.open_each(found, wanted, reading)], checker.warnings


def _not_labels(recipe: Recipe, name: str, column: cells.Column) -> NDArray[np.bool_]:
    return recipe.read_label(name, column)[1]
