"""The batches that servers have acknowledged, in order. Each entry has a position, which rises and is never reused."""

import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa

from ctrmill.etl.engines import fragments
from ctrmill.formats.core.errors import StoredError, UsageError

LAYOUT, START, PAGE = 1, "0", 64
SCHEMES = "redis://", "rediss://"

Entry = tuple[str, bytes]  # its position, and what `packed` made


def packed(outcome: str | None, batch: pa.RecordBatch) -> bytes:
    marked = batch.replace_schema_metadata({"layout": str(LAYOUT), "outcome": outcome or ""})
    return bytes(fragments.pack(marked).to_pybytes())


def unpacked(content: bytes) -> tuple[str, pa.RecordBatch]:
    """The name of the outcome, which is empty for events, and the rows."""
    batch = pa.ipc.open_stream(content).read_next_batch()
    if int(batch.schema.metadata[b"layout"]) > LAYOUT:
        raise StoredError("The journal has entries of a later layout than this ctrmill reads. Upgrade ctrmill.")
    return batch.schema.metadata[b"outcome"].decode(), batch


class EventJournal(ABC):
    """Threads and servers may share one. Its methods raise `OSError` while the store is out of order."""

    name: str

    @abstractmethod
    def append(self, content: bytes) -> str:
        """Add an entry, and give its position."""

    @abstractmethod
    def page(self, position: str) -> list[Entry]:
        """The first `PAGE` entries after a position."""

    @abstractmethod
    def trim(self, position: str, end: int) -> None:
        """Delete the entries up to a position, as a state that ends at the time `end` has them."""

    @abstractmethod
    def trimmed(self) -> int | None:
        """The last `end` that `trim` was given."""

    def after(self, position: str) -> Iterator[Entry]:
        """All the entries after a position."""
        while True:
            yield from (page := self.page(position))
            if len(page) < PAGE:
                return
            position = page[-1][0]


class FileJournal(EventJournal):
    """SQLite's write-ahead log has each entry before `append` returns, so it outlives the process."""

    def __init__(self, folder: str) -> None:
        self.name, self._own = f"{folder}/journal.sqlite", threading.local()
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._run("pragma journal_mode = wal")
        self._run("create table if not exists entries (position integer primary key autoincrement, content blob)")
        self._run("create table if not exists trimmed (one integer primary key, until integer)")

    def _run(self, sql: str, *values: object) -> list[Any]:
        try:
            if not hasattr(self._own, "connection"):
                self._own.connection = sqlite3.connect(self.name, timeout=10, isolation_level=None)
                self._own.connection.execute("pragma synchronous = normal")
            return list(self._own.connection.execute(sql, values))
        except sqlite3.Error as error:
            raise OSError(f"{self.name} cannot be used: {error}.") from None

    def append(self, content: bytes) -> str:
        self._run("insert into entries values (null, ?)", content)
        return str(self._run("select last_insert_rowid()")[0][0])

    def page(self, position: str) -> list[Entry]:
        found = self._run("select * from entries where position > ? order by position limit ?", int(position), PAGE)
        return [(str(own), content) for own, content in found]

    def trim(self, position: str, end: int) -> None:
        self._run("replace into trimmed values (1, ?)", end)
        first = self._run("select min(position) from entries")[0][0] or 0
        # A few at a time, so that no append waits long.
        for stop in range(first + PAGE, int(position) + PAGE + 1, PAGE):
            self._run("delete from entries where position < ?", min(stop, int(position) + 1))

    def trimmed(self) -> int | None:
        return next((until for (until,) in self._run("select until from trimmed")), None)


class RedisJournal(EventJournal):
    """A stream, in Redis 6.2 or later or in Valkey."""

    STREAM, TRIMMED = "ctrmill:journal", "ctrmill:trimmed"

    def __init__(self, url: str) -> None:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        try:
            parts = urlsplit(url)
            self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"  # with no password
            self._client: Any = redis.Redis.from_url(url, socket_timeout=2, protocol=2, retry=Retry(NoBackoff(), 1))
        except ValueError:
            raise UsageError("--state must be a folder, or an address such as redis://localhost:6379/0.") from None

    @contextmanager
    def _reaching(self) -> Iterator[Any]:
        import redis

        try:
            yield self._client
        except redis.RedisError as error:
            raise OSError(f"{self.name} cannot be used: {error}") from None

    def append(self, content: bytes) -> str:
        with self._reaching() as client:
            return str(client.xadd(self.STREAM, {"": content}).decode())

    def page(self, position: str) -> list[Entry]:
        with self._reaching() as client:
            found = client.xrange(self.STREAM, "-" if position == START else f"({position}", count=PAGE)
        return [(own.decode(), fields[b""]) for own, fields in found]

    def trim(self, position: str, end: int) -> None:
        with self._reaching() as client:
            client.set(self.TRIMMED, end)
            if position != START:
                client.xtrim(self.STREAM, minid=position, approximate=False)
                client.xdel(self.STREAM, position)

    def trimmed(self) -> int | None:
        with self._reaching() as client:
            return None if (found := client.get(self.TRIMMED)) is None else int(found)
