"""Keeps the small models and vocabularies that were loaded last, so that the next call in this process reuses them."""

from collections.abc import Callable
from typing import Any, TypeVar

from ctrmill.formats.core.storage import files

KEPT, KEPT_BYTES = 8, 512 << 20  # the most that stay, and the most that their files take together

T = TypeVar("T")

_kept: list[tuple[object, int, Any]] = []  # a key, a size and what was loaded. The latest to be used comes first


def load_once(folder: str, key: object, load: Callable[[], T]) -> T:
    """Call `load`, or give its earlier result for an equal `key` if no file in `folder` has changed since."""
    held = [(each.path, each.size or 0, each.mtime_ns) for each in files.children(folder)]
    key, size = (folder, held, key), sum(size for _, size, _ in held)
    earlier, others = [each for each in _kept if each[0] == key], [each for each in _kept if each[0] != key][: KEPT - 1]
    while others and size + sum(each[1] for each in others) > KEPT_BYTES:
        others.pop()
    _kept[:] = others  # which frees memory before more is taken
    found: T = earlier[0][2] if earlier else load()
    _kept[:0] = [(key, size, found)] if size <= KEPT_BYTES else []
    return found
