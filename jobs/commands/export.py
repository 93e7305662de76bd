"""`ctrmill export`."""

from dataclasses import dataclass
from typing import Annotated

from rich.console import Group

from ctrmill.formats.core import terminal
from ctrmill.jobs.flags import Flag, Location, Plugin, RunFolder
from ctrmill.jobs.starting import start
from ctrmill.train.runs.run import Run
from ctrmill.train.vectors.exported import ExportedVectors


@dataclass(frozen=True)
class Exported:
    path: str
    version: int
    inputs: dict[str, str]  # by column of the logs: its name in `serving_default`
    raw_rows: int  # that it was checked on
    stored_rows: int
    difference: float  # the largest from a score of `predict`

    def __rich__(self) -> Group:
        summary = terminal.plain(
            f"Exported {self.path}, with {len(self.inputs):,} inputs. On {self.raw_rows:,} raw and "
            f"{self.stored_rows:,} stored rows, its scores are within {self.difference:.1e} of those of `predict`."
        )
        renamed = [(column, name) for column, name in self.inputs.items() if column != name]
        return Group(summary, terminal.table(("column", "input"), renamed)) if renamed else Group(summary)


def export(
    run: RunFolder,
    *,
    out: Annotated[Location, Flag("The model's folder. Each export adds the next numbered folder to it.", "DIR")],
    plugin: Plugin = (),
) -> Exported | ExportedVectors:
    """Write a SavedModel that takes raw values, and needs only TensorFlow.

    For a word2vec run, write its vectors to DIR itself, in the word2vec formats and for the embedding projector.
    """
    opened = Run.open(run)
    start(plugin)
    if opened.record.settings["architecture"] == "word2vec":
        from ctrmill.train.vectors import export as vectors

        return vectors.export(opened, out)
    from ctrmill.train.inference.export import export as serving

    folder, origin = serving.export(opened, out)
    return Exported(folder, int(folder.rpartition("/")[2]), origin.inputs, **vars(origin.checked))
