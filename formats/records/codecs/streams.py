"""Streams of bytes, and gzip and zlib over a whole file."""

import struct
import zlib
from collections.abc import Iterable
from typing import Any, Protocol

from ctrmill.formats.core.compute.threads import ordered_map
from ctrmill.formats.core.errors import DataError

_WINDOWS = {"gzip": 31, "zlib": 15}
_LEVEL = 3
_LAST_BLOCK = b"\x03\x00"  # an empty one, which ends a deflate stream


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def readinto(self, buffer: Any, /) -> int: ...


class Writable(Protocol):
    def write(self, content: Any, /) -> object: ...


def compression_of(head: bytes) -> str | None:
    """The compression that a file's first bytes show: gzip, zlib or None."""
    if head.startswith(b"\x1f\x8b\x08"):
        return "gzip"
    deflated = len(head) > 1 and head[0] & 0x8F == 0x08  # with a window of any size
    return "zlib" if deflated and int.from_bytes(head[:2]) % 31 == 0 else None


class Inflated:
    """A stream that decompresses a gzip or zlib file. It uses the standard library, as Arrow has no zlib stream."""

    closed = False  # Arrow's wrapper of a Python file asks

    def __init__(self, source: Readable, path: str, compression: str) -> None:
        self._source, self._path, self._compression = source, path, compression
        self._inflater = zlib.decompressobj(_WINDOWS[compression])
        self._offset = 0

    def read(self, size: int) -> bytes:
        content = b""
        while len(content) < size:
            inflater = self._inflater
            packed = (inflater.unused_data if inflater.eof else inflater.unconsumed_tail) or self._source.read(1 << 20)
            if inflater.eof:
                if not packed:
                    break
                inflater = self._inflater = zlib.decompressobj(_WINDOWS[self._compression])  # files joined by `cat`
            try:
                piece = inflater.decompress(packed, size - len(content))
            except zlib.error as error:
                raise self._damaged(f"is damaged ({error})") from None
            if not (packed or piece or inflater.eof):
                raise self._damaged("is cut short")
            content += piece
            self._offset += len(piece)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def close(self) -> None:
        """The source is its owner's to close."""

    def _damaged(self, cause: str) -> DataError:
        place = f"{self._path}, after offset {self._offset} of its content"
        return DataError(f"{place}: the {self._compression} stream {cause}. Copy or write the file again.")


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
    """As pigz does: each block is deflated by itself to a whole byte, and all share one header and one checksum."""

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
