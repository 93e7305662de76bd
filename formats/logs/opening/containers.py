"""Identifies a file by its first bytes, and unpacks it. A format that is not read is refused by name."""

import lzma
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO

import pyarrow as pa

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.storage import files
from ctrmill.formats.records.codecs import CODECS, streams

HEAD_BYTES = 512
MAX_LAYERS = 3

_BINARY = rb"(?=.*[\0\x04-\x08\x0e-\x19])"  # for signatures that a header's first name could also start with

_PACKED = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "lz4": rb"\x04\x22\x4d\x18",
    "xz": rb"\xfd7zXZ",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_SPARK = "Read it with Spark, and give ctrmill the DataFrame"
_FRAME = "Load it in Python, and give ctrmill the data frame"
_UNPACK = "Unpack it, and give the files inside"
_SAVE = "Save it as CSV"
# What a file is, its signature, and what to do with it.
_NOT_READ = (
    ("a tar archive", rb".{257}ustar[\0 ]|.{99}\0[0-7 ]{7}\0", _UNPACK),
    ("a 7z archive", rb"7z\xbc\xaf", _UNPACK),
    ("a RAR archive", rb"Rar!\x1a", _UNPACK),
    ("packed with Unix compress (.Z)", rb"\x1f\x9d", _UNPACK),
    ("packed with LZO", rb"\x89LZO", _UNPACK),
    ("packed with LZMA", rb"\x5d\0\0.\0", _UNPACK),
    ("packed with Snappy", rb"\xff\x06\0\0sNaPpY|\x82SNAPPY", _UNPACK),
    ("packed with LZ4, in an old or a Spark-only form", rb"\x02\x21\x4c\x18|LZ4Block", _UNPACK),
    ("Avro", rb"Obj\x01" + _BINARY, _SPARK),
    ("a Hadoop SequenceFile", rb"SEQ[\x04-\x06]", _SPARK),
    ("a Hive RCFile", rb"RCF\x01" + _BINARY, _SPARK),
    ("an Arrow IPC or Feather file", rb"ARROW1\0|FEA1\0|\xff\xff\xff\xff..\0\0", _FRAME),
    ("a SQLite database", rb"SQLite format 3\0", _FRAME),
    ("a DuckDB database", rb".{8}DUCK" + _BINARY, _FRAME),
    ("an HDF5 file", rb"\x89HDF", _FRAME),
    ("a NumPy array", rb"\x93NUMPY", _FRAME),
    ("a Python pickle", rb"\x80[\x02-\x05]", _FRAME),
    ("an Excel spreadsheet", rb"\xd0\xcf\x11\xe0", _SAVE),
    ("a PDF document", rb"%PDF-", "Give the log itself"),
    ("a Git LFS pointer", rb"version https://git-lfs", "Fetch the file itself with `git lfs pull`"),
    # Two big-endian sizes, which UTF-16 and UTF-32 text do not start with.
    (
        "packed with one of Hadoop's block codecs (Snappy, LZ4 or LZO)",
        rb"\0[\0-\x08](?!\0.\0\0\0.\0\0\0|\xfe\xff)..\0[\0-\x08]",
        f"{_SPARK}; or unpack it with `hadoop fs -text`",
    ),
)


def _starts(head: bytes, signature: bytes) -> bool:
    return bool(re.match(signature, head, re.DOTALL))


def _format(head: bytes) -> str | None:
    for name in ("tfrecord", "ofrecord"):
        if CODECS[name].recognises(head):
            return name
    return "parquet" if head.startswith(b"PAR1") else "orc" if _starts(head, b"ORC" + _BINARY) else None


def _is_zlib(head: bytes) -> bool:
    """Whether zlib accepts these first bytes, and they are not text: its signature is so short that "80" is one."""
    if CODECS["text"].recognises(head) or len(head) < 2:
        return False
    try:
        zlib.decompressobj().decompress(head)
    except zlib.error:
        return False
    return True


def _packing(head: bytes) -> str | None:
    found = (name for name, signature in _PACKED.items() if _starts(head, signature))
    return next(found, "zlib" if _is_zlib(head) else None)


def identify(path: str) -> tuple[tuple[str, ...], str]:
    """How the file is packed, outermost first, and what is inside: parquet, orc, tfrecord, ofrecord or text."""
    packing: tuple[str, ...] = ()
    while len(packing) <= MAX_LAYERS:
        with unpacked(path, packing) as stream:
            head = stream.read(HEAD_BYTES)
        if format := _format(head):
            return packing, format
        if not (layer := _packing(head)):
            for what, signature, fix in _NOT_READ:
                if _starts(head, signature):
                    raise DataError(f"{path} is {what}, which is not read. {fix}.")
            return packing, "text"
        if layer == "zip" and packing:
            raise DataError(f"{path} holds a zip archive, which is not read there. {_UNPACK}.")
        packing += (layer,)
    raise DataError(f"{path} is packed over {MAX_LAYERS} times, the limit. {_UNPACK}.")


def _only_member(stream: pa.NativeFile, path: str) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(stream)
        names = [name for name in archive.namelist() if posixpath.basename(name)[:1] not in ("", ".")]
        if "[Content_Types].xml" in names or "META-INF/manifest.xml" in names:
            raise DataError(f"{path} is a spreadsheet, such as Excel's, which is not read. {_SAVE}.")
        if len(names) != 1:
            raise DataError(f"{path} is a zip archive of {len(names):,} files, and only one of one is read. {_UNPACK}.")
        return archive.open(names[0])
    except (ValueError, OverflowError):  # a seek to outside the file, or a garbled name
        raise zipfile.BadZipFile("the zip archive's list of files does not fit its content") from None
    except RuntimeError:
        raise DataError(f"{path} is a zip archive with a password or an unusual method. {_UNPACK}.") from None


def _layer(stream: pa.NativeFile, name: str, path: str, stack: ExitStack) -> pa.NativeFile:
    if name == "zip":
        return pa.PythonFile(stack.enter_context(_only_member(stream, path)), "r")
    if name == "xz":
        return pa.PythonFile(stack.enter_context(lzma.LZMAFile(stream)), "r")
    return streams.inflating(stream, name)


@contextmanager
def unpacked(path: str, packing: Sequence[str]) -> Iterator[pa.NativeFile]:
    """Open a file's content as a stream, which is seekable only if the file is not packed."""
    with files.open_input(path) as stream, files.explaining(path, "read"), ExitStack() as stack:
        if packing:
            stack.enter_context(streams.explaining_damage(path))
        for name in packing:
            stream = _layer(stream, name, path, stack)
        yield stream
