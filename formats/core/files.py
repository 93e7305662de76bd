"""Local paths and URIs, through `pyarrow.fs`. A location is a plain string everywhere below `jobs`."""

import logging
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from ctrmill.formats.core.errors import ROOM, UsageError, explain

Location = str | os.PathLike[str]

_S3_SETTINGS = "AWS_ENDPOINT_URL", "AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_PROFILE"
_HIDDEN = re.compile(r"(?<![^/])\.([^/]+)\.[0-9a-f]{32}\.tmp(/.*)?")  # a `hidden_sibling`, and all within it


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
    if re.search(r"\?\w+=", inner):  # names are joined to a URI's end, and would become part of an option
        raise UsageError("A URI takes no options. Set them in the environment: AWS_ENDPOINT_URL and AWS_REGION for S3.")
    try:
        if scheme in ("s3", "s3a"):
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


@contextmanager
def explaining(path: str, verb: str, room: str = ROOM) -> Iterator[None]:
    """Gives the system's errors a fix, and the name that the user knows: Arrow's have none, or a hidden sibling's."""
    try:
        yield
    except OSError as error:
        place = _HIDDEN.sub(r"\1", str(error.filename or path))
        if error.errno:
            raise type(error)(explain(error, place, verb, room)) from error
        if is_uri(path) and not error.__cause__:  # one with a cause was explained further in
            fix = "Check the URI, its endpoint and the credentials"
            raise OSError(f"{place} cannot be {verb}: {str(error).rstrip('.')}. {fix}.") from error
        raise


def writing(path: str, room: str = ROOM) -> AbstractContextManager[None]:
    return explaining(path, "written", room)


def info(path: str) -> fs.FileInfo:
    with explaining(path, "reached"):
        system, inner = locate(path)
        return system.get_file_info(inner)


def exists(path: str) -> bool:
    return bool(info(path).type != fs.FileType.NotFound)


def children(path: str, recursive: bool = False) -> list[fs.FileInfo]:
    """What a folder holds, by name; nothing if there is no such folder."""
    with explaining(path, "listed"):
        system, inner = locate(path)
        found = system.get_file_info(fs.FileSelector(inner, allow_not_found=True, recursive=recursive))
    return sorted(found, key=lambda entry: entry.base_name)


def open_input(path: str) -> pa.NativeFile:
    """A seekable file of the raw bytes."""
    with explaining(path, "read"):
        system, inner = locate(path)
        return system.open_input_file(inner)


def read_bytes(path: str) -> bytes:
    with open_input(path) as file:
        return bytes(file.read())


def delete(path: str) -> None:
    """Deletes a file, if it is there."""
    with explaining(path, "deleted"), suppress(FileNotFoundError):
        system, inner = locate(path)
        system.delete_file(inner)


def remove_folder(path: str) -> None:
    """Removes it with all that it holds, if it is there."""
    with explaining(path, "deleted"), suppress(FileNotFoundError):
        system, inner = locate(path)
        system.delete_dir(inner)


def hidden_sibling(path: str) -> str:
    """A new name beside `path`, for what is to take its place when whole."""
    folder, name = posixpath.split(path)
    if not is_uri(path) and os.path.ismount(path):
        raise UsageError(f"{path} is a mount point, which cannot be replaced in one step. Give a new folder inside it.")
    return join(folder, f".{name}.{uuid.uuid4().hex}.tmp")


def warn_of_leftovers(path: str) -> None:
    """A killed job cannot clear its hidden sibling, and nor can we.

    It may be a running job's, on any machine that shares the disk, or hold the parts that `Output` was replacing.
    """
    folder, name = posixpath.split(path)
    with suppress(OSError):  # a folder may be writable and not readable
        for entry in children(folder):
            if (hidden := _HIDDEN.fullmatch(entry.base_name)) and hidden[1] == name:
                logging.getLogger("ctrmill").warning(
                    f"{join(folder, entry.base_name)} is another job's unfinished output. Delete it if that died."
                )


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_writable(folder: str) -> None:
    """Refuse, before any long work, a local folder that cannot be made or takes no new files."""
    if is_uri(folder):
        return
    nearest = next(each for each in (Path(folder), *Path(folder).parents) if os.path.exists(each))
    if not nearest.is_dir():
        raise UsageError(f"{nearest} is a file, so nothing can be written inside it. Choose another place.")
    if not os.access(nearest, os.W_OK | os.X_OK, effective_ids=True):
        raise UsageError(f"{nearest} is not writable. Check its permissions, or choose another place.")


@contextmanager
def atomic_output(path: str) -> Iterator[pa.NativeFile]:
    """A stream whose bytes appear at `path` whole when the block ends, or not at all."""
    with writing(path):
        system, inner = locate(path)
        local, temporary = not is_uri(absolute(path)), hidden_sibling(inner)
        try:
            if local:
                system.create_dir(posixpath.dirname(inner))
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
    temporary = hidden_sibling(absolute(path))
    with writing(path):
        os.makedirs(temporary)
        try:
            yield temporary
            os.rename(temporary, absolute(path))
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
