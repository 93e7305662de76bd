"""Reads, writes, lists and deletes files by local path or URI, through `pyarrow.fs`. A path is a plain string."""

import logging
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from ctrmill.formats.core.errors import ROOM, UsageError, explain
from ctrmill.formats.core.storage import filesystems, transfers
from ctrmill.formats.core.storage.filesystems import StoreError, retrying
from ctrmill.formats.core.storage.filesystems import absolute as absolute
from ctrmill.formats.core.storage.filesystems import is_object_store as is_object_store
from ctrmill.formats.core.storage.filesystems import is_uri as is_uri
from ctrmill.formats.core.storage.filesystems import locate as locate
from ctrmill.formats.core.storage.filesystems import resolve as resolve

Location = str | os.PathLike[str]

_HIDDEN = re.compile(r"(?<![^/])\.([^/]+)\.[0-9a-f]{32}\.tmp(/.*)?")  # a `hidden_sibling`, and all within it
_UPLOAD_ROOM = "A file waits under TMPDIR until it is uploaded: make room there, or point TMPDIR at a larger disk"
_DESCRIPTORS = "/proc/self/fd"
_COPY_BYTES = 8 << 20
_MAX_STORE_COPY = 5 << 30  # the most that S3 copies by itself. A larger file passes through this machine


def join(path: str, *names: str) -> str:
    return posixpath.join(path, *names)


@contextmanager
def explaining(path: str, verb: str, room: str = ROOM) -> Iterator[None]:
    """Reword the block's `OSError`s as "PATH cannot be VERB: cause. Fix." For a full disk, the fix is `room`."""
    try:
        yield
    except StoreError as error:
        if _HIDDEN.search(path):
            raise StoreError(str(error).replace(path, _HIDDEN.sub(r"\1", path))) from error
        raise
    except OSError as error:
        place = _HIDDEN.sub(r"\1", str(path if error.filename2 else error.filename or path))
        if error.errno:
            raise type(error)(explain(error, place, verb, room)) from error
        if is_uri(path) and not error.__cause__:  # one with a cause was explained further in
            fix = "Check the URI, its endpoint and the credentials"
            raise OSError(f"{place} cannot be {verb}: {str(error).rstrip('.')}. {fix}.") from error
        raise


def writing(path: str, room: str = ROOM) -> AbstractContextManager[None]:
    """`explaining`, for a block that writes `path`."""
    return explaining(path, "written", room)


def info(path: str) -> fs.FileInfo:
    """The type, size and date of `path`. If it is not there, the type is `NotFound`."""

    def ask() -> fs.FileInfo:
        system, inner = locate(path)
        found = system.get_file_info(inner)
        if found.type == fs.FileType.NotFound and filesystems.is_hadoop(path):
            filesystems.confirm_absent(system, inner)
            found = system.get_file_info(inner)
        # Arrow's Google client also says "not found" of a folder whose listing has failed.
        unsure = found.type == fs.FileType.NotFound and filesystems.is_google(path)
        return fs.FileInfo(inner, fs.FileType.Directory) if unsure and _google_children(system, inner, False) else found

    with explaining(path, "reached"):
        return retrying(path, "reached", ask)


def exists(path: str) -> bool:
    return bool(info(path).type != fs.FileType.NotFound)


def children(path: str, recursive: bool = False) -> list[fs.FileInfo]:
    """A folder's entries, sorted by name. A folder that is not there has none."""

    def ask() -> list[fs.FileInfo]:
        (system, inner), trusted = locate(path), not filesystems.is_hadoop(path)
        if filesystems.is_google(path):
            return _google_children(system, inner, recursive)
        try:
            return list(system.get_file_info(fs.FileSelector(inner, allow_not_found=trusted, recursive=recursive)))
        except OSError as error:
            if trusted:
                raise
            if exists(path):
                raise OSError(str(error)) from error
            return []

    with explaining(path, "listed"):
        return sorted(retrying(path, "listed", ask), key=lambda entry: entry.base_name)


def _google_children(system: fs.FileSystem, folder: str, recursive: bool) -> list[fs.FileInfo]:
    """List a Google folder from all the objects below it, as Arrow's client shows only folders that have a marker."""
    try:  # `allow_not_found` would also pass over a missing bucket, and a machine that is refused a token
        entries = system.get_file_info(fs.FileSelector(folder, recursive=True))
    except OSError as error:
        if "google::cloud::Status" in str(error):
            raise
        return []
    found: dict[str, fs.FileInfo] = {}
    for entry in entries:
        steps = entry.path.removeprefix(f"{folder}/").split("/")
        for depth in range(1, len(steps) + 1 if recursive else 2):
            path = "/".join((folder, *steps[:depth]))
            found[path] = entry if depth == len(steps) else fs.FileInfo(path, fs.FileType.Directory)
    return list(found.values())


def open_input(path: str, whole: bool = False) -> pa.NativeFile:
    """Open a file's stored bytes, for random access. A remote one reads ahead: at once, if it will be read `whole`."""
    with explaining(path, "read"):
        if is_uri(path := absolute(path)):
            return pa.PythonFile(transfers.download(path, whole), "r")
        return fs.LocalFileSystem().open_input_file(path)


def read_bytes(path: str) -> bytes:
    with open_input(path) as file:
        return bytes(file.read())


def _remove(path: str, method: str) -> None:
    def remove() -> None:
        system, inner = locate(path)
        try:
            getattr(system, method)(inner)
        except OSError:
            # Each store has its own error for what is not there. On some, a folder goes with its last file.
            if not is_uri(path) or exists(path):
                raise

    with explaining(path, "deleted"), suppress(FileNotFoundError):
        retrying(path, "deleted", remove)


def delete(path: str) -> None:
    """Delete a file, if it is there."""
    _remove(path, "delete_file")


def remove_folder(path: str) -> None:
    """Delete a folder and all in it, if it is there."""
    _remove(path, "delete_dir")


def copy(source: str, destination: str) -> None:
    """Copy a file between any two places. It appears whole, or not at all."""
    if is_object_store(destination) and not is_uri(source):
        with writing(destination), open(source, "rb") as file:
            transfers.send(file, destination)
        return
    with open_input(source, whole=True) as old, atomic_output(destination) as new:
        shutil.copyfileobj(old, new, _COPY_BYTES)


def move(source: str, destination: str) -> None:
    """Rename a file within one file system. An object store has to copy it."""
    (system, old), new = locate(source), locate(destination)[1]
    if not is_object_store(source):
        system.create_dir(posixpath.dirname(new))
        system.move(old, new)
        return
    copied = False
    if (info(source).size or 0) <= _MAX_STORE_COPY:
        with suppress(StoreError, NotImplementedError):  # other stores have lower limits
            retrying(destination, "written", partial(system.copy_file, old, new))
            copied = True
    if not copied:
        copy(source, destination)
    delete(source)


def hidden_sibling(path: str) -> str:
    """A new temporary name beside `path`, `.NAME.<random>.tmp`, to write to before renaming."""
    folder, name = posixpath.split(path)
    if not is_uri(path) and os.path.ismount(path):
        raise UsageError(f"{path} is a mount point, which cannot be replaced in one step. Give a new folder inside it.")
    return join(folder, f".{name}.{uuid.uuid4().hex}.tmp")


def is_temporary(name: str) -> bool:
    """Whether it is the name of a `hidden_sibling`."""
    return bool(_HIDDEN.fullmatch(name))


def hidden_siblings(path: str) -> list[str]:
    """List the `hidden_sibling`s of `path` that exist. None are found if its folder cannot be listed."""
    folder, name = posixpath.split(path)
    with suppress(OSError):  # a folder may be writable and not readable
        found = (_HIDDEN.fullmatch(entry.base_name) for entry in children(folder))
        return [join(folder, hidden[0]) for hidden in found if hidden and hidden[1] == name]
    return []


def warn_of_leftovers(path: str) -> None:
    """Warn of temporaries that other jobs have left beside `path`.

    They are not deleted: one may be a running job's, or hold the files that it was replacing. Google Cloud Storage is
    not searched, as that would list all below the folder above, which may be a whole bucket.
    """
    for sibling in () if filesystems.is_google(path) else hidden_siblings(path):
        logging.getLogger("ctrmill").warning(f"{sibling} is another job's unfinished output. Delete it if that died.")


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
    """Open a file to write. It appears at `path` whole when the block ends, or not at all after an error."""
    if is_object_store(path := absolute(path)):
        with writing(path, _UPLOAD_ROOM), transfers.upload(path) as stream:
            yield stream
        return
    with writing(path):
        system, inner = locate(path)
        temporary = hidden_sibling(inner)
        try:
            retrying(path, "written", partial(system.create_dir, posixpath.dirname(inner)))
            with system.open_output_stream(temporary, None) if is_uri(path) else _local_output(temporary) as stream:
                yield stream
            system.move(temporary, inner)
        except BaseException:
            with suppress(OSError):
                system.delete_file(temporary)
            raise


@contextmanager
def _local_output(path: str) -> Iterator[pa.NativeFile]:
    """A new file, flushed to the disk at the end. On Linux it has no name till then, so a kill leaves nothing."""
    try:
        os.stat(_DESCRIPTORS)
        descriptor = os.open(os.path.dirname(path), os.O_TMPFILE | os.O_WRONLY, 0o666)
        opened = f"{_DESCRIPTORS}/{descriptor}"
    except (OSError, AttributeError):
        descriptor, opened = os.open(path, os.O_CREAT | os.O_WRONLY, 0o666), path
    try:
        with pa.OSFile(os.dup(descriptor), "wb") as stream:
            yield stream
        os.fsync(descriptor)
        if opened != path:
            os.link(opened, path, src_dir_fd=descriptor)  # given a descriptor, Python has the link followed
    finally:
        os.close(descriptor)


def write_bytes(path: str, content: bytes) -> None:
    with atomic_output(path) as stream:
        stream.write(content)
