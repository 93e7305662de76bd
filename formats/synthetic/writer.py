"""Writes generated rows as text. Each block of rows is drawn from a seed of its own, so threads change nothing."""

import gzip
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.storage import files
from ctrmill.formats.synthetic import criteo, funnel
from ctrmill.formats.synthetic.fields import DrawnRows, Floats

WORLDS = {"criteo": criteo.WORLD, "funnel": funnel.WORLD}
BLOCK = 16_384

# For each label, some rows' 0s and 1s and their true logits. Labels after the first have only the clicked rows.
Truths = list[tuple[NDArray[np.int8], Floats]]


@dataclass(frozen=True)
class SyntheticLog:
    """One day's generated rows. Those of a shorter log are the first rows of a longer one."""

    kind: str  # one of WORLDS
    rows: int
    seed: int = 0
    day: int = 0

    def write(self, path: str, report: Callable[[Truths], None]) -> None:
        """Write the file, gzipped if it ends in .gz, and `report` each block's truths."""
        make = partial(self._block, compress=path.lower().endswith(".gz"))
        with files.atomic_output(path) as stream:
            for content, truths in ordered_map(make, range(0, self.rows, BLOCK), pa.cpu_count()):
                stream.write(content)
                report(truths)

    def draw(self, start: int) -> DrawnRows:
        """Draw the block that begins at row `start`."""
        whole = WORLDS[self.kind].draw(np.random.default_rng([start // BLOCK, self.day, self.seed]), BLOCK, self.day)
        wanted = self.rows - start
        return DrawnRows(whole.table[:wanted], {name: logits[:wanted] for name, logits in whole.logits.items()})

    def _block(self, start: int, compress: bool) -> tuple[bytes, Truths]:
        rows = self.draw(start)
        content = to_text(rows.table, "\t", start == 0 and WORLDS[self.kind].header)
        first, *later = ((rows.table[name].to_numpy(), logits) for name, logits in rows.logits.items())
        truths = [first, *((labels[first[0] == 1], logits[first[0] == 1]) for labels, logits in later)]
        return gzip.compress(content, 1, mtime=0) if compress else content, truths


def to_text(table: pa.Table, separator: str, header: bool) -> bytes:
    """Format a table as delimited text with no quotes, not even in the header."""
    sink = pa.BufferOutputStream()
    if header:
        sink.write(separator.join(table.column_names).encode() + b"\n")
    options = csv.WriteOptions(include_header=False, batch_size=BLOCK, delimiter=separator, quoting_style="none")
    csv.write_csv(table, sink, options)
    return bytes(sink.getvalue())
