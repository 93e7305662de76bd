"""Small networks on the generated rows of `rows`."""

from functools import partial

import numpy as np
import tensorflow as tf

from ctrmill.train.data import parts
from ctrmill.train.devices.towers import Towers
from ctrmill.train.engine.network import Network
from ctrmill.train.inference.export import graph
from ctrmill.train.inference.scorer import Scorer
from ctrmill.train.models import registry
from ctrmill.train.runs.run import Run
from tests.support.rows import SCHEMA, assert_same, fields, rows

EVERYTHING = {"batch_norm": True, "hidden_units": [8], "dropout": 0.2}
EVERYTHING |= {"table_l2": 1e-3, "clip_norm": 0.5, "learning_rate": 0.01}


def network(towers, shard=False, ids=80, schema=SCHEMA, **settings):
    checked = registry.check_settings({"architecture": "deepfm", "embedding_dim": 4, "hidden_units": [8]}, settings)
    return Network(partial(registry.build, checked, fields(schema, ids)), Towers(towers), shard=shard)


def traced_step(made):
    """The function of a training step, as `step` traces it. It is neither compiled nor run."""
    return made._trace("train", "train", made.stage(rows(16), True), (None,))


def assert_export_graph_scores_alike(folder, tolerance):
    """Trace the half of an export that depends on the architecture, and compare it with the scorer on stored rows."""
    scorer = Scorer.load(run := Run.open(folder), Towers(1))
    model, own = graph.ModelGraph.as_trained(scorer), run.record.fields
    traced = tf.function(lambda given: model(given), [graph.input_specs(own)], autograph=False)
    batch = next(parts.read(parts.of_split(run.versions(), "train")))
    assert_same(traced(graph.inputs_of(batch, own)), scorer.outputs(scorer.logits(batch)), tolerance)


def scrambled(made):
    """Give every weight random values, and return them."""
    random = np.random.default_rng(0)
    values = {name: random.normal(0, 0.4, weight.shape) for name, weight in made.model.named_weights.items()}
    for name, value in values.items():
        made.assign(f"{name}.weights", np.float32(value))
    for name, table in made.tables.items():
        values[name] = random.normal(0, 0.4, (80, table.spec.dim))
        places = np.arange(table.spec.rows)
        table.write(places, {"weights": np.float32(values[name][table.spec.ids.ids_of(places)])})
    return values
