"""One retrieval export that is being served, and the worker process that holds it, which runs this module."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.features import cells
from ctrmill.train.inference.export.origin import Exports
from ctrmill.train.inference.serving import worker as workers
from ctrmill.train.inference.serving.model import ExportInWorker, Worker
from ctrmill.train.retrieval import retriever
from ctrmill.train.retrieval.logs import EventReader
from ctrmill.train.runs.run import Run
from ctrmill.train.settings import COVISIT

Request = tuple[pa.Array, Mapping[str, pa.Array], int, bool]  # a history, the user's columns, top, and include_seen
Answer = tuple[list[str], list[float]]  # items and their scores, best first


class ServedRetriever(ExportInWorker):
    FORMAT, MODULE = "retriever", "ctrmill.train.retrieval.serving"

    def __init__(self, exports: Exports, number: int, worker: Worker) -> None:
        super().__init__(exports, number, worker)
        copy, self.inputs = WorkingCopy(exports.at(number)), self.origin.inputs
        # The names of those columns, and of the ones that take a list.
        self.user, self.item, self.time, *self.lists = worker.ask((str(copy.fetch()),))

    def recommend(self, *request: *Request) -> Answer:
        found: Answer = self.worker.ask(request)
        return found


class _LoadedRetriever:
    def __init__(self, folder: str) -> None:
        self._reader, self._model = EventReader(run := Run.open(folder)), retriever.load(run)
        self._model.use_index(self._reader.made_up(self._model.catalogue, retriever.SAMPLE_USERS))
        for items in (0, 1, 1):
            self.answer((self._model.catalogue.items[:items], {}, 10, False))

    def description(self) -> tuple[str, ...]:
        schema = self._reader.recipe.schema
        return *schema.keys[:3], *schema.lists, *schema.vector_names

    def answer(self, request: Request) -> Answer:
        history, user, top, include_seen = request
        catalogue = self._model.catalogue
        items = catalogue.numbers(cells.cleaned(cells.trimmed(cells.text(history)), (), cells.Respeller()))
        histories = self._reader.histories(items[items >= 0], np.array([0, np.count_nonzero(items >= 0)]), user)
        best = self._model.best(histories, top, include_seen)
        return catalogue.items.take(best.items[best.items >= 0]).to_pylist(), best.scores[best.items >= 0].tolist()

    def count(self) -> None:
        """It counts no values."""


if __name__ == "__main__":
    workers.work(_LoadedRetriever, lambda folder: Run.open(folder).architecture != COVISIT)
