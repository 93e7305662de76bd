"""Makes an iterator's items on another thread, before they are wanted."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")


class Prefetch(Generic[T]):
    """Starts at once, and stays `depth` items ahead. An error reaches the consumer in its item's place."""

    def __init__(self, items: Iterable[T], depth: int) -> None:
        iterator = iter(items)
        self._fetch = lambda: list(itertools.islice(iterator, 1))
        self._pool = ThreadPoolExecutor(1, "ctrmill-feed")
        self._coming = deque(self._pool.submit(self._fetch) for _ in range(depth))

    def __iter__(self) -> Generator[T, None, None]:
        try:
            while fetched := self._coming.popleft().result():
                self._coming.append(self._pool.submit(self._fetch))
                yield fetched[0]
        finally:
            self.close()

    def finish(self) -> None:
        """Wait for the items that have been asked for. Hosts that make them together must all make the same number."""
        self._pool.shutdown()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
