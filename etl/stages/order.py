"""Splits and shuffles rows, as a pure function of the seed and each row's number in the input.

Rows are numbered from 0 through the logs to be split, then the validation logs, then the test logs. A rejected line
keeps its number. A row's rank is its place within its split, and its position is its place in the whole output: train,
then valid, then test. A part holds a range of positions. In a split by time, `time_split` supplies splits and ranks.
Nothing here depends on tasks, so retries, concurrent jobs and any parallelism give the same parts.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np
from numpy.typing import NDArray

SplitBy = Literal["random", "last-rows", "last-files", "time", "last-events"]
Numbers = NDArray[np.int64]
Ranks = tuple[NDArray[np.intp], Numbers]  # each row's split (0 train, 1 valid, 2 test), and its rank in that split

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
    """Return the row numbers at which train and valid end, given the `shares` of train, valid and test."""
    train, valid, total = accumulate(shares)
    return round(rows * train / total), round(rows * valid / total)


def cut_by_file(file_rows: Sequence[int], shares: Sequence[float]) -> tuple[int, int]:
    """Like `cut_by_ratio`, but cut between files. It needs a file with rows for each split whose share is above 0."""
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

    divided: int  # how many rows are to be split: all but those of --valid and --test
    cuts: tuple[int, int]  # of those, how many go to train, and to train and valid together
    given: tuple[int, int]  # how many rows --valid and --test bring
    random: bool  # whether splits are drawn at random. If not, the last rows are held out, or the latest in time
    shuffle: bool
    negative_rate: float
    seed: int
    room: int = 1  # `grouping` multiplies positions by this, to fit a whole group's rows in the place of its first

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
        """Map row numbers [N], all of one log, to output positions [N]. Those below `spans[0]` are training rows."""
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
        """Draw a mask [N] that keeps a share `negative_rate` of rows. The caller applies it to training negatives."""
        first, second = _keys(self.seed, "sample")[:2]
        draws = _mix(_mix(rows.astype(np.uint64), first) >> np.uint64(11), second) >> np.uint64(11)
        return draws < self.negative_rate * 2**53
