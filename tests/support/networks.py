"""Small networks on the generated rows of `rows`."""

from functools import partial

from ctrmill.train.devices.towers import Towers
from ctrmill.train.engine.network import Network
from ctrmill.train.models import registry
from tests.support.rows import SCHEMA, fields

EVERYTHING = {"batch_norm": True, "hidden_units": [8], "dropout": 0.2}
EVERYTHING |= {"table_l2": 1e-3, "clip_norm": 0.5, "learning_rate": 0.01}


def network(towers, shard=False, ids=80, schema=SCHEMA, **settings):
    checked = registry.check_settings({"architecture": "deepfm", "embedding_dim": 4, "hidden_units": [8]}, settings)
    return Network(partial(registry.build, checked, fields(schema, ids)), Towers(towers), shard=shard)
