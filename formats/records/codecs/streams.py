"""Compresses and decompresses whole files, as streams of bytes."""

import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import pyarrow as pa

from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError

_WINDOWS = {"gzip": 31, "zlib": 15}
_BUFFER_BYTES = 4 << 20  # unbuffered, Arrow would ask an object store for 64 KiB at a time
_LEVEL = 3
_LAST_BLOCK = b"\x03\x00"  # an empty one, which ends a deflate stream


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def readinto(self, buffer: Any, /) -> int: ...


class Writable(Protocol):
    def write(self, content: Any, /) -> object: ...


def inflating(source: pa.NativeFile, compression: str) -> pa.NativeFile:
    """Decompress a stream. Arrow's gzip reads zlib too. A damaged stream raises an `OSError` with no `errno`."""
    buffered = pa.BufferedInputStream(source, _BUFFER_BYTES)
    return pa.CompressedInputStream(buffered, "gzip" if compression == "zlib" else compression)


@contextmanager
def explaining_damage(path: str) -> Iterator[None]:
    """Turn a decompressor's errors in the block into a `DataError` that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if getattr(error, "errno", None):
            raise
        raise DataError(f"{path} is damaged or cut short: {error}. Fetch it again.") from None


def write_blocks(sink: Writable, blocks: Iterable[Any], compression: str | None, threads: int) -> None:
    """Write `blocks` of bytes as one file. Compressed on several threads, it has other bytes than on one."""
    if compression and threads > 1:
        _deflate_in_parallel(sink, blocks, compression, threads)
        return
    deflater = zlib.compressobj(_LEVEL, wbits=_WINDOWS[compression]) if compression else None
    for block in blocks:
        sink.write(deflater.compress(block) if deflater else block)
    if deflater:
        sink.write(deflater.flush())


def _deflate_in_parallel(sink: Writable, blocks: Iterable[Any], compression: str, threads: int) -> None:
    """Compress as pigz does: each block by itself, to a whole byte, with one header and one checksum for all."""

    def deflate(block: Any) -> tuple[Any, bytes]:
        deflater = zlib.compressobj(_LEVEL, wbits=-zlib.MAX_WBITS)
        return block, deflater.compress(block) + deflater.flush(zlib.Z_SYNC_FLUSH)

    gzip = compression == "gzip"
    extend = zlib.crc32 if gzip else zlib.adler32
    checksum, size = extend(b""), 0
    sink.write(zlib.compress(b"", _LEVEL, _WINDOWS[compression])[: 10 if gzip else 2])
    for block, packed in ordered_map(deflate, blocks, threads):
        checksum, size = extend(block, checksum), size + len(block)
        sink.write(packed)
    sink.write(_LAST_BLOCK + (struct.pack("<II", checksum, size % 2**32) if gzip else struct.pack(">I", checksum)))
