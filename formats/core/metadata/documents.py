"""Reads users' TOML and our own JSON into plain dataclasses, with every key checked, and writes that JSON.

The dataclasses travel to executors, which have no pydantic, so it is imported only where a document is checked.
"""

import difflib
import json
import tomllib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import field, fields, is_dataclass
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any, ClassVar, TypeVar, cast

from ctrmill.formats.core.errors import CtrmillError, DataError, UsageError, blaming_stored
from ctrmill.formats.core.metadata.digests import digest
from ctrmill.formats.core.storage import files

MAX_BYTES = 256 << 20

T = TypeVar("T")


class Document:
    """Base of the dataclasses that are read from files: unknown keys and loose types are errors."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "strict": True, "allow_inf_nan": False}


def omit_default(default: T) -> T:
    """A dataclass field that `write_json` leaves out at its default. Use it for a key that is added after a release."""
    return field(default=default, metadata={"omit_default": True})


def content_of(value: Any) -> Any:
    """`dataclasses.asdict`, less the `omit_default` fields that are at their defaults."""
    if is_dataclass(value):
        omitted = {key.name: key.default for key in fields(value) if key.metadata.get("omit_default")}
        pairs = ((key.name, getattr(value, key.name)) for key in fields(value))
        return {name: content_of(own) for name, own in pairs if not (name in omitted and own == omitted[name])}
    if isinstance(value, dict):
        return {key: content_of(own) for key, own in value.items()}
    return list(map(content_of, value)) if isinstance(value, tuple | list) else value


@cache
def _adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


def check(kind: type[T], content: object, source: str, error: type[CtrmillError] = UsageError) -> T:
    """Validate parsed TOML or JSON as the dataclass `kind`. A `ValueError` from `__post_init__` is reported too."""
    import pydantic

    adapter = _adapter(cast(Hashable, kind))
    try:
        return cast(T, adapter.validate_json(json.dumps(content, default=str)))
    except pydantic.ValidationError as invalid:
        schema = adapter.json_schema()
        causes, hints = zip(*(_describe(fault, schema) for fault in invalid.errors()[:5]), strict=True)
        # Faults in one table share a hint, which is shown after the last of them.
        faults = [cause + hints[at] * (hints[at] not in hints[at + 1 :]) for at, cause in enumerate(causes)]
        raise error(f"{source}: {'; '.join(faults)}") from None


def _keys(schema: Mapping[str, Any], part: Mapping[str, Any], place: Sequence[str | int]) -> set[str]:
    """The keys that the table at `place` may have. `place` starts from this `part` of the JSON `schema`."""
    if "$ref" in part:
        return _keys(schema, schema["$defs"][part["$ref"].rpartition("/")[2]], place)
    if "anyOf" in part:
        return set().union(*(_keys(schema, choice, place) for choice in part["anyOf"]))
    if not place:
        return set(part.get("properties", ()))
    inner = part.get("properties", {}).get(place[0]) or part.get("items") or part.get("additionalProperties")
    return _keys(schema, inner, place[1:]) if isinstance(inner, dict) else set()


def _describe(fault: Mapping[str, Any], schema: Mapping[str, Any]) -> tuple[str, str]:
    """One of pydantic's errors in words, and a hint that lists the table's keys, or ""."""
    place = ".".join(map(str, fault["loc"]))
    if fault["type"] == "unexpected_keyword_argument":
        known = _keys(schema, schema, fault["loc"][:-1])
        spellings = {key.partition("_")[0]: key for key in sorted(known, reverse=True)} | {key: key for key in known}
        if near := difflib.get_close_matches(str(fault["loc"][-1]), spellings, 1, 0.7):
            return f"unknown key '{place}' (did you mean '{spellings[near[0]]}'?)", ""
        return f"unknown key '{place}'", f" (the keys are {', '.join(sorted(known))})"
    if fault["type"] == "missing":
        return f"'{place}' is missing", ""
    if fault["type"] == "value_error":
        return (f"{place}: " if place else "") + str(fault["ctx"]["error"]), ""
    return f"{place}: {fault['msg']}, not {fault['input']!r:.60}", ""


def _read(path: str, error: type[CtrmillError]) -> bytes:
    if (files.info(path).size or 0) > MAX_BYTES:
        raise error(f"{path} is over {MAX_BYTES >> 20} MB, the limit for settings and manifests. Check the path.")
    return files.read_bytes(path)


def presets(package: str) -> dict[str, Traversable]:
    """The TOML files in the folder `presets` of one of ctrmill's packages, such as "train.models", by name."""
    entries = resources.files("ctrmill").joinpath(*package.split("."), "presets").iterdir()
    return dict(sorted((entry.name.removesuffix(".toml"), entry) for entry in entries if entry.name.endswith(".toml")))


def read_toml(name: files.Location, package: str | None = None, advice: str = "") -> dict[str, Any]:
    """Parse the preset of that name in `package`, or else the user's own file. `advice` ends the error for neither."""
    known = presets(package) if package else {}
    if isinstance(name, str) and name in known:
        return tomllib.loads(known[name].read_text(encoding="utf-8"))
    path = files.absolute(name)
    if not files.info(path).is_file:
        if not known:
            raise UsageError(f"{name} is not a file. Check the path.")
        raise UsageError(
            f"'{name}' is neither a file nor a preset. The presets are: {', '.join(known)}. {advice}".strip()
        )
    try:
        return tomllib.loads(_read(path, UsageError).decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid TOML in UTF-8: {error}") from None


def read_json(kind: type[T], path: str, layout: int, upgrade: Callable[[object], object] | None = None) -> T:
    """Read a stored document. One with a later `layout` is refused, and one with an earlier goes through `upgrade`."""
    with blaming_stored(path):
        try:
            content = json.loads(_read(path, DataError))
        except FileNotFoundError:
            raise DataError(f"{path} is missing. Restore it from a copy, or build it again.") from None
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is damaged: {error}. Restore it from a copy, or build it again.") from None
        found = content.get("layout") if isinstance(content, dict) else None
        if isinstance(found, int) and found > layout:
            raise DataError(f"{path} has layout {found}, and this ctrmill reads up to {layout}. Upgrade ctrmill.")
        promised = content.pop("checksum", None) if isinstance(content, dict) else None
        current = upgrade(content) if upgrade and found != layout else content
        document = check(kind, current, f"{path} is damaged", DataError)
        if promised is not None and promised != digest(content):
            raise DataError(f"{path} is damaged: its checksum differs. Restore it from a copy, or build it again.")
        return document


def write_json(path: str, document: Any, *, checksum: bool = False) -> None:
    """Write a dataclass, whole or not at all. With a `checksum`, `read_json` notices any change to the file."""
    content = content_of(document)
    if checksum:
        content["checksum"] = digest(content)
    text = json.dumps(content, indent=1, ensure_ascii=False, allow_nan=False)
    files.write_bytes(path, text.encode() + b"\n")
