"""`weight`: the size of the first layer's weights on a field. It reads no data."""

from ctrmill.train.embeddings.tables import chunks
from ctrmill.train.importance.first_layer import Sizes
from ctrmill.train.importance.subject import Subject
from ctrmill.train.report.findings import Method


def score(subject: Subject) -> Method:
    sizes = Sizes(subject)
    for name in sizes.dense:
        sizes.add_dense(name, subject.stored.array(f"{name}.weights"))
    for spec in sizes.tables:
        for rows in chunks(spec.rows):
            sizes.add_rows(spec.name, rows, subject.stored.current(spec.name, rows)["weights"])
    meaning = "The root mean square of the first layer's weights on the field."
    return Method(meaning=meaning, scores=sizes.root_mean_squares())
