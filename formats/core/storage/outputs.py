"""Checks that a command makes of its --out before any long work."""

import posixpath

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files


def require_room_beside(path: str) -> None:
    """Refuse a `path` whose folder takes no new files, and warn of unfinished output beside it."""
    files.check_writable(posixpath.dirname(path))
    files.warn_of_leftovers(path)


def require_new_file(path: str, overwrite: bool) -> None:
    """Refuse a `path` that is a folder, that exists without `overwrite`, or that cannot be written."""
    if files.exists(path) and not files.info(path).is_file:
        raise UsageError(f"{path} is not a file. Give --out a file's name.")
    if files.exists(path) and not overwrite:
        raise UsageError(f"{path} exists. Choose another --out, or add --overwrite to replace it.")
    require_room_beside(path)


def require_new_folder(path: str) -> None:
    """Refuse a `path` that is a file, that holds any, or that cannot be written."""
    if files.info(path).is_file or files.children(path):
        raise UsageError(f"{path} is a file, or is not empty. Choose a new or empty folder for --out.")
    require_room_beside(path)
