"""`gradient`: the size of the loss's gradient on the first layer's weights, over batches of held-out rows."""

import numpy as np

from ctrmill.formats.records.parts import rebatch
from ctrmill.train.embeddings.slicing import lookup_key
from ctrmill.train.importance.first_layer import Sizes
from ctrmill.train.importance.subject import BATCH_ROWS, Subject
from ctrmill.train.report.findings import Method


def score(subject: Subject) -> Method:
    network, sizes = subject.network, Sizes(subject)
    count = -(-len(subject.rows) // BATCH_ROWS)  # batches are of one size, as a small one's gradient is larger
    for batch in rebatch([subject.rows], -(-len(subject.rows) // count)):
        sliced = network.slice(batch)
        gradients = network.gradients(sliced)
        for name in sizes.dense:
            sizes.add_dense(name, gradients[name])
        for spec in sizes.tables:
            rows = [sliced.towers[rank][lookup_key(spec)] * network.shards + rank for rank in range(network.shards)]
            sizes.add_rows(spec.name, np.concatenate(rows), gradients[spec.name])
    meaning = "The root mean square of the gradient on the first layer's weights."
    return Method(meaning=meaning, scores=sizes.root_mean_squares())
