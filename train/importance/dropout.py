"""`dropout`: gates that all pay the same price for staying open."""

import numpy as np

from ctrmill.train.importance.gates import keep_probabilities
from ctrmill.train.importance.subject import Subject
from ctrmill.train.report.findings import Method


def score(subject: Subject) -> Method:
    return keep_probabilities(subject, np.ones(len(subject.fields)), "The learned probability of keeping the field.")
