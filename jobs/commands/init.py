"""`ctrmill init`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Unpack

from rich.console import RenderableType
from rich.segment import Segment, Segments

from ctrmill.formats.features.recipe import RecipeText
from ctrmill.jobs import reading
from ctrmill.jobs.flags import Flag, Location, OverwriteFile, each

Label = Annotated[Sequence[str], Flag("A column to predict; repeat it for several. Guessed by default.", "COLUMN")]
Target = Annotated[Sequence[str], Flag("A column of real numbers to predict. May be repeated.", "COLUMN")]


@dataclass(frozen=True)
class Draft(RecipeText):
    path: str | None
    labels: tuple[str, ...]
    fields: tuple[str, ...]
    keys: tuple[str, ...]
    targets: tuple[str, ...]
    notes: tuple[str, ...]  # on the columns that are left out, and why

    def __rich__(self) -> RenderableType:
        return Segments([Segment(self.recipe)])  # never folded, so that it stays TOML


def init(
    logs: reading.Logs,
    *,
    out: Annotated[Location | None, Flag("Also write the recipe to this file.", "FILE")] = None,
    label: Label = (),
    target: Target = (),
    overwrite: OverwriteFile = False,
    **flags: Unpack[reading.Flags],
) -> Draft:
    """Draft a recipe from the first rows of a few of the logs, with a comment on each guess.
    \f
    In Python, `logs` may be a pandas, Polars, Arrow or Spark frame, and the result may be given as a `recipe`.
    """
    from ctrmill.formats.core import terminal
    from ctrmill.formats.core.storage import files, outputs
    from ctrmill.formats.logs.draft.writing import draft
    from ctrmill.formats.logs.opening import frames
    from ctrmill.formats.logs.opening.log import Reading

    path = None if out is None else files.absolute(out)
    if path:
        outputs.require_new_file(path, overwrite)
    found = draft(frames.paths_or_frame(logs), Reading(**flags), each(label), each(target))
    if path:
        files.write_bytes(path, found.recipe.encode())
        terminal.log.info(f"Wrote {out}. Check it, then give `ctrmill prepare` --recipe {out}.")
    own = found.checked
    return Draft(found.recipe, path, own.labels, own.schema.fields, own.keys, own.targets, tuple(found.notes))
