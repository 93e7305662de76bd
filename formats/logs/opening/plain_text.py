"""Splits plain text into rows of words. A line may be of any length: it is cut every `MAX_ITEMS` words.

Words are counted from the line's start, so the cuts do not depend on pieces, line ends or a byte-order mark.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ctrmill.formats.core.columns.arrays import join_bytes
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.logs.opening.lines import MAX_ROW_BYTES, Lines
from ctrmill.formats.logs.opening.log import LogFile
from ctrmill.formats.records.codecs.base import check_blank_lines

MAX_ITEMS = 1000  # in a stored sequence

_BLOCK_CHUNKS = 4


def row_starts(owners: NDArray[np.integer]) -> NDArray[np.intp]:
    """The indices of every `MAX_ITEMS`th item of each sequence. `owners` has each item's sequence, ascending."""
    firsts = np.flatnonzero(np.diff(owners, prepend=-1))
    ranks = np.arange(len(owners)) - np.repeat(firsts, np.diff(firsts, append=len(owners)))
    return np.flatnonzero(ranks % MAX_ITEMS == 0)


def blocks(source: LogFile, text: Iterator[tuple[int, bytes]], start: int, stop: int | None) -> Iterator[Lines]:
    """The rows of the lines that start at or after `start`, and before `stop`."""
    position, held, aligned, final = max(start - 1, 0), b"", not start, False
    while not final:
        chunks = [chunk[max(position - offset, 0) :] for offset, chunk in islice(text, _BLOCK_CHUNKS)]
        data, final = held + b"".join(chunks), not chunks
        if not aligned:
            aligned, skipped = b"\n" in data, data.find(b"\n") + 1 or len(data)
            position, data = position + skipped, data[skipped:]
            if stop is not None and position >= stop:
                return
        if stop is not None and (last := data.find(b"\n", max(stop - position - 1, 0))) >= 0:
            data, final = data[: last + 1], True
        if aligned:
            lines = _split(data, position, final)
            check_blank_lines(source.path, lines.count - len(lines.rows))
            yield lines
            held, position = data[lines.stop - position :], lines.stop
        if len(held) > MAX_ROW_BYTES:
            raise DataError(
                f"{source.path} has under {MAX_ITEMS:,} words in the {MAX_ROW_BYTES >> 20} MB after byte {position:,}, "
                "and no line end. Check that it is text, with white space between its words."
            )


def _split(data: bytes, start: int, final: bool) -> Lines:
    """The whole rows at the head of `data`, which starts where a row or a line does."""
    view = np.frombuffer(data.replace(b"\xef\xbb\xbf", b"   "), np.uint8)
    spaces = np.concatenate([[True], (view == 32) | ((view >= 9) & (view <= 13))])
    words, breaks = np.flatnonzero(spaces[:-1] & ~spaces[1:]), np.flatnonzero(view == 10)
    lines = np.searchsorted(breaks, words)
    firsts = row_starts(lines)
    end = len(data) if final else max([data.rfind(b"\n") + 1, *words[firsts[-1:]].tolist()])
    firsts = firsts[words[firsts] < end]
    bounds = np.append(words[firsts], end).astype(np.int32)
    return Lines(join_bytes(view, bounds), lines[firsts], np.zeros(len(firsts), bool), len(breaks), start, start + end)
