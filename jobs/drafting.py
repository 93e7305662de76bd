"""Chooses the recipe of `ctrmill run` when none is given: an earlier draft, Criteo's, or a new draft."""

from collections.abc import Sequence
from typing import Any

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.recipe import Recipe, RecipeSource, load_recipe
from ctrmill.formats.logs import source
from ctrmill.formats.logs.applying.saved_flags import can_read
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.draft.writing import Drafted, draft
from ctrmill.formats.logs.opening import frames
from ctrmill.formats.logs.opening.log import Reading

CRITEO = "criteo"


def _predicts(recipe: Recipe, names: Sequence[str]) -> bool:
    """Whether the recipe predicts just these columns. Naming none agrees with any recipe."""
    return not names or set(map(name_key, names)) == set(map(name_key, recipe.outcomes))


def choose(logs: Any, path: str, reading: Reading, labels: Sequence[str], targets: Sequence[str]) -> RecipeSource:
    """Give `path` if a recipe is there, as the user may have edited it; or else Criteo's preset, or a new draft."""
    given, named, criteo = frames.paths_or_frame(logs), (*labels, *targets), load_recipe(CRITEO)
    if files.exists(path):
        if not _predicts(earlier := load_recipe(path), named):
            raise UsageError(f"{path} predicts {', '.join(earlier.outcomes)}. Edit it, or delete it for a new draft.")
        terminal.log.info(f"Using {path}. Delete it for a new draft.")
        return path
    if _predicts(criteo, named) and can_read(source.find_files(given, reading)[:1], criteo, reading):
        return CRITEO
    drafted = draft(given, reading, labels, targets)
    if drafted.like_criteo and not named:  # so its own error names the flag that these logs need
        return CRITEO
    if drafted.other_labels:
        names = ", ".join((*drafted.checked.labels, *drafted.other_labels)[:20])
        raise UsageError(f"It is not clear which column to predict. Name one with --label: {names}.")
    return drafted


def save(chosen: RecipeSource, path: str) -> None:
    """Write a new draft to `path`, and tell the user what it chose."""
    if isinstance(chosen, Drafted):
        files.write_bytes(path, chosen.recipe.encode())
        terminal.log.info(f"Drafted {path}. To change it, edit it and run this again with --overwrite.")
        for line in chosen.summary():
            terminal.log.info(line)
        for note in chosen.notes:
            terminal.log.warning(note)


def discard(chosen: RecipeSource, path: str) -> None:
    """Delete a new draft whose logs are refused. They were too few to show a leak, so more logs need a new draft."""
    if isinstance(chosen, Drafted):
        files.delete(path)
