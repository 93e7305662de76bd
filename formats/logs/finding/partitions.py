"""Reads columns from the names of partition folders, such as day=2024-01-31, and tests --where on them."""

import difflib
import operator
import re
from collections.abc import Iterable, Mapping
from contextlib import closing
from decimal import Decimal
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from ctrmill.formats.core.errors import UsageError

_NULL = "__HIVE_DEFAULT_PARTITION__"
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_WORD = r"""(?:'(?:[^']|'')*+'|"[^"]*"|`[^`]*`|[\w.:/+-]++)"""
_TEST = re.compile(
    rf"""(?ix) (?P<name>{_WORD}) \s* (?: (?P<sign>[<>=!]=|<>|[<>=]) | (?:is\s+)? (?P<negated>not\s+)? )
    (?P<values> (?(sign) \s* {_WORD} | (?: (?P<null>null\b) | (?P<between>between\b) \s*{_WORD}\s* and\b \s*{_WORD}
    | in \s* \( \s*{_WORD} (?:\s*,\s*{_WORD})* \s* \) )))"""
)
_COMPARISONS = {
    **dict.fromkeys(("=", "=="), operator.eq),
    **dict.fromkeys(("!=", "<>"), operator.ne),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_EXAMPLE = "day >= '2024-01-01' and country in ('FR', 'US')"


def values(path: str, top: str = "") -> dict[str, str | None]:
    """The partition columns of a file: from the folders on its path, or only from those below `top`."""
    pairs = (folder.partition("=") for folder in path.removeprefix(top).split("/")[:-1])
    return {unquote(name): None if value == _NULL else unquote(value) for name, sign, value in pairs if name and sign}


def names(paths: Iterable[str], top: str = "") -> list[str]:
    """The partition columns of any of the files."""
    return list(dict.fromkeys(name for path in paths for name in values(path, top)))


class Condition:
    """A parsed --where. Raises `UsageError` unless it is tests of columns, joined by and, or, not and parentheses.

    Each comparison is made here, and SQLite joins their results, so that a null behaves as it does in SQL.
    """

    def __init__(self, text: str) -> None:
        self._comparisons: list[tuple[str, str, str]] = []  # each a column, a sign or "null", and a value
        self._logic = _TEST.sub(self._placeholders, text)  # such as "? and not ?"
        if stray := re.sub(r"(?i)\b(and|or|not)\b|[()]", " ", _TEST.sub(" ", text)).strip():
            raise UsageError(f"--where: {stray!r:.60} is not a whole test. A condition looks like: {_EXAMPLE}")
        self._holds({})

    def _placeholders(self, test: re.Match[str]) -> str:
        """Note the comparisons of one test, and return its SQL, with a ? for each of them."""
        words = list(map(_unquoted, re.findall(_WORD, test["values"])))
        if test["between"]:
            pairs, logic = [(">=", words[1]), ("<=", words[3])], "? and ?"
        elif test["sign"] or test["null"]:
            pairs, logic = [(test["sign"] or "null", words[0])], "?"
        else:
            pairs, logic = [("=", word) for word in words[1:]], f"1 in ({', '.join('?' * len(words[1:]))})"
        self._comparisons += [(_unquoted(test["name"]), *pair) for pair in pairs]
        return f" ({'not' * bool(test['negated'])} ({logic})) "

    def _holds(self, own: Mapping[str, str | None]) -> object:
        """1 or 0; or None if that depends on a value that is null, or that `own` lacks."""
        found = {name.lower(): value for name, value in own.items()}
        results = (
            _compare(name, found[name.lower()], sign, wanted) if name.lower() in found else None
            for name, sign, wanted in self._comparisons
        )
        return _evaluate(self._logic, tuple(results))

    def is_met(self, own: Mapping[str, str | None], path: str) -> bool:
        """Whether a file's partition values meet it. Raises `UsageError` if a column that it names is not there."""
        known = set(map(str.lower, own))
        if absent := next((name for name, _, _ in self._comparisons if name.lower() not in known), None):
            near = difflib.get_close_matches(absent, list(own), 1)
            listed = f"Its partition columns are: {', '.join(own) or 'none'}."
            raise UsageError(
                f"--where: '{absent}' is not a partition column of {path}. "
                f"{f'Did you mean {near[0]!r}?' if near else listed} --where chooses among partitions "
                "such as day=3, and does not filter the rows of a file."
            )
        return self._holds(own) == 1

    def may_be_met(self, folder: str) -> bool:
        """Whether files in or below a folder may meet it, as far as the folder's own path tells."""
        return self._holds(values(f"{folder}/")) != 0


def _unquoted(word: str) -> str:
    return word[1:-1].replace("''", "'") if word[0] in "'\"`" else word


def _compare(name: str, value: str | None, sign: str, wanted: str) -> bool | None:
    """Compare a partition's value with `wanted`: as numbers if both are, so hour=09 equals 9; or else as text."""
    if sign == "null" or value is None:
        return value is None if sign == "null" else None
    pair: list[Any] = [value, wanted]
    if all(map(_NUMBER.fullmatch, pair)):
        pair = [Decimal(each) for each in pair]
    elif _COMPARISONS[sign] not in (operator.eq, operator.ne):
        # As text, 2024-1-9 would follow 2024-1-10, and 20240101 would follow 2024-12-31.
        shapes = [re.sub(r"\d", "0", each) for each in pair]
        if all(shape[:1] == "0" for shape in shapes) and not max(shapes, key=len).startswith(min(shapes, key=len)):
            raise UsageError(f"--where cannot order '{wanted}' and {name}={value}. Spell it as the folders do.")
    return bool(_COMPARISONS[sign](*pair))


@lru_cache(1024)
def _evaluate(logic: str, results: tuple[bool | None, ...]) -> object:
    import sqlite3

    try:
        with closing(sqlite3.connect(":memory:")) as database:
            return database.execute(f"select {logic}", results).fetchone()[0]
    except (sqlite3.Error, MemoryError) as error:
        raise UsageError(f"--where is not a whole condition: {error}. One looks like: {_EXAMPLE}") from None
