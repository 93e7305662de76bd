"""Opens and commits dataset versions. A store is a folder of them, with tags that name them."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ctrmill.formats.core.columns.batch import Batch
from ctrmill.formats.core.errors import DataError, UsageError, blaming_stored
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.storage import files
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.records import parts
from ctrmill.formats.records.parts import Part
from ctrmill.formats.store.manifest import HELD_OUT, LAYOUT, Manifest, Split, upgrade

MANIFEST = "manifest.json"
VOCABULARY = "vocabulary.parquet"
ID_DIGITS = 16

ID = re.compile(f"[0-9a-f]{{{ID_DIGITS}}}")
TAG = re.compile("[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


@dataclass(frozen=True)
class Version:
    """A committed version: its folder and its manifest."""

    path: str
    manifest: Manifest

    @staticmethod
    def at(path: str) -> "Version":
        return Version(path, documents.read_json(Manifest, files.join(path, MANIFEST), LAYOUT, upgrade))

    @property
    def parts(self) -> tuple[Part, ...]:
        """Every file that the manifest lists."""
        return (*(part for split in self.manifest.splits.values() for part in split.parts), *self.manifest.files)

    @cached_property
    def vocabulary(self) -> str:
        """The vocabulary's path. Raises `StoredError` if the file is damaged, which could swap ids unnoticed."""
        for part in self.manifest.files:
            if part.path == VOCABULARY:
                part.check(self.path)
        return files.join(self.path, VOCABULARY)

    @cached_property
    def recipe(self) -> Recipe:
        with blaming_stored(self.path):
            return documents.check(Recipe, self.manifest.recipe, f"{self.path} has a damaged recipe", DataError)

    def beside(self, later: Manifest) -> "Version":
        """Return this version as it is read together with `later`: with no held-out rows if that carried them over."""
        inputs = (*later.inputs, *(log for each in later.lineage for log in each.inputs))
        if not any(log.carried and f"/{self.manifest.id}/{HELD_OUT}/" in log.path for log in inputs):
            return self
        splits = self.manifest.splits | {"valid": Split(), "test": Split()}
        return replace(self, manifest=replace(self.manifest, splits=splits))

    def read(self, part: Part) -> Iterator[Batch]:
        """Yield a part's rows, in order. Raises `StoredError` if the part is damaged."""
        manifest = self.manifest
        return parts.read_part(self.path, part, manifest.schema, manifest.format, manifest.compression)


def version_ids(store: str) -> list[str]:
    """List a store's committed versions. A folder with no manifest is an unfinished build, and is left out."""
    names = (entry.base_name for entry in files.children(store))
    return [name for name in names if ID.fullmatch(name) and files.exists(files.join(store, name, MANIFEST))]


def require_versions(store: str) -> list[str]:
    """Like `version_ids`, but raise `UsageError` if the store has none."""
    if files.info(store).is_file:
        raise UsageError(
            f"{store} is a file, and not a dataset version. `ctrmill prepare` makes one from logs; for a trained "
            "model to be measured on it, add --vocabulary DATASET."
        )
    if ids := version_ids(store):
        return ids
    inner = files.join(store, "data")  # as `ctrmill run` lays it out
    fix = f"Did you mean {inner}?" if files.exists(files.join(inner, "tags")) else "Give `prepare`'s --out."
    raise UsageError(f"{store} holds no finished dataset version. {fix}")


def read_tags(store: str) -> dict[str, str]:
    """Map each of a store's tags to its version's id."""
    folder = files.join(store, "tags")
    names = (entry.base_name for entry in files.children(folder) if entry.is_file and TAG.fullmatch(entry.base_name))
    return {name: files.read_bytes(files.join(folder, name)).decode(errors="replace").strip() for name in names}


def write_tag(store: str, tag: str, version_id: str) -> None:
    files.write_bytes(files.join(store, "tags", tag), f"{version_id}\n".encode())


def _clear_temporaries(folder: str) -> None:
    """Delete the unfinished files of a killed build. They predate every finished file, and a running job's do not."""
    if files.is_object_store(folder):
        return
    found = [entry for entry in files.children(folder, recursive=True) if entry.is_file]
    began = min((entry.mtime for entry in found if not files.is_temporary(entry.base_name)), default=None)
    for entry in found:
        if began and files.is_temporary(entry.base_name) and entry.mtime <= began:
            files.delete(files.join(folder, posixpath.relpath(entry.path, files.locate(folder)[1])))


def commit(store: str, manifest: Manifest) -> Version:
    """Publish a version whose files are all in place, unless another job has, and make it the store's `latest`."""
    path = files.join(store, manifest.id)
    if not files.exists(files.join(path, MANIFEST)):
        _clear_temporaries(path)
        documents.write_json(files.join(path, MANIFEST), manifest, checksum=True)
    # Rows for scoring must not take the place of the version that `fit STORE` and `--parent STORE` mean.
    if not manifest.settings.get("frozen") or "latest" not in read_tags(store):
        write_tag(store, "latest", manifest.id)
    return Version(path, manifest)


def open_version(dataset: files.Location) -> Version:
    """Open a version by its folder, `STORE@tag`, `STORE@id-prefix`, or `STORE` for its latest."""
    store, name = files.absolute(dataset), "latest"
    if files.exists(files.join(store, MANIFEST)):
        return Version.at(store)
    if "@" in posixpath.basename(store) and not files.exists(store):
        store, _, name = store.rpartition("@")
        store = store.rstrip("/")
    ids = require_versions(store)
    tagged = read_tags(store).get(name)
    if tagged is not None and tagged not in ids:
        raise DataError(
            f"The tag '{name}' of {store} names {tagged!r:.40}, which is not there. Set it with `ctrmill versions tag`."
        )
    matches = [tagged] if tagged else [found for found in ids if name and found.startswith(name)]
    if len(matches) != 1:
        cause = "names several versions" if matches else "names no version"
        raise UsageError(f"'{name}' {cause} of {store}. `ctrmill versions list {store}` shows them.")
    return Version.at(files.join(store, matches[0]))
