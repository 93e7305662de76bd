"""Parses an expression into a tree of names, literals and calls. Only this module imports sqlglot, and only on use."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypeAlias

from ctrmill.formats.core.errors import UsageError

MAX_CHARACTERS, MAX_BRACKETS, MAX_DEPTH = 20_000, 20, 100

_SPLIT = "Split it into several columns."
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "mod": "%", "intdiv": "div", "dpipe": "concat"}
_OPERATORS |= {"eq": "=", "neq": "!=", "lt": "<", "lte": "<=", "gt": ">", "gte": ">=", "nullsafeeq": "<=>", "is": "<=>"}
_OPERATORS |= {"like": "like", "ilike": "ilike", "regexplike": "rlike", "not": "not", "neg": "negative"}
_NESTING = {"L_PAREN": 1, "L_BRACKET": 1, "CASE": 1, "R_PAREN": -1, "R_BRACKET": -1, "END": -1}
_LAST_OF_A_VALUE = {"IDENTIFIER", "NUMBER", "STRING", "RAW_STRING", "R_PAREN", "R_BRACKET", "NULL", "TRUE", "FALSE"}
_FIRST_WORDS = {"not", "null", "true", "false", "case", "when"}


@dataclass(frozen=True)
class Name:
    parts: tuple[str, ...]  # a column, and then its members


@dataclass(frozen=True)
class Literal:
    value: bool | int | float | Decimal | str | timedelta | None


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple["Node", ...]


Node: TypeAlias = Name | Literal | Call


def unlisted(what: str) -> UsageError:
    """The error for anything that expressions do not have."""
    return UsageError(
        f"{what:.80} is not among the operators and functions of docs/enrich.md, which give one value from one "
        "row, the same in each run. Use [[counts]] or [[histories]] for other rows, or add that column to the frame "
        "before `enrich`."
    )


@lru_cache(1024)
def tree_of(sql: str) -> Node:
    """Parse one expression, or raise a `UsageError`."""
    from sqlglot import Dialect
    from sqlglot.errors import SqlglotError

    if len(sql) > MAX_CHARACTERS:
        raise UsageError(f"the expression has over {MAX_CHARACTERS:,} characters, the limit. {_SPLIT}")
    spark, whole = Dialect.get_or_raise("spark"), f"({sql}\n)"  # or a first word such as `show` would be a command
    try:
        tokens = spark.tokenize(whole)
        _mark_names(tokens)
        if max(accumulate(_NESTING.get(token.token_type.name, 0) for token in tokens)) > MAX_BRACKETS + 1:
            raise UsageError(f"the expression nests over {MAX_BRACKETS} brackets and cases, the limit. {_SPLIT}")
        found, *others = spark.parser().parse(tokens, whole)
    except (SqlglotError, RecursionError):
        found, others = None, []
    if others or found is None or found.key != "paren":
        raise UsageError(
            f"{sql!r:.80} is not a valid Spark SQL expression. Check its brackets and quotes, put odd names in "
            "backticks, and part a function's arguments with commas."
        )
    return _node(found, 0)


def _mark_names(tokens: list[Any]) -> None:
    """Quote each word that stands where a value is due, and end functions' names with `()`.

    So a column may be called `like` or `end`, as in Spark, and sqlglot knows no function, and rewrites none.
    """
    from sqlglot import TokenType

    after_value = False
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        kind, word, following = token.token_type.name, token.text.lower(), after.token_type.name
        if kind in ("STRING", "RAW_STRING", "IDENTIFIER") or not word.isidentifier():
            after_value = kind in _LAST_OF_A_VALUE
        elif word == "select":
            raise unlisted("a subquery")
        elif following == "FROM" and before.token_type.name == "L_PAREN":  # extract's field
            token.token_type, token.text, after_value = TokenType.STRING, f"{word}()", True
        elif before.token_type.name in ("ALIAS", "DCOLON") or following == "FROM":  # a type, or `distinct`
            after_value = True
        elif after_value:
            after_value = word in ("not", "end") or word.rstrip("s") in ("week", "day", "hour", "minute", "second")
        elif _is_keyword(word, following) and before.token_type.name != "DOT":
            after_value = kind in _LAST_OF_A_VALUE
        else:
            token.token_type, after_value = TokenType.IDENTIFIER, True
            token.text = f"{word}()" if following == "L_PAREN" else token.text


def _is_keyword(word: str, following: str) -> bool:
    """Whether a word where a value is due belongs to the grammar, given the kind of the next token."""
    if word in ("date", "timestamp", "interval"):
        return following in ("STRING", "NUMBER")
    return word in _FIRST_WORDS or (word in ("cast", "try_cast", "extract") and following == "L_PAREN")


def _node(found: Any, depth: int) -> Node:
    if depth > MAX_DEPTH:
        raise UsageError(f"the expression chains over {MAX_DEPTH} operations, the limit. {_SPLIT}")
    if found.key in ("paren", "pos"):
        return _node(found.this, depth)
    if found.key == "column" and all(part.key == "identifier" for part in found.parts):
        return Name(tuple(part.name for part in found.parts))
    if literal := _literal(found):
        return literal
    function, parts = _call(found)
    call = Call(function, tuple(each if isinstance(each, Literal) else _node(each, depth + 1) for each in parts))
    return Call("not", (call,)) if found.args.get("negate") or found.key == "nullsafeneq" else call


def _literal(found: Any) -> Literal | None:
    if found.key in ("null", "boolean"):
        return Literal(found.this)
    if found.key == "rawstring" or found.is_string:
        return Literal(found.name)
    if found.key == "interval":
        try:
            return Literal(timedelta(**{f"{found.text('unit').lower().rstrip('s')}s": int(found.name)}))
        except (TypeError, ValueError, OverflowError):
            raise unlisted(found.sql("spark")) from None
    sign, number = ("-", found.this) if found.key == "neg" else ("", found)
    if number.key != "literal" or number.is_string:
        return None
    text = sign + number.name.lower()
    try:
        return Literal(float(text) if "e" in text else Decimal(text) if "." in text else int(text))
    except (ValueError, ArithmeticError):
        raise UsageError(f"{text:.40} is not a number.") from None


def _call(found: Any) -> tuple[str, list[Any]]:
    """The function that one of sqlglot's nodes stands for, and its arguments."""
    key, this, given = found.key, found.this, found.args
    if key in _OPERATORS or key == "nullsafeneq":
        return _OPERATORS.get(key, "<=>"), [this, *filter(None, [found.expression])]
    if key in ("and", "or"):
        return key, list(found.flatten(unnest=False))
    if key == "anonymous":
        return found.name.removesuffix("()").lower(), found.expressions
    if key in ("cast", "trycast"):
        target = found.to.sql("spark").lower()
        return "try_cast" if given.get("safe") else "cast", [this, Literal(target)]
    if key == "case":
        branches = [part for branch in given["ifs"] for part in (branch.this, branch.args["true"])]
        branches.append(given.get("default") or Literal(None))
        return ("case of", [this, *branches]) if this else ("case", branches)
    if key == "between":
        return key, [this, given["low"], given["high"]]
    if key in ("in", "bracket") and found.expressions:
        return "in" if key == "in" else "[]", [this, *found.expressions]
    if key == "dot" and found.expression.key == "identifier":
        return "[]", [this, Literal(found.expression.name)]
    if key == "extract":
        return "date_part", [Literal(this.name.removesuffix("()")), found.expression]
    raise unlisted("a window" if key == "window" else found.sql("spark").replace("()`", "`").replace("`", ""))
