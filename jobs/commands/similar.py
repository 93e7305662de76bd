"""`ctrmill similar`."""

import difflib
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.jobs.flags import Flag, Lines, RunFolder, Shown
from ctrmill.jobs.starting import start
from ctrmill.train.runs.run import Run

_SUGGESTED_FROM = 50_000  # the commonest values


@dataclass(frozen=True)
class Neighbour:
    token: str
    cosine: float
    count: int


@dataclass(frozen=True)
class Similar(Shown):
    token: str
    neighbours: tuple[Neighbour, ...]  # the nearest first

    def lines(self) -> Lines:
        rows = [(each.token, each.cosine, each.count) for each in self.neighbours]
        yield terminal.table((f"near {self.token}", "cosine", "count"), rows)


def similar(
    run: RunFolder,
    token: Annotated[str, Flag("A word or an item, as the logs spell it.")],
    *,
    top: Annotated[int, Flag("How many to list.", "N")] = 10,
) -> Similar:
    """List the words or items whose word2vec vectors are nearest to that of a given one."""
    if top < 1:
        raise UsageError(f"--top must be 1 or more, not {top}.")
    opened, token = Run.open(run), str(token)
    start()
    from ctrmill.train.vectors.trained import WordVectors

    vectors = WordVectors(opened)
    (place,) = vectors.places([token])
    if place < 0:
        near = difflib.get_close_matches(token, vectors.values[:_SUGGESTED_FROM].to_pylist(), n=1)
        raise UsageError(
            f"{token!r:.60} has no vector in {opened.folder}: the logs lack it, or it is too rare to have an id."
            + (f" Did you mean {near[0]!r:.60}?" if near else "")
        )
    cosines = vectors.cosines(place)
    order = np.argsort(-cosines, kind="stable")
    nearest = order[order != place][:top]
    found = (Neighbour(vectors.values[at].as_py(), float(cosines[at]), int(vectors.counts[at])) for at in nearest)
    return Similar(token, tuple(found))
