"""The kind of task that retrieval models have: to list, among all items, the one that a user takes next.

A model's answer to a case is the rank of the right item in its list, from 1, or infinity if the list lacks it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ctrmill.train.tasks import list_metrics
from ctrmill.train.tasks.figures import Figures, Floats, Metric, TextTable
from ctrmill.train.tasks.measures import Measures, Terms

CUTOFFS = 1, 5, 10, 20, 50, 100
TASK = "next item"
NDCG = replace(list_metrics.NDCG, note="the mean of 1 / log₂(1 + rank), up to rank 10")
HIT_RATE = Metric("hr@10", "HR@10", 1, "the share of users whose next item is in the best 10")
_COLUMNS = {"hr": "HR", "ndcg": "NDCG", "mrr": "MRR", "coverage": "coverage"}
_COUNTS = {
    "no_history": "users have no earlier item that the model knows",
    "new_items": "users take an item that training never saw",
    "repeats": "held-out events repeat one of their user's items, and are not measured",
    "single_events": "users have only one event",
    "ties": "events have the same time as their user's previous one, and keep the logs' order",
}


def gains(ranks: Floats, cutoff: int) -> dict[str, Floats]:
    """Each case's value of the three metrics at a cutoff."""
    hits = 1.0 * (ranks <= cutoff)
    return {f"hr@{cutoff}": hits, f"ndcg@{cutoff}": hits / np.log2(1 + ranks), f"mrr@{cutoff}": hits / ranks}


class NextItem(Measures):
    """Its figures have each metric at all `CUTOFFS`, the same under `popularity`, `items`, and the `_COUNTS`."""

    name, baseline, enough = "next item", "Recommending the commonest items", "two users or more"
    metrics, watched = (NDCG, HIT_RATE, Metric("mrr@10", "MRR@10", 1, "the mean of 1 / rank, up to rank 10")), HIT_RATE

    def terms(self, truths: Floats, logits: Floats) -> Terms:
        return {key: (values, 1) for key, values in gains(logits[:, 0], 10).items()}

    @classmethod
    def remarks(cls, name: str, figures: Figures) -> Iterator[str]:
        if figures.rough:
            yield f"These figures are rough: they rest on {figures.rows} users."

    @classmethod
    def footnotes(cls, name: str, figures: Figures, grouped_by: str | None) -> Iterator[str]:
        items = figures["items"]
        yield f"A row is a user's last held-out event. All {items:,} items are ranked, but for those seen before."
        yield from (f"{figures[key]:,} {text}." for key, text in _COUNTS.items() if figures[key])

    @classmethod
    def tables(cls, name: str, figures: Figures) -> Iterator[TextTable]:
        sides = ("model", figures), ("popularity", figures["popularity"])
        rows = (
            [f"{side} at {k}", *(own[f"{key}@{k}"] for key in _COLUMNS)] for k in CUTOFFS[2::3] for side, own in sides
        )
        yield ["", *_COLUMNS.values()], list(rows)

    @classmethod
    def day_limit(cls, usual: float, drop: float, factor: float) -> tuple[float, str]:
        return usual / factor, "max_rate_change"  # a hit rate may be far below any fixed drop
