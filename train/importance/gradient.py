"""`gradient`: the size of the loss's gradient on the first layer's weights, over batches of held-out rows."""

from ctrmill.formats.core.columns.batch import rebatch
from ctrmill.train.importance.first_layer import Sizes
from ctrmill.train.importance.ranked_model import BATCH_ROWS, RankedModel
from ctrmill.train.report.findings import Method


def score(ranked: RankedModel) -> Method:
    network, sizes = ranked.network, Sizes(ranked)
    count = -(-len(ranked.rows) // BATCH_ROWS)  # batches are of one size, as a small one's gradient is larger
    for batch in rebatch([ranked.rows], -(-len(ranked.rows) // count)):
        dense, tables = network.gradients(network.stage(batch))
        for name in sizes.dense:
            sizes.add_dense(name, dense[name])
        for spec in sizes.tables:
            rows, gradients = tables[spec.name]
            sizes.add_rows(spec, spec.ids.ids_of(rows), gradients)
    meaning = "The root mean square of the gradient on the first layer's weights."
    return Method(meaning=meaning, scores=sizes.root_mean_squares())
