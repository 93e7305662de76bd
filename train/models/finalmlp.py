"""FinalMLP: two streams of hidden layers, each over its own gated view of the inputs e, and fused bilinearly.

    gₛ = 2 σ(MLP(context fields of stream s))        oₛ = MLPₛ(gₛ ⊙ e)        logit = b + w₁·o₁ + w₂·o₂ + Σₕ o₁ₕᵀ Wₕ o₂ₕ

The context fields have embeddings of their own. A gate that has none is one learned vector.
Mao et al., FinalMLP: An Enhanced Two-Stream MLP Model for CTR Prediction, 2023.
"""

from dataclasses import dataclass

import tensorflow as tf

from ctrmill.formats.core.errors import UsageError
from ctrmill.train.data.fields import Fields
from ctrmill.train.layers.dense import FieldDense
from ctrmill.train.layers.features import Features
from ctrmill.train.layers.interaction import BilinearFusion
from ctrmill.train.models.click import Model
from ctrmill.train.models.settings import DeepSettings, Layers, OptionalUnits, Units


@dataclass(frozen=True, kw_only=True)
class FinalMlpSettings(DeepSettings):
    second_hidden_units: Units = (400,)  # the second stream; `hidden_units` are the first
    first_gate_fields: tuple[str, ...] = ()  # what the first stream's gate reads, such as the user's fields
    second_gate_fields: tuple[str, ...] = ()  # and the second's, such as the item's. With none, it is learned
    gate_units: OptionalUnits = (64,)  # a gate's hidden layers
    fusion_heads: Layers = 1  # the pieces that are fused apart; it divides both streams' last sizes

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.hidden_units[-1], self.second_hidden_units[-1]
        divides = not any(size % self.fusion_heads for size in sizes)
        self.require(divides, "fusion_heads", f"a divisor of both streams' last sizes, {sizes[0]} and {sizes[1]}")


class FinalMlp(Model):
    SETTINGS = FinalMlpSettings

    def __init__(self, settings: FinalMlpSettings, fields: Fields) -> None:
        super().__init__(settings, fields)
        columns, contexts = self.add_inputs(), {*settings.first_gate_fields, *settings.second_gate_fields}
        if strays := sorted(contexts - set(fields.schema.fields)):
            raise UsageError(f"A gate names '{strays[0]}'. The fields are: {', '.join(fields.schema.fields)}.")
        self.add_table("context", fields=[name for name in fields.embedded if name in contexts], project=False)
        self.streams = []
        for stream, context, units in (
            ("first", settings.first_gate_fields, None),
            ("second", settings.second_gate_fields, settings.second_hidden_units),
        ):
            inputs = tuple(owner for name in context for owner in columns if owner == name)
            hidden = settings.plain_mlp(f"{stream}.gate", inputs, settings.gate_units if context else ())
            gate = FieldDense(hidden.outputs, columns, name=f"{stream}.gate.output")
            self.streams.append((fields.kept(context), hidden, gate, settings.mlp(stream, columns, units)))
        first, second = (deep.outputs for *_, deep in self.streams)
        self.fusion = BilinearFusion(len(first), len(second), settings.fusion_heads, self.logits_count)
        self.last = self.logits_layer(first + second)

    def call(self, features: Features) -> tf.Tensor:
        inputs, outputs = tf.concat([features.dense, features.concatenated()], 1), []
        for context, hidden, gate, deep in self.streams:
            pieces = []
            for name in context:
                pieces += [] if name in self.fields.categorical else [features[name]]
                pieces += [features.embedding(name, "context")] if name in self.fields.embedded else []
            outputs.append(deep([inputs * (2 * tf.sigmoid(gate([hidden(pieces or [inputs[:, :0]])])))]))
        return self.last(outputs) + self.fusion(*outputs)
