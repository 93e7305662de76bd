"""ESMM: a click head and a conversion head over one table, with p(pay) = p(click) × p(conversion | click).

The losses are on click and on pay, both over all rows, so the conversion head learns for every impression and not for
the clicked ones alone. A row pays if it has both labels: a conversion with no click counts as no conversion.
Ma et al., Entire Space Multi-Task Model, 2018.
"""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from ctrmill.formats.core import terminal
from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.dense import FieldDense
from ctrmill.train.layers.features import Features
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import DeepSettings
from ctrmill.train.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class EsmmSettings(DeepSettings):
    conversion: str | None = None  # the conversion's label; unset: the first that is not the click's `label`


def with_pay(click: tf.Tensor, conversion: tf.Tensor) -> tf.Tensor:
    """Give [B, 3]: both logits, and that of their product. It is −log(e⁻ᵃ + e⁻ᵇ + e⁻ᵃ⁻ᵇ), which cannot round off."""
    pay = -tf.reduce_logsumexp(-tf.stack([click, conversion, click + conversion]), 0)
    return tf.concat([click, conversion, pay], 1)


class Esmm(Model):
    SETTINGS = EsmmSettings

    def __init__(self, settings: EsmmSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        labels, click = fields.labels, self.tasks[0].name
        if click not in labels:
            raise UsageError(
                f"esmm takes two 0/1 labels, and '{click}' is a {self.task_kinds[0].noun}. Use --model mmoe or ple."
            )
        others = [name for name in labels if name != click]
        if not others or settings.conversion not in (None, *others):
            raise UsageError(
                f"esmm needs a conversion label besides the click's '{click}', and the labels are: "
                f"{', '.join(labels)}. List both in the recipe's `labels`, and name it with --set conversion=LABEL."
            )
        both = click, settings.conversion or others[0]
        self.tasks = (Task("ctr", click), Task("cvr", both, weight=0, given=click), Task("pay", both))
        self.click, self.conversion = map(labels.index, both)
        self._rows_read, self._warned = 0, False

        columns = self.add_inputs()
        rates, sparse = fields.label_rates, both[1] in fields.schema.optional  # then mostly clicked rows have it
        rate = min(rates[self.conversion] / (1 if sparse else rates[self.click]), 0.99) if rates else 0.5
        self.heads = []
        for name, prior in (("click", self.prior_logit), ("conversion", math.log(rate / (1 - rate)))):
            hidden = settings.mlp(name, columns)
            self.heads.append((hidden, FieldDense(hidden.outputs, 1, prior, f"{name}.output")))

    def call(self, features: Features) -> tf.Tensor:
        inputs = [features.dense, features.concatenated()]
        return with_pay(*(last([hidden(inputs)]) for hidden, last in self.heads))

    def corrects(self, task: Task) -> bool:
        return self.click == 0

    def sampled_logits(self, logits: tf.Tensor) -> tf.Tensor:
        """Shift the click's logit alone: sampling drops only unclicked rows, so conversion's odds stay."""
        return with_pay(logits[:, :1] + self.fields.sampling_offset, logits[:, 1:2])

    def check_rows(self, batch: Batch) -> None:
        if self._warned:
            return
        self._rows_read += len(batch)
        if strays := np.count_nonzero((batch.labels[:, self.conversion] == 1) & (batch.labels[:, self.click] == 0)):
            self._warned, labels = True, self.fields.labels
            terminal.log.warning(
                f"{strays:,} of the {self._rows_read:,} rows read so far have '{labels[self.conversion]}' without "
                f"'{labels[self.click]}'. All such rows count as no click and no conversion."
            )
