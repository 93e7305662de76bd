"""ESMM: a click head and a conversion head over one table, with p(pay) = p(click) × p(conversion | click).

The losses are on click and on pay, both over all rows, so the conversion head learns for every impression and not for
the clicked ones alone. A row pays if it has both labels: a conversion with no click counts as no conversion.
Ma et al., Entire Space Multi-Task Model, 2018.
"""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ctrmill.formats.core import terminal
from ctrmill.formats.core.batch import Batch
from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.shape import Shape
from ctrmill.train.models.base import Mode, Tensors
from ctrmill.train.models.click import ClickModel
from ctrmill.train.models.layers import DeepSettings, Hidden, Linear


@dataclass(frozen=True, kw_only=True)
class EsmmSettings(DeepSettings):
    conversion: str | None = None  # its label; unset: the first that is not the click's `label`


def pay_logit(click: tf.Tensor, conversion: tf.Tensor) -> tf.Tensor:
    """logit(σ(a) σ(b)) = −log(e⁻ᵃ + e⁻ᵇ + e⁻ᵃ⁻ᵇ), which never forms a probability that could round to 0 or 1."""
    return -tf.reduce_logsumexp(-tf.stack([click, conversion, click + conversion]), 0)


class Esmm(ClickModel):
    SETTINGS = EsmmSettings
    settings: EsmmSettings

    def __init__(self, settings: EsmmSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        labels = shape.schema.labels
        others = [name for name in labels if name != labels[self.label]]
        if not others or settings.conversion not in (None, *others):
            raise UsageError(
                f"esmm needs a conversion label besides the click's '{labels[self.label]}', and the labels are: "
                f"{', '.join(labels)}. List both in the recipe's `labels`, and name it with --set conversion=LABEL."
            )
        self.conversion = labels.index(settings.conversion or others[0])
        self.tasks = ("ctr", "cvr", "pay")
        self._rows_read, self._warned = 0, False

        self.table("vectors", settings.width, settings.spread)
        columns = self.flat_owners("vectors", settings.width)
        rates = shape.label_rates
        rate = min(rates[self.conversion] / rates[self.label], 0.99) if rates else 0.5
        self.heads = []
        for name, prior in (("click", self.prior), ("conversion", math.log(rate / (1 - rate)))):
            hidden = Hidden(self, name, columns, settings)
            self.heads.append((hidden, Linear(self, f"{name}.output", hidden.outputs, 1, prior)))

    def examples(self, window: Batch, random: np.random.Generator) -> Batch:
        self._rows_read += len(window)
        strays = np.count_nonzero(window.labels[:, self.conversion] > window.labels[:, self.label])
        if strays and not self._warned:
            self._warned = True
            labels = self.shape.schema.labels
            terminal.log.warning(
                f"{strays:,} of the {self._rows_read:,} rows read so far have '{labels[self.conversion]}' without "
                f"'{labels[self.label]}'. All such rows count as no click and no conversion."
            )
        return window

    def call(self, inputs: Tensors, mode: Mode) -> tf.Tensor:
        values = self.flat(inputs, "vectors", self.settings.width)
        click, conversion = (last(hidden(values, mode)) for hidden, last in self.heads)
        return mode.note("logits", tf.concat([click, conversion, pay_logit(click, conversion)], 1))

    def losses(self, inputs: Tensors, logits: tf.Tensor) -> tf.Tensor:
        # Sampling drops only unclicked rows, so it changes the odds of a click, and not those of converting after one.
        pay = pay_logit(logits[:, 0] + self.shape.sampling_offset, logits[:, 1])
        paid = inputs["labels"][:, self.label] * inputs["labels"][:, self.conversion]
        return super().losses(inputs, logits) + tf.math.softplus(pay) - paid * pay

    def targets(self, labels: NDArray[np.int32]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        clicked, every = labels[:, self.label], np.ones(len(labels), bool)
        paid = clicked * labels[:, self.conversion]
        return np.stack([clicked, paid, paid], 1), np.stack([every, clicked > 0, every], 1)
