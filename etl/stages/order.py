"""Gives each row its split and position, as a pure function of the seed and the row's number in the input.

Rows are numbered from 0 through the logs that are split by ratio, then the validation logs, then the test logs.
A rejected line keeps its number. Each row gets a split and a position; a part holds a range of positions, in order.
In a split by time, `time_split` supplies each row's split and rank.
Nothing here depends on tasks, so retries, concurrent jobs and any parallelism give the same parts.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np
from numpy.typing import NDArray

SplitBy = Literal["random", "last-rows", "last-files", "time"]
Numbers = NDArray[np.int64]
Ranks = tuple[NDArray[np.intp], Numbers]  # each row's split, and its rank among the rows of that split

_ROUNDS = 6


def _keys(seed: int, purpose: str) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_128(f"{seed} {purpose}".encode()).digest(8 * _ROUNDS), "<u8")


def _mix(numbers: NDArray[np.uint64], key: np.uint64) -> NDArray[np.uint64]:
    """Hash numbers with a key. Use the result's high bits, as the low ones are weak."""
    mixed: NDArray[np.uint64] = (numbers + key) * np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0x94D049BB133111EB)
    return mixed


def permute(numbers: Numbers, size: int, seed: int, purpose: str) -> Numbers:
    """Apply a random permutation of 0..size-1 to `numbers`, without holding it in memory.

    A Feistel network permutes the numbers of as many bits; one that lands beyond `size` goes through it again.
    """
    bits = max(2, (size - 1).bit_length())
    keys = _keys(seed, purpose)

    def network(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        low = bits // 2
        left, right = values >> np.uint64(low), values & np.uint64((1 << low) - 1)
        for left_key, right_key in keys.reshape(-1, 2):
            left ^= _mix(right, left_key) >> np.uint64(64 - bits + low)
            right ^= _mix(left, right_key) >> np.uint64(64 - low)
        return np.asarray(left << np.uint64(low) | right)

    images = network(numbers.astype(np.uint64))
    beyond = np.flatnonzero(images >= size)
    while len(beyond):
        images[beyond] = again = network(images[beyond])
        beyond = beyond[again >= size]
    return images.astype(np.int64)


def cut_by_ratio(rows: int, shares: Sequence[float]) -> tuple[int, int]:
    """Return the rows at which the train split and the validation split end."""
    train, valid, total = accumulate(shares)
    return round(rows * train / total), round(rows * valid / total)


def cut_by_file(file_rows: Sequence[int], shares: Sequence[float]) -> tuple[int, int]:
    """Like `cut_by_ratio`, but cut at ends of files. Each split with a share gets a file, so there must be enough."""
    ends = np.array([0, *accumulate(rows for rows in file_rows if rows)])
    files = len(ends) - 1
    train, valid, test = (int(share > 0) for share in shares)
    first, second = (int(np.abs(ends - cut).argmin()) for cut in cut_by_ratio(int(ends[-1]), shares))
    first = min(max(first, train), files - valid - test)
    second = min(max(second, first + valid), files - test) if valid else first
    return int(ends[first]), int(ends[second])


@dataclass(frozen=True)
class RowOrder:
    """The sizes of a version's splits, and the settings that place rows in them."""

    divided: int  # the rows that are split by ratio
    cuts: tuple[int, int]  # of those, how many go to train, and to train and valid together
    given: tuple[int, int]  # the rows of the validation logs, and of the test logs
    random: bool  # or else the last rows are held out, or the latest
    shuffle: bool
    negative_rate: float
    seed: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Each split's rows, before any is rejected or sampled away."""
        return self.cuts[0], self.cuts[1] - self.cuts[0] + self.given[0], self.divided - self.cuts[1] + self.given[1]

    @property
    def spans(self) -> tuple[int, ...]:
        """How many positions each split has. Train's come first, then valid's, then test's."""
        if self.random and not self.shuffle:  # a row's position is its number, so there are gaps
            return tuple(given or self.divided for given in (0, *self.given))
        return self.sizes

    def _ranks(self, rows: Numbers) -> Ranks:
        if len(rows) and rows[0] >= self.divided:
            test = rows[0] >= self.divided + self.given[0]
            return np.full(len(rows), 1 + test, np.intp), rows - self.divided - test * self.given[0]
        ranks = permute(rows, self.divided, self.seed, "split") if self.random else rows
        splits = (ranks >= self.cuts[0]).astype(np.intp) + (ranks >= self.cuts[1])
        return splits, ranks - np.array([0, *self.cuts])[splits]

    def positions(self, rows: Numbers, by_time: Ranks | None = None) -> Numbers:
        """Return the positions of some rows of one log. Those below `spans[0]` are training rows."""
        splits, ranks = by_time or self._ranks(rows)
        drawn = self.random and len(rows) and rows[0] < self.divided
        if drawn and not self.shuffle:
            ranks = rows
        elif self.shuffle and not drawn:
            for split, size in enumerate(self.sizes):
                chosen = splits == split
                ranks[chosen] = permute(ranks[chosen], size, self.seed, f"shuffle {split}")
        starts: Numbers = np.array([0, *accumulate(self.spans)])
        return ranks + starts[splits]

    def sampled(self, rows: Numbers) -> NDArray[np.bool_]:
        """Mark the rows that negative sampling keeps, should they be negatives of the train split."""
        first, second = _keys(self.seed, "sample")[:2]
        draws = _mix(_mix(rows.astype(np.uint64), first) >> np.uint64(11), second) >> np.uint64(11)
        return draws < self.negative_rate * 2**53
