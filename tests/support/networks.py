"""Small networks on the generated rows of `rows`."""

from functools import partial

import numpy as np

from ctrmill.train.devices.towers import Towers
from ctrmill.train.engine.network import Network
from ctrmill.train.models import registry
from tests.support.rows import SCHEMA, fields

EVERYTHING = {"batch_norm": True, "hidden_units": [8], "dropout": 0.2}
EVERYTHING |= {"table_l2": 1e-3, "clip_norm": 0.5, "learning_rate": 0.01}


def network(towers, shard=False, ids=80, schema=SCHEMA, **settings):
    checked = registry.check_settings({"architecture": "deepfm", "embedding_dim": 4, "hidden_units": [8]}, settings)
    return Network(partial(registry.build, checked, fields(schema, ids)), Towers(towers), shard=shard)


def scrambled(made):
    """Give every weight random values, and return them."""
    random = np.random.default_rng(0)
    values = {name: random.normal(0, 0.4, weight.shape) for name, weight in made.model.named_weights.items()}
    for name, value in values.items():
        made.assign(f"{name}.weights", np.float32(value))
    for name, table in made.tables.items():
        values[name] = random.normal(0, 0.4, (80, table.spec.dim))
        rows = np.arange(table.spec.rows)
        table.write(rows, {"weights": np.float32(values[name][table.spec.ids.ids_of(rows)])})
    return values
