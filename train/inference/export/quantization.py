"""Tables as an export stores them: as they were trained, or in int8 or float16.

An int8 row has a power of two for its scale, which takes one more byte. So a rounded weight is exact in bfloat16 too,
and the run's own tables can hold it while the export is checked against them.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.embeddings.tables import Table, chunks
from ctrmill.train.inference.export.origin import Quantize

_LEAST_POWER = -100
_SCALES = np.ldexp(np.float32(1), np.arange(_LEAST_POWER, 128))


@dataclass(frozen=True)
class ServedTable:
    weights: tf.Variable
    powers: tf.Variable | None = None  # of int8 rows: each one's place in `_SCALES`

    @property
    def variables(self) -> list[tf.Variable]:
        return [each for each in (self.weights, self.powers) if each is not None]

    @property
    def bytes(self) -> int:
        return sum(int(each.shape.num_elements() * each.dtype.size) for each in self.variables)

    def read(self, rows: tf.Tensor) -> tf.Tensor:
        found = tf.cast(tf.gather(self.weights, rows), tf.float32)
        if self.powers is None:
            return found
        return found * tf.expand_dims(tf.gather(_SCALES, tf.cast(tf.gather(self.powers, rows), tf.int32)), -1)


def quantized(table: Table, kind: Quantize) -> ServedTable:
    """Round a table's weights for serving, and write the rounded values back into `table` too."""
    spec = table.spec
    weights, powers = np.empty((spec.rows, spec.dim), kind), np.empty(spec.rows, np.uint8)
    for rows, stored in zip(chunks(spec.rows), table.stream(0, "weights"), strict=True):
        values = stored.astype(np.float32)
        largest = np.abs(values).max(1)
        if kind == "int8":
            powers[rows] = np.searchsorted(_SCALES, largest / 127)
            weights[rows] = np.rint(values / _SCALES[powers[rows], None])
        elif largest.max() > np.finfo(kind).max:
            raise UsageError(f"Table '{spec.name}' holds {largest.max():.3g}, which float16 cannot. Use int8.")
        else:
            weights[rows] = values
    served = ServedTable(tf.Variable(weights, False), tf.Variable(powers, False) if kind == "int8" else None)
    for rows in chunks(spec.rows):
        table.write(rows, {"weights": served.read(tf.constant(rows)).numpy()})
    return served
