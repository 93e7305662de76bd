"""Removes the versions that nothing needs, and abandoned builds, for `versions gc`."""

import os
import posixpath
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from pyarrow import fs
from rich.console import Group, RenderableType

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError, UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.store import dependent_runs, leases
from ctrmill.formats.store.describe import created_at
from ctrmill.formats.store.manifest import HELD_OUT, SPLITS, Manifest
from ctrmill.formats.store.versions import ID, MANIFEST, Version, read_tags, version_ids

_FOLDERS = (*SPLITS, "rejected", "counts", HELD_OUT)
_NAMES = r"manifest\.json|vocabulary\.parquet|part-\d+(-[0-9a-f]+)?(\.(tfrecord|parquet|txt))?(\.gz|\.zz)?"
_OURS = re.compile(rf"{_NAMES}|\.({_NAMES})\.[0-9a-f]{{32}}\.tmp")  # the second is `atomic_output`'s temporary
_SCRATCH = re.compile(r"\.scratch-[0-9a-f]{32}")
_SCRATCH_LIFETIME = 24 * 3600


@dataclass(frozen=True)
class Decision:
    """Why a version is kept or removed, and its size."""

    version: str
    reason: str
    bytes: int


@dataclass(frozen=True)
class Collected:
    """The result of `versions gc`."""

    dry_run: bool
    removed: tuple[Decision, ...]  # in a dry run, what would be
    kept: tuple[Decision, ...]
    bytes: int

    def __rich__(self) -> RenderableType:
        verb = "would remove" if self.dry_run else "removed"
        rows = [(v.version, verb, v.reason, v.bytes) for v in self.removed]
        rows += [(v.version, "kept", v.reason, v.bytes) for v in self.kept]
        total = f"Freed {self.bytes:,} bytes."
        if self.dry_run:
            total = f"Dry run: --delete would free {self.bytes:,} bytes."
        return Group(terminal.table(("version", "action", "reason", "bytes"), rows), "", total)


class _Needs:
    """Finds the versions that must stay, and why. `reasons` reads the tags, leases and runs' notes afresh each time."""

    def __init__(self, root: str, keep: int, delete: bool) -> None:
        self.root, self.keep, self.delete = root, keep, delete
        self.manifests = {name: self._read(name) for name in version_ids(root)}
        self.nearby = dependent_runs.nearby(root, self.manifests) if self.manifests else {}
        self.older = set(sorted(self.manifests, key=lambda name: -created_at(files.join(root, name)))[keep:])

    def _read(self, name: str) -> Manifest:
        try:
            return Version.at(files.join(self.root, name)).manifest
        except DataError as error:
            raise DataError(f"{error} Until then `gc` cannot tell which versions that one needs.") from None

    def reasons(self) -> dict[str, str]:
        # A job commits, tags and then ends its lease. Reading the leases first, we miss none of the three.
        reasons = dict.fromkeys(leases.held(self.root, delete_expired=self.delete), "in use by a running job")
        tags = read_tags(self.root)
        for name in _folders(self.root):
            if name not in self.manifests and files.exists(files.join(self.root, name, MANIFEST)):
                self.manifests[name] = self._read(name)
        for tag, target in tags.items():
            if target not in self.manifests:
                raise DataError(
                    f"The tag '{tag}' names {target!r:.40}, which is not in {self.root}, so `gc` cannot tell what it "
                    "should keep. Move or delete it with `ctrmill versions tag`."
                )
            reasons.setdefault(target, f"tagged {tag}")
        reasons = self.nearby | dependent_runs.noted(self.root, self.delete) | reasons
        for name in self.manifests.keys() - self.older:
            reasons.setdefault(name, "among the newest")
        # No version needs its ancestors, but they are deleted only if the user has said how many versions to keep.
        for name in () if self.keep else sorted(reasons.keys() & self.manifests.keys()):
            for ancestor in self.manifests[name].lineage:
                reasons.setdefault(ancestor.id, f"ancestor of {name}")
        return reasons


def collect(root: str, keep: int, delete: bool) -> Collected:
    """Find what nothing needs in a store, sparing the newest `keep` versions, and remove it if `delete`."""
    if keep < 0:
        raise UsageError(f"--keep must be 0 or more, not {keep}.")
    needs = _Needs(root, keep, delete)
    if not (needs.manifests or files.exists(files.join(root, leases.FOLDER)) or _folders(root, _SCRATCH)):
        raise UsageError(f"{root} is not a store. Give the folder that was `prepare`'s --out.")
    reasons, removed, kept = needs.reasons(), [], []
    depths = {name: len(manifest.lineage) for name, manifest in needs.manifests.items()}
    for name in sorted(_folders(root), key=lambda name: -depths.get(name, 0)):  # children go before their parents
        folder, finished = files.join(root, name), name in depths
        ours = _our_files(folder)
        if not ours:
            continue
        size = sum(entry.size for entry in ours.values())
        decision = Decision(name, "not needed" if finished else "abandoned build", size)
        reason = reasons.get(name) or _reason_to_spare(folder, ours, needs.manifests.get(name))
        if delete and not reason:
            with leases.lease(root, name, "remove"):
                reasons |= needs.reasons()
                if not (reason := reasons.get(name)):
                    _remove(folder, list(ours))
        if reason:
            kept.append(replace(decision, reason=reason))
        else:
            removed.append(decision)
    removed += _leftovers(root, delete)
    return Collected(not delete, tuple(removed), tuple(kept), sum(decision.bytes for decision in removed))


def _leftovers(root: str, delete: bool) -> Iterator[Decision]:
    """Find the scratch folders that killed jobs left, and remove them if `delete`."""
    for name in _folders(root, _SCRATCH):
        folder = files.join(root, name)
        found = [entry for entry in files.children(folder, recursive=True) if entry.is_file]
        if found and not os.path.islink(folder) and _idle(found) > _SCRATCH_LIFETIME:
            if delete:
                files.remove_folder(folder)
            yield Decision(name, "abandoned scratch", sum(entry.size for entry in found))


def _idle(entries: Iterable[fs.FileInfo]) -> float:
    """Return the seconds since any of these files was written."""
    return time.time() - float(max(entry.mtime.timestamp() for entry in entries))


def _folders(root: str, names: re.Pattern[str] = ID) -> list[str]:
    entries = (entry for entry in files.children(root) if entry.type == fs.FileType.Directory)
    return [entry.base_name for entry in entries if names.fullmatch(entry.base_name)]


def _our_files(folder: str) -> dict[str, fs.FileInfo]:
    """List the files in a version's folder that have names which `prepare` gives. Links to folders are not followed."""
    places = (folder, *(files.join(folder, name) for name in _FOLDERS))
    return {
        files.join(place, entry.base_name): entry
        for place in places
        if not (os.path.islink(folder) or os.path.islink(place) or files.info(place).is_file)
        for entry in files.children(place)
        if entry.is_file and _OURS.fullmatch(entry.base_name) and ("part-" in entry.base_name) == (place != folder)
    }


def _reason_to_spare(folder: str, ours: dict[str, fs.FileInfo], manifest: Manifest | None) -> str | None:
    """Say why an unneeded folder must stay: it holds another version, or is being copied in. Else return None."""
    if manifest:
        return None if manifest.id == posixpath.basename(folder) else f"holds version {manifest.id}"
    # Whoever copies a version into the store takes no lease.
    return "unfinished, and written to just now" if _idle(ours.values()) < leases.LIFETIME else None


def _remove(folder: str, paths: list[str]) -> None:
    """Delete a version's files, the manifest first, so that no reader finds half of it."""
    for path in sorted(paths, key=lambda path: posixpath.basename(path) != MANIFEST):
        files.delete(path)
    for place in (*(files.join(folder, name) for name in _FOLDERS), folder):
        if files.info(place).type == fs.FileType.Directory and not os.path.islink(place) and not files.children(place):
            files.remove_folder(place)
    if files.exists(folder):
        terminal.log.warning(f"{folder} stays, because it holds files that ctrmill did not write.")
