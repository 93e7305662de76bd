"""Opens raw logs for a trained run, as its training logs were read. It loads no TensorFlow."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying import saved_flags
from ctrmill.formats.logs.applying.inspection import inspect
from ctrmill.formats.logs.opening.frames import PathsOrFrame
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.logs.source import find_files
from ctrmill.formats.store.manifest import SPLITS
from ctrmill.formats.store.versions import MANIFEST, VOCABULARY
from ctrmill.train.runs.run import Run


def open_for(
    run: Run, given: PathsOrFrame, recipe: Recipe, reading: Reading, keys: Sequence[str] = (), flag: str = "The column"
) -> list[Log]:
    """Open raw logs with the reading flags that the run was trained with. Blocks carry the `keys` as text."""
    found = find_files(given, reading)
    for folder in dict.fromkeys(posixpath.dirname(path) for path in found if isinstance(path, str)):
        version, split = posixpath.split(folder)
        if split in SPLITS and all(files.exists(files.join(version, name)) for name in (MANIFEST, VOCABULARY)):
            raise UsageError(
                f"{folder} is a split of a dataset version, whose rows hold ids and not raw values. Give raw logs, or "
                f"give {version} with --split {split} to `ctrmill evaluate` or `compare`."
            )
    # A log with a column that the recipe does not place has another layout, which its header or --columns gives.
    strays = [key for key in keys if recipe.columns and key not in recipe.columns]
    try:
        recipe = replace(recipe, keys=tuple(keys), columns=() if strays else recipe.columns)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}.") from None
    try:
        return inspect(found, recipe, saved_flags.inherit(found, recipe, reading, run.encoding.manifest.settings))
    except DataError as error:
        cause = f"{flag} '{strays[0]}' is not in the recipe's columns, so the logs must name it. " if strays else ""
        raise DataError(f"{cause}{error}") from None
