"""Local paths and URIs, through `pyarrow.fs`. A location is a plain string everywhere below `jobs`."""

import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import pyarrow as pa
from pyarrow import fs

from ctrmill.formats.errors import UsageError

Location = str | os.PathLike[str]

_S3_SETTINGS = "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_PROFILE"


def is_uri(path: str) -> bool:
    return "://" in path


def absolute(path: Location) -> str:
    """The same place, spelled so that another process in another folder finds it."""
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_uri(text) else os.path.abspath(os.path.expanduser(text))


def join(path: str, *names: str) -> str:
    return posixpath.join(path, *names)


def locate(path: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds `path`, and its name there."""
    path = absolute(path)
    if not is_uri(path):
        return fs.LocalFileSystem(), path
    scheme, _, inner = path.partition("://")
    try:
        if scheme in ("s3", "s3a"):
            if "?" in inner and "=" in inner:
                raise UsageError("An s3:// URI takes no options. Set AWS_ENDPOINT_URL and AWS_REGION instead.")
            return _s3(inner.partition("/")[0], *map(os.environ.get, _S3_SETTINGS)), inner
        system, inner = fs.FileSystem.from_uri(path)
    except pa.ArrowInvalid as error:
        raise UsageError(f"{path}: {error}. Give a local path, or an s3://, gs:// or hdfs:// URI.") from error
    return system, inner


@cache
def _s3(bucket: str, endpoint: str | None, region: str | None, *_: str | None) -> fs.FileSystem:
    """One client a bucket, as each new one asks for the region and the keys again."""
    if endpoint or region:
        return fs.S3FileSystem(endpoint_override=endpoint, region=region)
    return fs.FileSystem.from_uri(f"s3://{bucket}")[0]


def info(path: str) -> fs.FileInfo:
    system, inner = locate(path)
    return system.get_file_info(inner)


def exists(path: str) -> bool:
    return bool(info(path).type != fs.FileType.NotFound)


def children(path: str) -> list[fs.FileInfo]:
    """What a folder holds, by name; nothing if there is no such folder."""
    system, inner = locate(path)
    found = system.get_file_info(fs.FileSelector(inner, allow_not_found=True))
    return sorted(found, key=lambda entry: entry.base_name)


def open_input(path: str) -> pa.NativeFile:
    """A seekable file of the raw bytes."""
    system, inner = locate(path)
    return system.open_input_file(inner)


def read_bytes(path: str) -> bytes:
    with open_input(path) as file:
        return bytes(file.read())


def delete(path: str) -> None:
    system, inner = locate(path)
    system.delete_file(inner)


def remove_folder(path: str) -> None:
    """Removes it with all that it holds, if it is there."""
    system, inner = locate(path)
    with suppress(FileNotFoundError):
        system.delete_dir(inner)


def _hidden_sibling(path: str) -> str:
    folder, name = posixpath.split(path)
    return join(folder, f".{name}.{uuid.uuid4().hex}.tmp")


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_output(path: str) -> Iterator[pa.NativeFile]:
    """A stream whose bytes appear at `path` whole when the block ends, or not at all."""
    system, inner = locate(path)
    local = isinstance(system, fs.LocalFileSystem)
    temporary = _hidden_sibling(inner)
    if local:
        system.create_dir(posixpath.dirname(inner))
    try:
        with system.open_output_stream(temporary, compression=None) as stream:
            yield stream
        if local:
            _flush(temporary)
        system.move(temporary, inner)
    except BaseException:
        with suppress(OSError):
            system.delete_file(temporary)
        raise


def write_bytes(path: str, content: bytes) -> None:
    with atomic_output(path) as stream:
        stream.write(content)


@contextmanager
def atomic_folder(path: str) -> Iterator[str]:
    """A local folder to fill. It takes the name `path`, which must be free or empty, when the block ends."""
    temporary = _hidden_sibling(absolute(path))
    os.makedirs(temporary)
    try:
        yield temporary
        os.rename(temporary, absolute(path))
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
