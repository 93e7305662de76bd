"""`ctrmill versions`: list, show, diff, verify, tag and gc."""

from typing import Annotated

from ctrmill.formats.core.storage import files
from ctrmill.formats.store import describe, diff, gc, tags, verify
from ctrmill.formats.store.versions import open_version
from ctrmill.jobs.flags import Dataset, Flag, Location

Store = Annotated[Location, Flag("A store: the folder that was `prepare`'s --out.")]


def list_versions(store: Store) -> describe.VersionList:
    """List a store's versions, newest first."""
    return describe.listing(files.absolute(store))


def show_version(dataset: Dataset) -> describe.VersionDescription:
    """Show a version's settings, lineage and logs, and each field's missing rate, rare rate and coverage."""
    return describe.describe(open_version(dataset))


def diff_versions(a: Dataset, b: Dataset) -> diff.VersionDiff:
    """Compare two versions: settings, rows, click rate, and each field's vocabulary and drift."""
    return diff.difference(open_version(a), open_version(b))


def verify_version(dataset: Dataset) -> verify.Verified:
    """Check every digest and count of a version. Any fault is named, and the exit code is 3."""
    return verify.verify(open_version(dataset))


def tag_version(
    dataset: Dataset,
    tag: Annotated[str, Flag("Up to 64 of A-Z a-z 0-9 . _ -")],
    *,
    delete: Annotated[bool, Flag("Delete the tag. DATASET is then the store.")] = False,
) -> tags.Tagged:
    """Name a version, so that STORE@TAG finds it and `gc` keeps it. A tag that exists is moved."""
    return tags.delete_tag(files.absolute(dataset), tag) if delete else tags.set_tag(dataset, tag)


def gc_versions(
    store: Store,
    *,
    keep: Annotated[int, Flag("Keep this many of the newest versions. Without it, ancestors are kept.", "N")] = 0,
    delete: Annotated[bool, Flag("Really remove them. Without this, it is a dry run.")] = False,
) -> gc.Collected:
    """Remove abandoned builds, and versions that no tag, run or running job needs."""
    return gc.collect(files.absolute(store), keep, delete)
