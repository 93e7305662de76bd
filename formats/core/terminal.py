"""Prints progress and logs to stderr, and builds tables for stdout. Users' text is never read as markup."""

import logging
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from rich import box, filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

log = logging.getLogger("ctrmill")
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FIGURE = re.compile(r"≈?[+-]?\d+\.\d+(e[+-]\d+)?|[+-]\d+%")


def verbose() -> bool:
    """Whether Spark's and TensorFlow's own chatter is wanted."""
    return log.isEnabledFor(logging.DEBUG)


@contextmanager
def warning_once() -> Iterator[None]:
    """Within the block, drop a warning whose text, or whose `topic` in `extra`, has been logged before."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING or record.thread != thread:  # another thread may run another job
            return True
        topic = getattr(record, "topic", record.getMessage())
        new = topic not in seen
        seen.add(topic)
        return new

    thread = threading.get_ident()
    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yield a list that gains the text of each warning that is logged within the block."""
    found: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        found.extend([record.getMessage()] * (record.levelno >= logging.WARNING))
        return False

    handler = logging.Handler()
    handler.addFilter(collect)
    shown = [] if log.hasHandlers() else [logging.lastResort]  # which prints only where there is no other handler
    for each in (added := [handler, *filter(None, shown)]):
        log.addHandler(each)
    try:
        yield found
    finally:
        for each in added:
            log.removeHandler(each)


def plain(text: str) -> Text:
    """`text` with its control characters escaped, so that a terminal shows them and does not act on them."""
    return Text(_CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text))


def size(count: int) -> str:
    """A number of bytes for people to read, such as 1.2 MB."""
    return filesize.decimal(count)


def cell(value: object) -> str:
    """A value as tables show it: 1,234 or 0.7512, and "undefined" for None."""
    if value is None:
        return "undefined"
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 1e-3 else f"{value:.2e}"
    return f"{value:,}" if type(value) is int else str(value)


def _is_numeric(column: Sequence[object]) -> bool:
    """Whether it holds numbers, or no other text than formatted ones, such as +0.0012."""
    texts = [value for value in column if isinstance(value, str) and value]
    figures = bool(texts) and all(map(_FIGURE.fullmatch, texts))
    return figures or any(isinstance(value, int | float) for value in column)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    """Build a table. Columns of numbers are aligned to the right."""
    rows = list(rows)
    result = Table(
        box=box.SIMPLE_HEAD, title=title and plain(title), title_justify="left", show_edge=False, collapse_padding=True
    )
    for index, name in enumerate(header):
        numeric = _is_numeric([row[index] for row in rows])
        result.add_column(plain(name), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        result.add_row(*(plain(cell(value)) for value in row))
    return result


class Advance(Protocol):
    def __call__(self, amount: float, note: str = "") -> None: ...


@contextmanager
def progress(title: str, total: float | None) -> Iterator[Advance]:
    """Show a progress bar, if stderr is a terminal. Call the function that it yields with each amount just done."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=stderr, disable=not stderr.is_terminal, transient=True) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda amount, note="": bar.update(task, advance=amount, note=note)
