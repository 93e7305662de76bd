"""Failures that are the user's to mend. A message names the place, the cause and the fix."""


class CtrmillError(Exception):
    """An expected failure: the command line prints its message, with no traceback, and exits with `exit_code`."""

    exit_code = 1


class UsageError(CtrmillError):
    """A flag, a setting or a path that cannot work, whatever the data holds."""

    exit_code = 2


class DataError(CtrmillError):
    """Logs, parts or stored files that are damaged, ambiguous or not what was asked for."""

    exit_code = 3


class GateError(CtrmillError):
    """A check that the user asked for came out against them. `result` holds what was measured."""

    exit_code = 4

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message)
        self.result = result


class Interrupted(CtrmillError):
    """A signal ended the work early, after it was saved. The exit code is the shell's for that signal."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal
