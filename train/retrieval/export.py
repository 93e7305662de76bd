"""Publishes a retrieval run for `serve --retrieve`. The export is itself a run, with no state of its optimiser.

So the server computes what `evaluate` and `recommend` do, by the same code. A neural model's export also has
vectors.parquet, for an index of the user's own.
"""

from dataclasses import replace

import numpy as np

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.core.storage.folders import WorkingCopy
from ctrmill.formats.core.storage.publisher import new_folder
from ctrmill.train.inference.export.origin import Checked, Exports, Origin
from ctrmill.train.retrieval import retriever
from ctrmill.train.retrieval.logs import EventReader
from ctrmill.train.runs.run import RECORD, Run

CHECKED_USERS = 200


def export(run: Run, out: files.Location) -> tuple[str, Origin]:
    """Save the run's best model, check it against the run, and publish it under `out`. Gives its folder and record."""
    folder = Exports(files.absolute(out)).next_folder("retriever")
    reader, model = EventReader(run), retriever.load(run)
    with new_folder(folder, last=RECORD) as staged:
        copy = Run(WorkingCopy(staged), replace(run.record, last=None, best=None, scheduled=None))
        copy.create(run.encoding)
        retriever.write_table(copy, retriever.CATALOGUE, model.catalogue.table)
        copy.record = replace(copy.record, last=model.save(copy, run.best))
        copy.commit()
        users = reader.made_up(model.catalogue, CHECKED_USERS)
        before, after = (each.best(users, 10).scores for each in (model, retriever.load(copy)))
        if not np.allclose(before, after, 1e-4, 1e-4):
            raise DataError(f"The export of {run.folder} gives other scores than the run, so nothing was published.")
        checked = Checked(len(users), 0, float(np.abs(np.nan_to_num(before) - np.nan_to_num(after)).max()))
        return folder, Origin.write(staged, run, "retriever", {name: name for name in reader.user_columns}, checked)
