"""DIN: each list is pooled by how much its items eⱼ have to do with the candidate q, the field whose table it shares.

    u = Σⱼ a(q, eⱼ) eⱼ, where a is a small network
    logit = MLP([numbers, embeddings, u, q ⊙ u]) + w · (q ⊙ u)

As in the paper, the weights a are not normalised unless that is asked for. ReLU stands in for the paper's Dice.
The last term is not in the paper. With w starting at 1, it teaches the embeddings which items are alike from the first
step, where hidden layers alone take many epochs.
Zhou et al., Deep Interest Network for Click-Through Rate Prediction, 2018.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import tensorflow as tf

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.attention import TargetAttention
from ctrmill.train.layers.dense import add_field_weight, layer_name
from ctrmill.train.layers.features import Features
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import DeepSettings, Units


@dataclass(frozen=True, kw_only=True)
class DinSettings(DeepSettings):
    attention_units: Units = (32,)  # the hidden layers of the network that weighs a list's items
    pooling: Literal["attention", "softmax", "mean"] = "attention"  # "mean" is the same model without attention


def candidates(fields: Fields) -> dict[str, str]:
    """Map each list to the single field whose ids it shares: its candidate. Of several, the ids' owner wins."""
    owner = {name: fields.shares.get(name, name) for name in fields.schema.sparse + fields.schema.lists}
    singles = {owner[name]: name for name in reversed(fields.schema.sparse)}
    singles |= {name: name for name in fields.schema.sparse if owner[name] == name}
    return {name: singles[owner[name]] for name in fields.schema.lists if owner[name] in singles}


class Din(Model):
    SETTINGS = DinSettings

    def __init__(self, settings: DinSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        if not (pairs := candidates(fields)):
            raise UsageError(
                "din attends over a list that shares its ids with the candidate's field, and this dataset has none. "
                """In the recipe, add a line such as shares = "item" to the history's [[lists]]."""
            )
        columns, dims = self.add_inputs(), settings.dims(fields)
        # A list whose candidate was slimmed away is averaged, as other lists are.
        self.pairs = {name: candidate for name, candidate in pairs.items() if name in dims and candidate in dims}
        self.order = list(dict.fromkeys(map(str, self.input_layout.columns("vectors"))))
        units, softmax = settings.attention_units, settings.pooling == "softmax"
        self.attention = {
            name: TargetAttention(dims[name], units, softmax, f"attention.{layer_name(name)}")
            for name in self.pairs
            if settings.pooling != "mean"
        }
        products = tuple((name, candidate) for name, candidate in self.pairs.items() for _ in range(dims[name]))
        self.deep = settings.mlp("deep", columns + products)
        self.last = self.logits_layer(self.deep.outputs)
        self.direct = add_field_weight(self, "output.products", [products, self.logits_count], "ones")

    def call(self, features: Features) -> tf.Tensor:
        found = {name: features.embedding(name) for name in self.order if name not in self.attention}
        for name, attend in self.attention.items():
            candidate = found[self.pairs[name]]
            found[name] = features.pool(
                name, partial(attend.__call__, candidate), partial(attend.over_one_list, candidate)
            )
        products = [found[name] * found[candidate] for name, candidate in self.pairs.items()]
        inputs = tf.concat([features.dense, *map(found.get, self.order), *products], 1)
        direct = tf.concat(products, 1) @ self.direct.value if products else 0.0
        return self.last([self.deep([inputs])]) + direct
