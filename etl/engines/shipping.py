"""Zips ctrmill's code for Spark's executors, and checks that they have the libraries and files that tasks need."""

import hashlib
import io
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

import pyarrow as pa

NEEDS = (
    "They need the driver's version of Python, with numpy, numba, pyarrow and google-crc32c. "
    "Install those, or name another Python with PYSPARK_PYTHON."
)


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """Make the zip file's folder. It lasts as long as the process, as executors that join later fetch from it."""
    return tempfile.TemporaryDirectory(prefix="ctrmill-")


def _modules(entry: Traversable, path: str) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of each module and preset below `entry`, which may itself be in a zip file."""
    if entry.is_dir():
        for child in sorted(entry.iterdir(), key=lambda child: child.name):
            yield from _modules(child, f"{path}/{child.name}")
    elif path.endswith((".py", ".toml")):
        yield path, entry.read_bytes()


@cache
def package() -> str:
    """Write the zip file, and return its path. The name is a digest, so a session accepts it more than once."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for module, source in _modules(resources.files("ctrmill"), "ctrmill"):
            archive.writestr(zipfile.ZipInfo(module), source)
    path = Path(_folder().name, f"ctrmill-{hashlib.sha256(content.getvalue()).hexdigest()[:16]}.zip")
    path.write_bytes(content.getvalue())
    return str(path)


def probe(paths: dict[str, str]) -> Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]:
    """Make a task that yields a message if a library or a file is missing. `paths` maps files to their shown names."""

    def task(_: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        import platform
        import sys
        from importlib.util import find_spec

        place = f"{sys.executable} on {platform.node()}"
        if lacking := [name for name in ("numpy", "numba", "google_crc32c") if not find_spec(name)]:
            yield pa.record_batch({"fault": [f"Spark's executors lack {', '.join(lacking)} ({place}). {NEEDS}"]})
            return
        from ctrmill.formats.core.storage import files

        for path, name in paths.items():
            try:
                cause = None if files.exists(path) else "it is not there"
            except OSError as error:
                cause = str(error)
            if cause:
                fault = (
                    f"The driver sees {name}, but an executor on {platform.node()} does not: {cause}. Put logs and "
                    "stores where all machines reach them, such as S3 or a shared mount, and give executors the keys."
                )
                yield pa.record_batch({"fault": [fault]})
                return

    return task
