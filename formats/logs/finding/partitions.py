"""Reads columns from the names of partition folders, such as day=2024-01-31, and tests --where on them."""

import difflib
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from ctrmill.formats.core.errors import UsageError

MAX_NESTING = 50

Values = Mapping[str, str | None]
Test = Callable[[Values], float]  # SQL's three truths: 0, 1, and _UNKNOWN where a partition's value is null

_UNKNOWN = 0.5
_OPEN = "\0"  # stands for a value that folders further down will give
_NULL = "__HIVE_DEFAULT_PARTITION__"
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_TOKEN = re.compile(r"""'(?:[^']|'')*'|"[^"]*"|`[^`]*`|[<>=!]=|<>|[\w.:/+-]+|\S""")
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


def condition(text: str) -> Callable[[Values, str], bool]:
    """Parse --where into a test of a file's partition values. The test's second argument is its path, for errors."""
    parser = _Parser(text)
    test = parser.parse()

    def meets(own: Values, path: str) -> bool:
        found = {name.lower(): value for name, value in own.items()}
        for name in parser.names:
            if name.lower() not in found:
                near = difflib.get_close_matches(name, list(own), 1)
                listed = f"Its partition columns are: {', '.join(own) or 'none'}."
                raise UsageError(
                    f"--where: '{name}' is not a partition column of {path}. "
                    f"{f'Did you mean {near[0]!r}?' if near else listed} --where chooses among partitions "
                    "such as day=3, and does not filter the rows of a file."
                )
        return test(found) == 1

    return meets


def may_meet(folder: str, text: str | None) -> bool:
    """Whether files in or below a folder may meet a condition, as far as the folder's own path tells."""
    if text is None:
        return True
    parser = _Parser(text)
    test, found = parser.parse(), {name.lower(): value for name, value in values(f"{folder}/").items()}
    return test({name.lower(): _OPEN for name in parser.names} | found) > 0


def _comparison(name: str, sign: str, wanted: str) -> Test:
    """A test that compares a partition with `wanted`: as numbers if both are, so hour=09 equals 9; or else as text."""

    def test(found: Values) -> float:
        value = found[name.lower()]
        if value is None or value == _OPEN:
            return _UNKNOWN
        pair: list[Any] = [value, wanted]
        numbers = [bool(_NUMBER.fullmatch(each)) for each in pair]
        if all(numbers):
            pair = [Decimal(each) for each in pair]
        elif _COMPARISONS[sign] not in (operator.eq, operator.ne):
            # As text, 2024-1-9 would follow 2024-1-10, and 20240101 would follow 2024-12-31.
            shapes = [re.sub(r"\d", "0", each) for each in pair]
            if all(shape[:1] == "0" for shape in shapes) and not max(shapes, key=len).startswith(min(shapes, key=len)):
                raise UsageError(f"--where cannot order '{wanted}' and {name}={value}. Spell it as the folders do.")
        return float(_COMPARISONS[sign](*pair))

    return test


def _joined(join: Callable[[Iterable[float]], float], tests: Sequence[Test]) -> Test:
    return lambda found: join(test(found) for test in tests)


def _negated(test: Test, negate: bool = True) -> Test:
    return (lambda found: 1 - test(found)) if negate else test


class _Parser:
    """Reads comparisons, `in`, `between` and `is null`, joined by `and`, `or`, `not` and parentheses."""

    def __init__(self, condition: str) -> None:
        self._tokens = _TOKEN.findall(condition)[::-1]
        self.names: list[str] = []  # the columns that it has met

    def parse(self) -> Test:
        test = self._expression(0)
        if self._tokens:
            raise self._expected("'and', 'or' or the end")
        return test

    def _expected(self, what: str) -> UsageError:
        found = f"{self._tokens[-1]!r:.40}" if self._tokens else "the end"
        return UsageError(f"--where: expected {what}, but found {found}. A condition looks like: {_EXAMPLE}")

    def _accept(self, word: str) -> bool:
        return bool(self._tokens and self._tokens[-1].lower() == word and self._tokens.pop())

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            raise self._expected(f"'{word}'")

    def _word(self, what: str) -> str:
        if not (self._tokens and re.fullmatch(r"""['"`].+|[\w.:/+-]+""", self._tokens[-1], re.DOTALL)):
            raise self._expected(what)
        token: str = self._tokens.pop()
        return token[1:-1].replace("''", "'") if token[0] in "'\"`" else token

    def _expression(self, depth: int) -> Test:
        choices = [[self._term(depth)]]
        while (both := self._accept("and")) or self._accept("or"):
            if not both:
                choices.append([])
            choices[-1].append(self._term(depth))
        return _joined(max, [_joined(min, tests) for tests in choices])

    def _term(self, depth: int) -> Test:
        if depth > MAX_NESTING:
            raise UsageError(f"--where is nested over {MAX_NESTING} deep, the limit.")
        if self._accept("not"):
            return _negated(self._term(depth + 1))
        if self._accept("("):
            test = self._expression(depth + 1)
            self._expect(")")
            return test
        self.names.append(name := self._word("a partition column"))
        if self._accept("is"):
            negate = self._accept("not")
            self._expect("null")
            return _negated(lambda found: {None: 1, _OPEN: _UNKNOWN}.get(found[name.lower()], 0), negate)
        if self._tokens and self._tokens[-1] in _COMPARISONS:
            return _comparison(name, self._tokens.pop(), self._word("a value"))
        negate = self._accept("not")
        return _negated(self._in_or_between(name), negate)

    def _in_or_between(self, name: str) -> Test:
        if self._accept("between"):
            low = _comparison(name, ">=", self._word("a value"))
            self._expect("and")
            return _joined(min, [low, _comparison(name, "<=", self._word("a value"))])
        if not self._accept("in"):
            raise self._expected("a comparison, 'in', 'between' or 'is'")
        self._expect("(")
        tests = [_comparison(name, "=", self._word("a value"))]
        while self._accept(","):
            tests.append(_comparison(name, "=", self._word("a value")))
        self._expect(")")
        return _joined(max, tests)
