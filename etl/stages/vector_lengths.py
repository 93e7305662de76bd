"""Finds the length of the vectors whose recipe states none, from the first rows that have one."""

from collections.abc import Sequence

import numpy as np

from ctrmill.etl.stages.scan import ScannedLog
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.groups import MAX_VECTOR
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying.blocks import read_blocks


def measure(logs: Sequence[ScannedLog], recipe: Recipe) -> dict[str, int]:
    """Each vector's length: as stated, or else the commonest in the first block that has the vector."""
    lengths, fix = dict(recipe.schema.vectors), "Check the logs, or state its `length`"
    blocks = (block for log in logs for piece in log.pieces for block in read_blocks(piece, recipe))
    while unknown := [name for name, length in lengths.items() if not length]:
        if (block := next(blocks, None)) is None:
            raise DataError(f"No good row has the vector '{unknown[0]}'. {fix}.")
        for bad in block.rejected[:1].to_pylist():
            fix = "Mend the bad rows, such as {file}, line {line}: {reason}".format_map(bad)
        for name in unknown:
            found = np.asarray(block.table[f"vector:{name}"].value_lengths())
            lengths[name] = int(np.bincount(found[found > 0], minlength=1).argmax())
            if lengths[name] > MAX_VECTOR:
                raise DataError(f"'{name}' holds {lengths[name]:,} numbers, and a vector may hold {MAX_VECTOR:,}.")
    return lengths
