"""Writes docs/reference/ from the code. `make reference` runs it, and a test fails while the pages are out of date.

A flag's meaning is its help. A setting's or a recipe key's is the comment after its field, or just above it.
"""

import ast
import dataclasses
import inspect
import json
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import typer
from typer.core import TyperArgument

import ctrmill
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.features.groups import FieldGroup
from ctrmill.formats.features.recipe import Recipe
from ctrmill.jobs import cli, reading
from ctrmill.train.models.registry import BUILT_IN, known_settings
from ctrmill.train.settings import Settings

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTICE = "<!-- Written by `make reference`. Change the code, and not this page. -->"
KEY_COLUMNS = "key", "type", "default", "meaning"
SHARED, READING = "Shared flags", "Flags for reading logs"
TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def prose(text: str) -> str:
    """Help as Markdown: flags become code, and the characters that Markdown would take for markup are escaped."""
    pieces = re.split(r"(`[^`]*`|(?<![\w-])--[a-z][a-z-]*)", text.partition("\f")[0].strip())
    return "".join(
        f"`{piece.strip('`')}`" if place % 2 else re.sub(r"[\\*<]", r"\\\g<0>", piece)
        for place, piece in enumerate(pieces)
    )


def commands_by_name() -> dict[str, Any]:
    """Each command as the shell sees it, under a name such as `fit` or `versions gc`."""
    found = dict(typer.main.get_command(cli.application()).commands)
    return found | {f"versions {name}": command for name, command in found.pop("versions").commands.items()}


Flag = tuple[str, str]  # as the help spells it, and its meaning


def flags_of(command: Any, wanted: Callable[[Any], bool]) -> list[Flag]:
    context = typer.Context(command)
    records = (
        (each.metavar, each.help) if isinstance(each, TyperArgument) else each.get_help_record(context)
        for each in filter(wanted, command.params)
    )
    return [(name, prose(" ".join(text.split()))) for name, text in records]


def flag_table(flags: Iterable[Flag]) -> str:
    return table(("argument", "meaning"), [(f"`{name}`", meaning) for name, meaning in flags])


def is_common(parameter: Any) -> bool:
    return parameter.name in ("as_json", "verbose")


def is_for_reading(parameter: Any) -> bool:
    return parameter.name in reading.Flags.__annotations__


def own_flags(command: Any) -> list[Flag]:
    return flags_of(command, lambda each: not is_common(each) and not is_for_reading(each))


def homes_of(commands: dict[str, Any]) -> dict[Flag, str]:
    """Where each optional flag is explained: under SHARED if three commands take it, or else under one of them."""
    users: dict[Flag, list[str]] = {}
    for name in sorted(commands, key="run".__eq__):  # `run` only passes flags on
        for flag in own_flags(commands[name]):
            if flag[0].startswith("--") and not flag[1].endswith("[required]"):
                users.setdefault(flag, []).append(name)
    return {flag: SHARED if len(names) >= 3 else names[0] for flag, names in users.items()}


def link(text: str, heading: str) -> str:
    return f"[{text}](#{heading.lower().replace(' ', '-')})"


def command_section(name: str, command: Any, function: Callable[..., Any], homes: dict[Flag, str]) -> Iterator[str]:
    by_home: dict[str, list[Flag]] = {}
    for flag in own_flags(command):
        by_home.setdefault(homes.get(flag, name), []).append(flag)
    yield f"### `{name}`"
    yield prose(command.help)
    yield flag_table(by_home.pop(name))
    others = [
        f"{link('the shared flags' if home == SHARED else f'those of `{home}`', home)}: "
        + code(spelling.split()[0] for spelling, _ in flags)
        for home, flags in by_home.items()
    ]
    if any(map(is_for_reading, command.params)):
        others.append(link("the flags for reading logs", READING))
    returned = inspect.signature(function).return_annotation
    results = filter(dataclasses.is_dataclass, get_args(returned) or [returned])
    keys = "; or ".join(code(field.name for field in dataclasses.fields(result)) for result in results)
    also = f"It also takes {'; '.join(others)}.\n" if others else ""
    yield f"{also}In Python: `ctrmill.{function.__name__}`. Keys of `--json`: {keys}."


def commands_page() -> Iterator[str]:
    commands = commands_by_name()
    homes = homes_of(commands)
    functions = cli.COMMANDS | {f"versions {name}": function for name, function in cli.VERSION_COMMANDS.items()}
    groups = {
        job: [name for first in names for name in commands if name.split()[0] == first]
        for job, names in cli.GROUPS.items()
    }
    yield "# Commands"
    yield table(("job", "commands"), [(job, ", ".join(link(f"`{n}`", n) for n in groups[job])) for job in groups])
    yield "Every command takes these flags, and ends with one of the [exit codes](../python.md#errors-and-exit-codes)."
    yield flag_table(flags_of(commands["demo"], is_common))
    for job, names in groups.items():
        yield f"## {job}"
        for name in names:
            yield from command_section(name, commands[name], getattr(ctrmill, functions[name]), homes)
    yield f"## {SHARED}"
    yield flag_table(sorted(flag for flag, home in homes.items() if home == SHARED))
    yield f"## {READING}"
    yield "Most logs need none of these. [Logs](../logs.md#flags-for-ambiguous-logs) says when to use each."
    yield flag_table(flags_of(commands["prepare"], is_for_reading))


def type_name(kind: Any) -> str:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is Literal:
        return code(inner)
    if origin in (Union, types.UnionType):
        return " or ".join(type_name(each) for each in inner if each is not type(None))
    if origin is dict:
        return "table"
    return f"list of {type_name(inner[0])}s" if inner else TYPE_NAMES[kind]


def default_of(field: dataclasses.Field[Any]) -> str:
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if value is dataclasses.MISSING:
        return "required"
    return "unset" if value in (None, (), {}) else f"`{json.dumps(value)}`"


def meaning_of(kind: type, key: str) -> str:
    """The comment on a dataclass's field. A subclass that only changes the default may leave it to its base."""
    for owner in kind.__mro__:
        if key in inspect.get_annotations(owner):
            lines = inspect.getsource(owner).splitlines()
            body = ast.parse("\n".join(lines)).body[0].body
            node = next(each for each in body if isinstance(each, ast.AnnAssign) and each.target.id == key)
            after, above = lines[node.end_lineno - 1].partition("  # ")[2], lines[node.lineno - 2].strip()
            if comment := after or (above.removeprefix("# ") if above.startswith("# ") else ""):
                return prose(comment)
    return ""


def key_table(kind: type, keys: Iterable[str]) -> str:
    hints, fields = get_type_hints(kind), {field.name: field for field in dataclasses.fields(kind)}
    rows = [(f"`{key}`", type_name(hints[key]), default_of(fields[key]), meaning_of(kind, key)) for key in keys]
    return table(KEY_COLUMNS, rows)


def settings_page() -> Iterator[str]:
    users: dict[type, list[str]] = {}
    for name, own in known_settings(BUILT_IN).items():
        for kind in reversed(own.__mro__):
            if issubclass(kind, Settings):
                users.setdefault(kind, []).append(name)
    yield "# Settings"
    yield (
        "[Training](../training.md#settings) says how to change a setting. The defaults below hold where\n"
        "a [preset](#presets) or your file leaves the key out. Where a key is in two tables, the later one holds."
    )
    for kind, names in sorted(users.items(), key=lambda item: -len(item[1])):
        others = [name for name in known_settings(BUILT_IN) if name not in names]
        if len(others) < len(names):
            yield "## Every architecture" + (f" but {code(others)}" if others else "")
        else:
            yield f"## {code(names)}"
        yield key_table(kind, inspect.get_annotations(kind))
    yield "## Presets"
    yield "A preset is a name for `--model`. It picks an architecture, and changes these settings."
    presets = {name: documents.read_toml(name, "train.models") for name in documents.presets("train.models")}
    rows = [
        (f"`{name}`", f"`{own.pop('architecture')}`", code(f"{key} = {json.dumps(own[key])}" for key in own))
        for name, own in presets.items()
    ]
    yield table(("preset", "architecture", "settings"), rows)


def recipes_page() -> Iterator[str]:
    hints = get_type_hints(Recipe)
    tables = {
        key: kind for key, hint in hints.items() for kind in (hint, *get_args(hint)) if dataclasses.is_dataclass(kind)
    }
    limits = [key for key in inspect.get_annotations(FieldGroup) if key != "fields"]
    yield "# Recipe keys"
    yield "[Recipes](../recipes.md) has an example, and explains the transforms and the ids."
    yield "## At the top of the file"
    yield key_table(Recipe, [key for key in hints if key not in tables and not key.startswith("_")])
    for key, kind in sorted(tables.items(), key=lambda item: not issubclass(item[1], FieldGroup)):
        yield f"## `[[{key}]]`" if issubclass(kind, FieldGroup) else f"## `[{key}]`"
        if meaning := meaning_of(Recipe, key):
            yield f"{meaning[0].upper()}{meaning[1:]}."
        yield key_table(kind, [field.name for field in dataclasses.fields(kind) if field.name not in limits])
    yield "## In any `[[...]]` table whose fields have a vocabulary"
    yield key_table(FieldGroup, limits)


def pages() -> dict[Path, str]:
    blocks = {"commands": commands_page(), "settings": settings_page(), "recipes": recipes_page()}
    return {FOLDER / f"{name}.md": "\n\n".join([NOTICE, *own]) + "\n" for name, own in blocks.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
