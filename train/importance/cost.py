"""`cost`: gates that each pay by their field's cost, which is the user's figure + 0.01 × dim + 1e-7 × ids.

Ma et al., Towards a Better Tradeoff between Effectiveness and Efficiency in Pre-Ranking, 2021.
"""

import numpy as np

from ctrmill.train.importance.gates import keep_probabilities
from ctrmill.train.importance.ranked_model import RankedModel
from ctrmill.train.report.findings import Method


def score(ranked: RankedModel) -> Method:
    model = ranked.model
    ids = {summary.name: summary.ids for summary in ranked.run.encoding.manifest.fields}

    def cost(name: str) -> float:
        dim = sum(spec.dim for spec in model.table_specs if name in spec.fields) or model.fields.vectors.get(name, 1)
        return ranked.options.costs.get(name, 0.0) + 0.01 * dim + 1e-7 * ids[name]

    costs = np.array([cost(name) for name in ranked.fields])
    meaning = "The learned probability of keeping the field, given its cost."
    return keep_probabilities(ranked, costs / np.median(costs), meaning)
