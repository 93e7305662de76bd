"""Sets and deletes tags, for `versions tag`."""

import posixpath
from dataclasses import dataclass

from rich.console import RenderableType

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.storage import files
from ctrmill.formats.store import leases
from ctrmill.formats.store.versions import ID, MANIFEST, TAG, open_version, read_tags, write_tag


@dataclass(frozen=True)
class Tagged:
    """The result of `versions tag`."""

    tag: str
    version: str | None  # None once deleted
    previous: str | None

    def __rich__(self) -> RenderableType:
        now = f"names {self.version}" if self.version else "is deleted"
        before = f" It named {self.previous}." if self.previous not in (None, self.version) else ""
        return terminal.plain(f"The tag {self.tag} {now}.{before}")


def set_tag(dataset: files.Location, tag: str) -> Tagged:
    """Point a tag at a version, which must lie in a store. A tag that exists is moved."""
    if not TAG.fullmatch(tag) or ID.fullmatch(tag):
        raise UsageError(
            f"{tag!r:.80} cannot be a tag. Use up to 64 of A-Z a-z 0-9 . _ -, start with a letter or a digit, "
            "and do not spell a version's id."
        )
    version = open_version(dataset)
    root, name = posixpath.split(version.path)
    with leases.in_use(version.path):
        if name != version.manifest.id or not files.exists(files.join(version.path, MANIFEST)):
            raise UsageError(
                f"{version.path} is not in a store, where its folder would be STORE/{version.manifest.id}."
            )
        previous = read_tags(root).get(tag)
        write_tag(root, tag, name)
    return Tagged(tag, name, previous)


def delete_tag(root: str, tag: str) -> Tagged:
    """Delete a tag of the store `root`. `latest` is refused."""
    tags = read_tags(root)
    if tag not in tags:
        raise UsageError(
            f"{root} has no tag {tag!r:.80}. Give the store's folder; `ctrmill versions list` shows its tags."
        )
    if tag == "latest":
        raise UsageError("`latest` is what a bare STORE means, so it cannot be deleted. Move it to another version.")
    files.delete(files.join(root, "tags", tag))
    return Tagged(tag, None, tags[tag])
