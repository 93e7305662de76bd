"""Streams remote files: downloads read ahead, and uploads appear whole or not at all."""

import ctypes
import io
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache, partial
from threading import Event
from typing import IO

import pyarrow as pa
from pyarrow import fs

from ctrmill.formats.core.storage.filesystems import is_google, locate, retrying

BLOCK_BYTES = 4 << 20  # the most that one request asks for
UPLOAD_BYTES = 10 << 20  # the size of the pieces that Arrow sends to S3
REQUESTS = 4  # at once, for one file
_LEAST_BYTES = 64 << 10


def download(path: str, whole: bool) -> "Download":
    """Open a remote file for reading."""

    def opened() -> Download:
        system, inner = locate(path)
        file = system.open_input_file(inner)
        if file.closed:  # all that Arrow's Google client says when its first request for the content fails
            raise OSError("its content was refused")
        described = file.metadata() if is_google(path) else {}
        if described.get("Content-Encoding") == b"gzip":
            file = _unpacked(path, described["generation"])
        return Download(path, file, whole)

    return retrying(path, "read", opened)


@lru_cache(4)
def _unpacked(path: str, generation: bytes) -> pa.NativeFile:
    """A nameless local copy of an object that Google unpacks as it sends it, with no ranges and no true size.

    The last few are kept, as a log is opened once for each of its pieces.
    """
    system, inner = locate(path)
    with tempfile.TemporaryFile() as copy, system.open_input_stream(inner, compression=None) as stream:
        shutil.copyfileobj(stream, copy, BLOCK_BYTES)
        copy.flush()
        return pa.OSFile(os.dup(copy.fileno()))


class Download(io.RawIOBase):
    """A remote file, read by ranges that are each retried.

    The longer it has been read in order, the further it reads ahead, so a look at its first bytes costs one small
    request. A file that will be read `whole` starts at full speed.
    """

    def __init__(self, path: str, file: pa.NativeFile, whole: bool) -> None:
        self._path, self._stop, self._pool = path, Event(), ThreadPoolExecutor(REQUESTS, "ctrmill-download")
        self._blocks: deque[tuple[int, int, Future[bytes]]] = deque()  # adjacent ranges, with their starts and ends
        self._file = file
        self._size: int = file.size()
        self._position, self._sequential_bytes = 0, 2 * REQUESTS * BLOCK_BYTES * whole

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        end = self._size if size < 0 else min(self._position + size, self._size)
        if self._blocks and not self._blocks[0][0] <= self._position <= self._blocks[-1][1]:
            self._sequential_bytes = 0
            while self._blocks:
                self._blocks.pop()[2].cancel()
        pieces = []
        while self._position < end:
            self._request(end)
            while self._blocks[0][1] <= self._position:
                self._blocks.popleft()[2].cancel()
            start, _, block = self._blocks[0]
            pieces.append(memoryview(block.result())[self._position - start : end - start])
            self._position += len(pieces[-1])
            self._sequential_bytes += len(pieces[-1])
        return b"".join(pieces)

    def _request(self, needed: int) -> None:
        """Ask for the bytes up to `needed` and some more, but for no more than `REQUESTS` blocks past the position."""
        start, ahead = self._blocks[-1][1] if self._blocks else self._position, self._sequential_bytes // 2
        limit = min(needed + ahead, self._position + REQUESTS * BLOCK_BYTES, self._size)
        while start < limit:
            end = min(start + min(BLOCK_BYTES, max(limit - start, ahead, _LEAST_BYTES)), self._size)
            fetch = partial(self._fetch, start, end - start)
            self._blocks.append((start, end, self._pool.submit(retrying, self._path, "read", fetch, self._stop)))
            start = end

    def _fetch(self, start: int, size: int) -> bytes:
        content: bytes = self._file.read_at(size, start)
        if len(content) != size:
            raise OSError(f"it gave {len(content):,} of the {size:,} bytes at offset {start:,}")
        return content

    def close(self) -> None:
        self._stop.set()
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._blocks.clear()
        super().close()


@contextmanager
def upload(path: str) -> Iterator[pa.NativeFile]:
    """Open a stream to an object store. It fills a nameless local file, which is uploaded when the block ends.

    Arrow cannot abandon an upload: closing its stream publishes whatever was written, even after an error.
    """
    with tempfile.TemporaryFile() as local:
        with pa.PythonFile(open(os.dup(local.fileno()), "wb"), "w") as stream:
            yield stream
        send(local, path)


def send(file: IO[bytes], path: str) -> None:
    """Upload an open local file to an object store, from its start. After a fault, it is sent again."""
    stop = Event()
    with ThreadPoolExecutor(1, "ctrmill-upload") as pool:  # only the main thread can be interrupted halfway
        try:
            pool.submit(retrying, path, "written", partial(_send, file, path, stop), stop).result()
        finally:
            stop.set()


def _send(file: IO[bytes], path: str, stop: Event) -> None:
    system, inner = locate(path)
    file.seek(0)
    stream = system.open_output_stream(inner, compression=None)
    try:
        for count, block in enumerate(iter(partial(file.read, UPLOAD_BYTES), b""), 1):
            if stop.is_set():
                raise CancelledError
            stream.write(block)
            if count % REQUESTS == 0 and isinstance(system, fs.S3FileSystem):
                stream.flush()  # it queues what it cannot send yet, in memory and without limit
    except BaseException:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))  # it must never be freed, as that closes it too
        raise
    stream.close()
