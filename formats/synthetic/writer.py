"""Generated rows as text files. Rows come in blocks, each drawn from its own seed, so threads change nothing."""

import gzip
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.storage import files
from ctrmill.formats.synthetic import criteo, funnel
from ctrmill.formats.synthetic.fields import Floats, Rows

WORLDS = {"criteo": criteo.WORLD, "funnel": funnel.WORLD}
BLOCK = 16_384
_LOGIT_BINS = 8192  # over [-16, 16). Their ties move an AUC by less than 1e-5


@dataclass(frozen=True)
class WrittenBlock:
    """Rows that have been written, with what `synth` needs to report their click rate and best AUC."""

    rows: int
    content: bytes
    outcomes: Floats  # [label, 0 or 1, bin of the true logit]: rows. Labels after the first count clicked rows alone


@dataclass(frozen=True)
class SyntheticLog:
    """One day's rows. Those of a shorter log are the first rows of a longer one."""

    kind: str  # one of WORLDS
    rows: int
    seed: int = 0
    day: int = 0

    def probabilities(self) -> dict[str, Floats]:
        """Each row's true probability, by label. That of `conversion` is given a click, whether it had one or not."""
        blocks = [self._draw(start).logits for start in range(0, self.rows, BLOCK)]
        return {name: 1 / (1 + np.exp(-np.concatenate([block[name] for block in blocks]))) for name in blocks[0]}

    def write(self, path: str) -> Generator[WrittenBlock]:
        """Yields each block once it is written. The file appears after the last."""
        make = partial(self._block, compress=path.lower().endswith(".gz"))
        with files.atomic_output(path) as stream:
            for block in ordered_map(make, range(0, self.rows, BLOCK), pa.cpu_count()):
                stream.write(block.content)
                yield block

    def _draw(self, start: int) -> Rows:
        whole = WORLDS[self.kind].draw(np.random.default_rng([start // BLOCK, self.day, self.seed]), BLOCK, self.day)
        wanted = self.rows - start
        return Rows(whole.table[:wanted], {name: logits[:wanted] for name, logits in whole.logits.items()})

    def _block(self, start: int, compress: bool) -> WrittenBlock:
        rows = self._draw(start)
        content = to_text(rows.table, "\t", start == 0 and WORLDS[self.kind].header)
        content = gzip.compress(content, 1, mtime=0) if compress else content
        outcomes = [
            count_outcomes(rows.table[name].to_numpy(), logits, rows.table[0].to_numpy() if index else 1.0)
            for index, (name, logits) in enumerate(rows.logits.items())
        ]
        return WrittenBlock(len(rows.table), content, np.stack(outcomes))


def to_text(table: pa.Table, separator: str, header: bool) -> bytes:
    """A table as delimited text with no quotes. Arrow's own header would have them."""
    sink = pa.BufferOutputStream()
    if header:
        sink.write(separator.join(table.column_names).encode() + b"\n")
    options = csv.WriteOptions(include_header=False, batch_size=BLOCK, delimiter=separator, quoting_style="none")
    csv.write_csv(table, sink, options)
    return bytes(sink.getvalue())


def count_outcomes(labels: NDArray[np.int8], logits: Floats, weights: Floats | float = 1.0) -> Floats:
    """Rows by their label, and by the bin of their true logit."""
    counts = np.zeros((2, _LOGIT_BINS))
    bins = np.clip((logits + 16) * (_LOGIT_BINS / 32), 0, _LOGIT_BINS - 1).astype(np.int64)
    np.add.at(counts, (labels, bins), np.asarray(weights, np.float64))
    return counts
