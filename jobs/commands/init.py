"""`ctrmill init`."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Unpack

from rich.console import RenderableType
from rich.segment import Segment, Segments

from ctrmill.jobs import reading
from ctrmill.jobs.flags import Flag, Location, each


@dataclass(frozen=True)
class Draft:
    path: str | None
    labels: tuple[str, ...]
    fields: tuple[str, ...]
    keys: tuple[str, ...]
    recipe: str

    def __rich__(self) -> RenderableType:
        return Segments([Segment(self.recipe)])  # never folded, so that it stays TOML


def init(
    logs: reading.Logs,
    *,
    out: Annotated[Location | None, Flag("Also write the recipe to this new file.", "FILE")] = None,
    label: Annotated[Sequence[str], Flag("A column to predict; repeat it for several. Guessed by default.")] = (),
    **flags: Unpack[reading.Flags],
) -> Draft:
    """Draft a recipe from the first rows of the first log, with a comment on each guess."""
    from ctrmill.formats.core import documents, files, terminal
    from ctrmill.formats.core.errors import DataError, UsageError
    from ctrmill.formats.core.find import find_logs
    from ctrmill.formats.features.recipe import Recipe
    from ctrmill.formats.logs.draft import draft
    from ctrmill.formats.logs.log import Reading

    path = None if out is None else files.absolute(out)
    if path and files.exists(path):
        raise UsageError(f"{out} exists, and may hold your edits. Delete it, or choose another --out.")
    found = find_logs(each(logs))
    first = next((log for log in found if files.info(log).size), found[0])
    text = draft(first, Reading(**flags), [label] if isinstance(label, str) else label)
    recipe = documents.check(Recipe, tomllib.loads(text), f"no recipe can be drafted for {first}", DataError)
    if path:
        files.write_bytes(path, text.encode())
        terminal.log.info(f"Wrote {out}. Check it, then give `ctrmill prepare` --recipe {out}.")
    return Draft(path, recipe.labels, recipe.schema.fields, recipe.keys, text)
