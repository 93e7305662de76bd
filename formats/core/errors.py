"""The errors that a user can mend. Each message names the place, the cause and the fix."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import get_args

FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
ROOM = "Make room there, or choose another place"
_FIXES = {
    errno.ENOENT: "Check the path, and that nothing else moves or deletes it",
    errno.EROFS: "Choose a place on a disk that takes writes",
    **dict.fromkeys((errno.EACCES, errno.EPERM), "Check its permissions, and those of the folders above it"),
    **dict.fromkeys((errno.ENOTDIR, errno.EEXIST), "A file stands where a folder is needed: check the path"),
    errno.EISDIR: "A file is needed there: check the path",
    errno.ENOTEMPTY: "Another job has written there: choose another place",
    errno.ENAMETOOLONG: "Choose a shorter name",
    errno.EMFILE: "Raise the limit with `ulimit -n`",
}


class CtrmillError(Exception):
    """An expected failure: the command line prints its message, with no traceback, and exits with `exit_code`."""

    exit_code = 1


class UsageError(CtrmillError):
    """A flag, a setting or a path that cannot work, whatever the data holds."""

    exit_code = 2


class DataError(CtrmillError):
    """Logs, parts or stored files that are damaged, ambiguous or not what was asked for."""

    exit_code = 3


class StoredError(DataError):
    """A stored version, run or export is damaged, or cannot be used as asked. `path` is its file or folder."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


@contextmanager
def blaming_stored(path: str) -> Iterator[None]:
    """Turn the block's `DataError`s into `StoredError`s of `path`."""
    try:
        yield
    except DataError as error:
        raise StoredError(str(error), path) from None


class GateError(CtrmillError):
    """A gate that the user asked for has failed. `result` holds what was measured."""

    exit_code = 4

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result


class Interrupted(CtrmillError):
    """A signal ended the work early, after it was saved. The exit code is the shell's for that signal."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal, self.exit_code = signal, 128 + signal


def explain(error: Exception, path: str | None = None, verb: str = "used", room: str = ROOM) -> str:
    """An error's message. An `OSError` also gets its path and a fix, which for a full disk is `room`."""
    if not (isinstance(error, OSError) and error.errno and (path := path or error.filename)):
        return str(error)
    fix = room if error.errno in FULL else _FIXES.get(error.errno, "Check the disk or the mount, and run it again")
    return f"{path} cannot be {verb}: {os.strerror(error.errno)}. {fix}."


def require_choice(flag: str, value: object, kind: object) -> None:
    """Refuse a value that is not among those of the `Literal` type `kind`. Python callers can pass any."""
    if value not in get_args(kind):
        raise UsageError(f"{flag} must be one of {', '.join(get_args(kind))}, not {value!r}.")


def require_extra(extra: str, user: str, *modules: str) -> None:
    """Refuse to go on unless the packages of one of ctrmill's extras are installed. `user` is what needs them."""
    if absent := [name for name in modules if not find_spec(name)]:
        raise UsageError(f"{user} needs {absent[0]}. Install the extra that has it: `pip install 'ctrmill[{extra}]'`.")
