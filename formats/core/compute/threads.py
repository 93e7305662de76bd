"""Runs work on other threads, with results in order and in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from threading import Event, Semaphore
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Prefetch(Generic[T]):
    """Makes an iterator's items on another thread. It starts at once, and stays `depth` items ahead.

    An error reaches the consumer in its item's place. A `with` block gives the items, and ends with `finish`.
    Several that share a semaphore, `turns`, each hold it while they make an item.
    """

    def __init__(self, items: Iterable[T], depth: int, turns: Semaphore | None = None) -> None:
        self._items, self._turns = iter(items), turns or Semaphore()
        self._pool = ThreadPoolExecutor(1, "ctrmill-feed")
        self._coming = deque(self._pool.submit(self._fetch) for _ in range(depth))

    def _fetch(self) -> list[T]:
        with self._turns:
            return list(islice(self._items, 1))

    def __iter__(self) -> Generator[T, None, None]:
        try:
            while fetched := self._coming.popleft().result():
                self._coming.append(self._pool.submit(self._fetch))
                yield fetched[0]
        finally:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def __enter__(self) -> Iterator[T]:
        return iter(self)

    def __exit__(self, *_: object) -> None:
        self.finish()

    def finish(self) -> None:
        """Wait for the items that have been asked for. Hosts that make them together must all make the same number."""
        self._pool.shutdown()


def ordered_map(work: Callable[[T], R], items: Iterable[T], threads: int, stop: Event | None = None) -> Iterator[R]:
    """`map` on threads. Unlike an executor's own, it takes items only as fast as results are used.

    `stop` is set when no more results are wanted, as after Ctrl-C, so that long `work` can give up.
    """
    if threads <= 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(work, item))
                if len(pending) > threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            if stop:
                stop.set()
