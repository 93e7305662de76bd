"""Turns settings into the JSON, and the SHA-256, that version ids and encoding digests are made from.

Runs name their data by these digests, so the same request must give the same digest in every release. The keys below
are those of the first release, and are always written. Any other key is written only when it is not at its default, so
adding an option changes no existing id. Never edit the table: `tests/released` holds ids that depend on it.
"""

import hashlib
import json
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

_GROUP = "fields min_count max_values hash_buckets"
_ALWAYS_WRITTEN = {
    "recipe": "columns labels keys weight min_count max_values first_id rare_is_missing numbers categories lists "
    "crosses plain_text sequences features",
    "numbers": f"{_GROUP} transform default quantiles fit_max clamp",
    "categories": f"{_GROUP} default",
    "lists": f"{_GROUP} separator max_items",
    "crosses": f"{_GROUP} name",
    "sequences": "by order",
    "features": "label dense sparse crosses int32 part_digits",
    "reading": "separator header quotes columns skip_columns pad_rows decimal encoding unlabelled",
    "prepare": "format split split_by parts eval_parts shuffle seed negative_rate frozen",
}


def _default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()


def canonical(settings: Any, section: str) -> Any:
    """Turn a dataclass of settings into JSON values. `section` is its key in `_ALWAYS_WRITTEN`, such as `recipe`."""
    if isinstance(settings, tuple):
        return [canonical(item, section) for item in settings]
    if isinstance(settings, dict):
        return {key: canonical(value, section) for key, value in settings.items()}
    if not is_dataclass(settings):
        return settings
    keys = _ALWAYS_WRITTEN.get(section, "").split()
    keys += [f.name for f in fields(settings) if f.name not in keys and getattr(settings, f.name) != _default(f)]
    return {key: canonical(getattr(settings, key), key) for key in keys}


def digest(content: object) -> str:
    """The SHA-256 of JSON values, in hex. The order of keys does not matter."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
