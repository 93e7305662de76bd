"""Finds the `pyarrow.fs` file system of a path or a URI, and retries remote calls after a network fault."""

import errno
import logging
import os
import posixpath
import random
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from threading import Event
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from ctrmill.formats.core.errors import UsageError

T = TypeVar("T")

# Seconds between attempts. A store that has never answered gets the first two, as the fault is then mostly a setting.
RETRY_WAITS = (0.25, 0.5, 1, 2, 4, 8, 16, 30, 30, 30)

ENDPOINTS = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_REGION", "STORAGE_EMULATOR_HOST"  # variables, none secret

_S3 = ("s3", "s3a", "s3n")
_GOOGLE = ("gs", "gcs")
_OBJECT_STORES = (*_S3, *_GOOGLE, "abfs", "abfss")
_HADOOP = ("hdfs", "viewfs")
_SETTINGS = (*ENDPOINTS, "AWS_ACCESS_KEY_ID", "AWS_PROFILE")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(/.*)", re.DOTALL)
_FINAL_ERRORS = {
    *(errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENOTEMPTY, errno.ENAMETOOLONG),
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EINVAL),
}
_REFUSALS = re.compile(
    r"ACCESS_DENIED|ACCESS_KEY_ID|SIGNATURE|NO_SUCH_BUCKET|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|HTTP status (301|40[0134])|Not a regular file|Unable to load lib|INVALID_ARGUMENT|bucket does not exist"
)
_NO_TOKEN = "Could not create a OAuth2 access token"
_GOOGLE_KEYS = (
    "no Google credentials work here. "
    "Set GOOGLE_APPLICATION_CREDENTIALS to a key's file, or run `gcloud auth application-default login`"
)

_answered: set[tuple[str, str]] = set()


class StoreError(OSError):
    """A remote store refused a request, or did not answer. It says nothing against the file's content."""

    errno = errno.EIO


def is_uri(path: str) -> bool:
    return "://" in path


def _root(uri: str) -> tuple[str, str]:
    """A URI's scheme, and its bucket or host."""
    scheme, _, rest = uri.partition("://")
    return scheme, rest.partition("/")[0]


def is_object_store(path: str) -> bool:
    """Whether `path` is on S3, Google or Azure, where a file appears when its upload ends, and cannot be renamed."""
    return is_uri(path) and _root(path)[0] in _OBJECT_STORES


def is_google(path: str) -> bool:
    return is_uri(path) and _root(path)[0] in _GOOGLE


def is_hadoop(path: str) -> bool:
    return is_uri(path) and _root(path)[0] in _HADOOP


def absolute(path: str | os.PathLike[str]) -> str:
    """An absolute path or a normalised URI, which another process in another folder can use."""
    text = os.fspath(path)
    if not (match := _SCHEME.fullmatch(text)):
        return text.rstrip("/") if is_uri(text) else os.path.abspath(os.path.expanduser(text))
    scheme, rest = match[1].lower(), match[2]
    if scheme == "file":
        return os.path.abspath(re.sub("^//(localhost(?=/))?", "", rest))
    if scheme == "dbfs":
        mount = "/" + rest.lstrip("/")
        mount = mount if mount.startswith("/Volumes/") else "/dbfs" + mount
        raise UsageError(f"{text} is a path that only Spark reads. Give its mounted form, {mount}, or an s3:// URI.")
    if rest.startswith("//"):
        return f"{scheme}://{rest[2:].rstrip('/')}"
    if scheme in _HADOOP:  # on the cluster's default name node
        return f"{scheme}://{rest.rstrip('/')}"
    raise UsageError(
        f"{text} is not a whole URI. Write {scheme}:/{rest}, as a string: a pathlib.Path drops the second slash. "
        f"For a local folder of that name, write ./{text}."
    )


def resolve(name: str, folder: str) -> str:
    """The `absolute` form of a path that is written in a file of `folder`. A relative one starts from there."""
    folder, name = absolute(folder), os.path.expanduser(name)
    if is_uri(name) or _SCHEME.fullmatch(name) or name.startswith("/"):
        return absolute(name)
    root = "://".join(_root(folder)) if is_uri(folder) else ""  # a store takes . and .. for names
    return absolute(root + posixpath.normpath(posixpath.join(folder.removeprefix(root) or "/", name)))


def locate(path: str) -> tuple[fs.FileSystem, str]:
    """The file system that holds `path`, and its name there."""
    path = absolute(path)
    if not is_uri(path):
        return fs.LocalFileSystem(), path
    if re.search(r"\?\w+=", path):  # names are joined to a URI's end, and would become part of an option
        raise UsageError(f"A URI takes no options. Set them in the environment: {', '.join(ENDPOINTS)}.")
    try:
        system, top = connect(*_root(path), *map(os.environ.get, _SETTINGS))
    except (pa.ArrowInvalid, ImportError, ValueError) as error:
        raise UsageError(f"{path}: {error}. Give a local path, or an s3://, gs:// or hdfs:// URI.") from error
    inner = path.partition("://")[2].partition("/")[2]
    return system, posixpath.join(top, inner) if inner else top


@cache
def connect(
    scheme: str,
    host: str,
    s3_endpoint: str | None,
    endpoint: str | None,
    region: str | None,
    emulator: str | None = None,
    *_: str | None,
) -> tuple[fs.FileSystem, str]:
    """Return a client, and its path for the URI's root. It is cached, as a new one would fetch credentials again."""
    if scheme in _GOOGLE:
        protocol, _separator, address = (emulator or "").rstrip("/").rpartition("://")
        local = {"anonymous": True, "scheme": protocol or "http", "endpoint_override": address} if address else {}
        # Left to itself, the client tries each call for 15 minutes, and says nothing.
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=4), **local), host
    if scheme not in _S3:
        system, top = fs.FileSystem.from_uri(f"{scheme}://{host}/")
        return system, top.rstrip("/") or "/" * (scheme in _HADOOP)
    if not (endpoint := s3_endpoint or endpoint):
        # AWS_REGION is where the machine is. It serves where the bucket's own cannot be looked up, as in GovCloud.
        with suppress(*([OSError] if region else [])):
            region = fs.resolve_s3_region(host)
    # Arrow's own timeouts, of 1 and 3 seconds, are too short for a busy store.
    timeouts = {"connect_timeout": 10, "request_timeout": 60}
    return fs.S3FileSystem(endpoint_override=endpoint, region=region, allow_delayed_open=True, **timeouts), host


def retrying(path: str, verb: str, call: Callable[[], T], stop: Event | None = None) -> T:
    """Run `call`, which acts on `path`. After a fault that may pass, try again, until `stop` is set.

    A local call is made once. A remote file that is not there raises `FileNotFoundError`, as a local one does.
    """
    if not is_uri(path):
        return call()
    attempt, stop = 0, stop or Event()
    while True:
        try:
            result = call()
        except (OSError, pa.ArrowException) as error:
            cause, known = str(error).partition(" error_info={")[0].strip().rstrip("."), _root(path) in _answered
            refused = _REFUSALS.search(cause)
            final = isinstance(error, FileNotFoundError) or getattr(error, "errno", None) in _FINAL_ERRORS
            if isinstance(error, StoreError | NotImplementedError) or (final and not (refused or _NO_TOKEN in cause)):
                raise
            if _NO_TOKEN in cause and not known:
                raise StoreError(f"{path} cannot be {verb}: {_GOOGLE_KEYS}.") from error
            if refused or attempt == (len(RETRY_WAITS) if known else 2):
                fix = "Check the URI, its endpoint, the network and the credentials"
                raise StoreError(f"{path} cannot be {verb}: {cause}. {fix}.") from error
            if attempt == 3:
                logging.getLogger("ctrmill").warning(f"{path} cannot be {verb} just now: {cause}. Trying again.")
            if stop.wait(RETRY_WAITS[attempt] * random.uniform(0.75, 1.25)):
                raise
            attempt += 1
        else:
            _answered.add(_root(path))
            return result


def confirm_absent(system: fs.FileSystem, inner: str) -> None:
    """Raise `OSError` unless a folder above is seen to lack this path: Arrow's HDFS client calls any fault absence."""
    folder, name = posixpath.split(inner)
    try:
        names = {entry.base_name for entry in system.get_file_info(fs.FileSelector(folder))}
    except OSError as error:
        if folder == inner:
            raise OSError(f"the name node does not answer ({error})") from error
        confirm_absent(system, folder)
        return
    if name in names and system.get_file_info(inner).type == fs.FileType.NotFound:
        raise OSError(f"{inner} is there, but cannot be opened")
