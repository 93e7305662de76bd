"""Imports the files and modules in which users register their models. A run only names them: it holds no code."""

import importlib
import importlib.util
import os
import sys
import traceback
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import CtrmillError, UsageError


def file_of(kind: type) -> str | None:
    """Give the file that defines a class, or None if it was defined in a notebook or at a prompt."""
    path = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return path and os.path.abspath(path)


@contextmanager
def blamed(path: str | None) -> Iterator[None]:
    """Turn an error in a user's file into a message that gives the line. With --verbose it keeps its traceback."""
    try:
        yield
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        if isinstance(error, CtrmillError) or terminal.verbose() or path is None:
            raise
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UsageError(f"{place}: {type(error).__name__}: {error}. --verbose shows the traceback.") from error


def _load_file(path: Path) -> None:
    """Import a Python file, which may import the files beside it, as when it is run as a script."""
    spec = importlib.util.spec_from_file_location(f"ctrmill_plugin_{zlib.crc32(bytes(path)):08x}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise UsageError(f"--plugin: {path} is not a Python file. Give a .py file, or the name of a module.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with blamed(str(path)):
        spec.loader.exec_module(module)


def _load_module(name: str) -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        raise UsageError(f"--plugin: there is no module '{name}'. Give a .py file, or a module that Python can import.")
    with blamed(spec.origin):
        importlib.import_module(name)


def load(plugins: Iterable[str]) -> None:
    for plugin in plugins:
        if plugin.endswith(".py") or os.sep in plugin:
            _load_file(Path(os.path.abspath(os.path.expanduser(plugin))))
        else:
            _load_module(plugin)
