"""`dropout`: gates that all pay the same price for staying open."""

import numpy as np

from ctrmill.train.importance.gates import keep_probabilities
from ctrmill.train.importance.ranked_model import RankedModel
from ctrmill.train.report.findings import Method


def score(ranked: RankedModel) -> Method:
    return keep_probabilities(ranked, np.ones(len(ranked.fields)), "The learned probability of keeping the field.")
