"""`cost`: gates that each pay by their field's cost, which is the user's figure + 0.01 × width + 1e-7 × ids.

Ma et al., Towards a Better Tradeoff between Effectiveness and Efficiency in Pre-Ranking, 2021.
"""

import numpy as np

from ctrmill.train.importance.gates import keep_probabilities
from ctrmill.train.importance.subject import Subject
from ctrmill.train.report.findings import Method


def score(subject: Subject) -> Method:
    model = subject.model
    ids = {summary.name: summary.ids for summary in subject.run.encoding.manifest.fields}

    def cost(name: str) -> float:
        width = sum(spec.width for spec in model.tables if name in model.table_fields[spec.name]) or 1
        return subject.choices.costs.get(name, 0.0) + 0.01 * width + 1e-7 * ids[name]

    costs = np.array([cost(name) for name in subject.fields])
    meaning = "The learned probability of keeping the field, given its cost."
    return keep_probabilities(subject, costs / np.median(costs), meaning)
