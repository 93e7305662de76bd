from dataclasses import dataclass

import pytest

from ctrmill import UsageError
from ctrmill.formats.core.metadata import documents


@dataclass(frozen=True)
class Inner(documents.Document):
    size: int = 0


@dataclass(frozen=True)
class Outer(documents.Document):
    colour: str = ""
    inner: Inner | None = None


def test_each_tables_keys_are_listed_once_after_its_last_unknown_key():
    with pytest.raises(UsageError) as raised:
        documents.check(Outer, {"inner": {"z": 1}, "a (the keys are b": 1, "color": "red", "y": 1}, "file")
    assert set(str(raised.value).removeprefix("file: ").split("; ")) == {
        "unknown key 'inner.z' (the keys are size)",
        "unknown key 'a (the keys are b'",
        "unknown key 'color' (did you mean 'colour'?)",
        "unknown key 'y' (the keys are colour, inner)",
    }
