"""The functions of text and of regular expressions. Positions count characters, from 1."""

import re
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.etl.enrich.expressions import lists
from ctrmill.etl.enrich.expressions.casts import INT, TEXT, only
from ctrmill.etl.enrich.expressions.values import Function, Value
from ctrmill.formats.core.columns.arrays import Ints, is_list, join_bytes, ranges, split_bytes
from ctrmill.formats.core.errors import UsageError

_MARK = b"\xff"  # never occurs in UTF-8
_OTHERWISE = "Write it another way, or add that column to the frame before `enrich`."


@cache
def _long_capitals() -> str:
    """The letters, such as ß, whose capital is several letters. Arrow maps each to one."""
    return "".join(letter for letter in map(chr, range(0x10000)) if len(letter.upper()) > 1)


def _upper(value: Value) -> pa.Array:
    texts = value.to(TEXT)
    if pc.string_is_ascii(texts).false_count and pc.match_substring_regex(texts, f"[{_long_capitals()}]").true_count:
        for letter in _long_capitals():
            texts = pc.replace_substring(texts, letter, letter.upper())
    return pc.utf8_upper(texts)


def _lower(value: Value) -> pa.Array:
    texts = value.to(TEXT)
    if pc.string_is_ascii(texts).false_count:
        texts = pc.replace_substring(texts, "İ", "İ".lower())
        texts = pc.replace_substring_regex(texts, r"([\p{Lu}\p{Ll}])Σ($|\PL)", r"\1ς\2")  # at the end of a word
    return pc.utf8_lower(texts)


def _cut(value: Value, starts: Ints, lengths: Ints, *given: Value) -> pa.Array:
    """So many characters from `starts`, which count from 0, or from the end if negative. Null if any `given` is."""
    texts = value.to(TEXT)
    content, offsets = split_bytes(texts)
    letters = np.append(np.flatnonzero(content & 0xC0 != 0x80), len(content))  # where each starts among the bytes
    firsts = np.searchsorted(letters, offsets)
    counts = np.diff(firsts)
    starts = np.where(starts < 0, starts + counts, starts)
    low, high = (letters[firsts[:-1] + at.clip(0, counts)] for at in (starts, starts + lengths.clip(0)))
    places, bounds = ranges(low, high - low)
    valid = np.all([each.is_valid() for each in (texts, *(each.to(INT) for each in given))], axis=0)
    return only(pa.array(valid), join_bytes(content[places], bounds).cast(TEXT))


def _substring(value: Value, start: Value, length: Value | None = None) -> pa.Array:
    at = lists.whole_numbers(start)
    lengths = lists.whole_numbers(length) if length else np.full(len(at), 2**32)
    return _cut(value, at - (at > 0), lengths, start, length or start)


def _end(right: bool, value: Value, length: Value) -> pa.Array:
    lengths = lists.whole_numbers(length)
    return _cut(value, -lengths * right, lengths, length)


def _pad(kernel: Function, value: Value, length: Value, padding: Value | None = None) -> pa.Array:
    width, letter = max(length.constant(int, "length"), 0), padding.constant(str, "padding") if padding else " "
    if len(letter) != 1 or width > 1000:
        raise UsageError("the padding must be one character, and the length at most 1,000.")
    return kernel(pc.utf8_slice_codeunits(value.to(TEXT), 0, width), width, letter)


def _concat(first: Value, *others: Value) -> pa.Array:
    return pc.binary_join_element_wise(*(each.to(TEXT) for each in (first, *others)), "")


def _concat_ws(separator: Value, first: Value, *others: Value) -> pa.Array:
    def joined(value: Value) -> Value:
        """A list's text, which is skipped as a null is if it has no items."""
        filled = pc.greater(pc.list_value_length(lists.compact(value).array), 0)
        return value.giving(only(filled, lists.join(value, separator)))

    parts = (joined(each) if is_list(each.array.type) else each.giving(each.to(TEXT)) for each in (first, *others))
    return lists.join(lists.array(*parts), separator)


def _search(kernel: Function | None, function: Function, value: Value, part: Value) -> pa.Array:
    """Look for a part with Arrow's `kernel` if it is written out, as Arrow needs, and else with NumPy's `function`."""
    if kernel and isinstance(part.literal, str):
        return kernel(value.to(TEXT), part.literal)
    texts, parts = value.to(TEXT), part.to(TEXT)
    found = function(*(np.asarray(each.fill_null("")).astype(np.dtypes.StringDType()) for each in (texts, parts)))
    return only(pc.and_(texts.is_valid(), parts.is_valid()), pa.array(found))


def _replace(value: Value, old: Value, new: Value | None = None) -> pa.Array:
    part, replacement = old.constant(str, "text to replace"), new.constant(str, "replacement") if new else ""
    return pc.replace_substring(value.to(TEXT), part, replacement) if part else value.to(TEXT)


def _split_part(value: Value, separator: Value, index: Value) -> pa.Array:
    texts = value.to(TEXT)
    parts = value.giving(pc.split_pattern(texts, separator.constant(str, "separator")))
    return only(pc.and_(texts.is_valid(), index.to(INT).is_valid()), lists.item(parts, index, 1).array.fill_null(""))


def _regex(pattern: Value, may_be_empty: bool = True) -> str:
    """Check a regular expression. Those that Java and RE2 would both run, to other results, are refused too."""
    regex = pattern.constant(str, "regular expression")
    try:
        pc.match_substring_regex("", regex)
    except pa.ArrowInvalid as error:
        raise UsageError(f"RE2 cannot run the regular expression {regex!r:.60} ({error}). {_OTHERWISE}") from None
    if re.search(r"\[[^\]]*(\[|&&)", re.sub(r"(?s)\\.", "x", regex)):
        raise UsageError(f"the regular expression {regex!r:.60} has [ or && inside a class. {_OTHERWISE}")
    if not may_be_empty and pc.match_substring_regex("x", f"^x(?:{regex})$").as_py():
        raise UsageError(f"the regular expression {regex!r:.60} can match empty text. Use + for *, and [|] for a bar.")
    return regex


def _split(value: Value, pattern: Value) -> pa.Array:
    # Arrow's own split would match ^ again after each cut.
    marked = pc.replace_substring_regex(value.to(TEXT), _regex(pattern, may_be_empty=False), _MARK)
    return pc.split_pattern(marked.cast(pa.binary()), _MARK).cast(pa.list_(TEXT))


def _regexp_extract(value: Value, pattern: Value, group: Value | None = None) -> pa.Array:
    regex, index = _regex(pattern), group.constant(int, "group") if group else 1
    if not 0 <= index <= 8:
        raise UsageError("the group must be from 0 to 8.")
    return pc.replace_substring_regex(value.to(TEXT), f"^(?:(?s:.*?)({regex}))?(?s:.*)$", rf"\{index + 1}")


def _regexp_replace(value: Value, pattern: Value, replacement: Value) -> pa.Array:
    def for_re2(found: re.Match[str]) -> str:
        if found[1] is None and found[2] is None:
            raise UsageError("in a replacement, $ starts a group's number. Put two backslashes before a plain one.")
        return rf"\{found[1]}" if found[1] else found[2].replace("\\", r"\\")

    new = re.sub(r"(?s)\$(\d)|\\(.)|[$\\]", for_re2, replacement.constant(str, "replacement"))
    return pc.replace_substring_regex(value.to(TEXT), _regex(pattern, may_be_empty=not new), new)


FUNCTIONS: dict[str, Function] = {
    "lower": _lower,
    "upper": _upper,
    "length": lambda value: pc.utf8_length(value.to(TEXT)),
    "trim": lambda value: pc.ascii_trim(value.to(TEXT), " "),
    "ltrim": lambda value: pc.ascii_ltrim(value.to(TEXT), " "),
    "rtrim": lambda value: pc.ascii_rtrim(value.to(TEXT), " "),
    "lpad": partial(_pad, pc.utf8_lpad),
    "rpad": partial(_pad, pc.utf8_rpad),
    "concat": _concat,
    "concat_ws": _concat_ws,
    **dict.fromkeys(("substr", "substring"), _substring),
    "left": partial(_end, False),
    "right": partial(_end, True),
    "instr": partial(_search, None, lambda texts, parts: (np.strings.find(texts, parts) + 1).astype(np.int32)),
    "contains": partial(_search, pc.match_substring, lambda texts, parts: np.strings.find(texts, parts) >= 0),
    "startswith": partial(_search, pc.starts_with, np.strings.startswith),
    "endswith": partial(_search, pc.ends_with, np.strings.endswith),
    "replace": _replace,
    "split": _split,
    "split_part": _split_part,
    "like": lambda value, pattern: pc.match_like(value.to(TEXT), pattern.constant(str, "pattern")),
    "ilike": lambda value, pattern: pc.match_like(_lower(value), pattern.constant(str, "pattern").lower()),
    **dict.fromkeys(
        ("rlike", "regexp_like"), lambda value, pattern: pc.match_substring_regex(value.to(TEXT), _regex(pattern))
    ),
    "regexp_extract": _regexp_extract,
    "regexp_replace": _regexp_replace,
}
