"""`weight`: the size of the first layer's weights on a field. It reads no data."""

from ctrmill.train.embeddings.tables import chunks
from ctrmill.train.importance.first_layer import Sizes
from ctrmill.train.importance.ranked_model import RankedModel
from ctrmill.train.report.findings import Method


def score(ranked: RankedModel) -> Method:
    sizes = Sizes(ranked)
    for name in sizes.dense:
        sizes.add_dense(name, ranked.stored.array(f"{name}.weights"))
    for spec in sizes.tables:
        for ids in map(spec.ids.ids_of, chunks(spec.rows)):
            sizes.add_rows(spec, ids, ranked.stored.current(spec.name, ids)["weights"])
    meaning = "The root mean square of the first layer's weights on the field."
    return Method(meaning=meaning, scores=sizes.root_mean_squares())
