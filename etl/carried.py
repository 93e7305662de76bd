"""Opens, on the driver, the rows that earlier versions have held out and kept (--carry): see `stages.held_out`."""

from collections.abc import Iterator, Sequence

import pyarrow.parquet as pq

from ctrmill.formats.core.storage import files
from ctrmill.formats.core.terminal import log
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying.inspection import check_logs
from ctrmill.formats.logs.opening.log import Log, Reading
from ctrmill.formats.store.versions import Version


def open_held_out(versions: Sequence[Version], recipe: Recipe) -> Iterator[Log]:
    """Open these versions' held-out rows as logs. A version that lacks a column is skipped, with a warning."""
    for version in versions:
        paths = [part.check(version.path) for part in version.manifest.held_out]
        for path in paths[:1]:
            with files.open_input(path) as file:
                lacking = set(recipe.inputs) - set(pq.read_schema(file).names)
            if lacking:
                log.warning(f"The rows that {version.path} held out have no '{min(lacking)}', and are not trained on.")
            else:
                reading = Reading(decimal=version.manifest.settings["reading"]["decimal"])
                yield from check_logs(paths, recipe, reading)[0]
