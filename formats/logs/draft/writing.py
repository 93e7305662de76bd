"""Drafts the text of a recipe."""

import json
import re
import textwrap
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from ctrmill.formats.core.errors import DataError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.schema import RecordFeatures
from ctrmill.formats.features.recipe import Recipe, RecipeText
from ctrmill.formats.logs.applying import saved_flags
from ctrmill.formats.logs.applying.inspection import inspect
from ctrmill.formats.logs.description import Description
from ctrmill.formats.logs.detecting.matching import WantedColumns
from ctrmill.formats.logs.draft import columns, fields, outcomes
from ctrmill.formats.logs.finding.table_file import Found
from ctrmill.formats.logs.opening import frames, twins
from ctrmill.formats.logs.opening.frames import Frame, PathsOrFrame
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.logs.source import evenly_spaced, guess_columns, open_each

SAMPLE_ROWS = 20_000
LARGER_SAMPLE_ROWS = 500_000  # for a label that is rare, or that the logs are sorted by
SAMPLE_LOGS = 8

_TABLES = "numbers", "vectors", "categories", "times", "lists"


@dataclass(frozen=True)
class Drafted(RecipeText):
    """A drafted recipe: its TOML, and what `init` and `run` tell the user of it."""

    checked: Recipe
    notes: Sequence[str]  # on the columns that are left out, and why
    other_labels: Sequence[str]  # if the label is a guess among several columns: the others
    like_criteo: bool  # about 40 columns, of which most hold Criteo's hashes

    def summary(self) -> Iterator[str]:
        """The draft's choices, in a few lines."""
        own = self.checked
        kinds = {
            "Predicts": own.outcomes,
            "Splits by the time in": [own.time] if own.time else [],
            "Ranks the rows of each": [own.group] if own.group else [],
            "Numbers": [*own.numeric, *own.schema.vector_names],
            "Categories": own.schema.sparse,
            "Lists": own.schema.lists,
            "Keys": own.keys,
        }
        for title, names in ((title, names) for title, names in kinds.items() if names):
            yield f"{title}: {', '.join(names[:12])}{f' and {len(names) - 12} more' if names[12:] else ''}."


def draft(
    whole: PathsOrFrame, reading: Reading, labels: Sequence[str], targets: Sequence[str], most: int = SAMPLE_ROWS
) -> Drafted:
    """Draft a recipe from a sample of the logs, and check the sample with it just as `prepare` will."""
    given = whole.head(most) if isinstance(whole, Frame) else whole
    every, wanted = guess_columns(given, reading)
    logs = [every[index] for index in evenly_spaced(len(every), SAMPLE_LOGS)]
    logs = logs if isinstance(given, Frame) else [*twins.distinct(cast(list[Found], logs))]
    opened = [each for each in open_each(logs, wanted, reading, most // len(logs)) if each.lines]
    found, rows = columns.gather(opened, not wanted.order), sum(len(each.lines) for each in opened)
    named = not wanted.order or bool(reading.names)
    told = Description() if isinstance(given, Frame) else Description.beside(opened[0].log.path)
    chosen = outcomes.find(found, labels or (() if targets else told.outcomes), targets, opened[0].log.path, named)
    goes_on = most > SAMPLE_ROWS or any(len(each.lines) > 0.9 * most / len(logs) for each in opened)
    unchecked = chosen.scarce if goes_on else []
    if unchecked and most < LARGER_SAMPLE_ROWS:
        return draft(whole, reading, labels, targets, LARGER_SAMPLE_ROWS)
    roles = fields.assign([column for column in found if column.name not in chosen.names], chosen, told)
    if roles.notes and not roles.roles:
        raise DataError(
            f"{opened[0].log.path} has no column to use as a field. {_printable(' '.join(roles.notes[:5]))}"
        )
    for name in unchecked:
        roles.notes.append(f'"{name}" hardly varies in these {rows:,} rows, so a LEAK of it would not be found.')
    text = _comment(f"Drafted by `ctrmill init` from {rows:,} rows. These are guesses: check them.")
    text += _text(found, chosen, roles, wanted, reading)
    source = f"no recipe can be drafted for {frames.NAME if isinstance(logs[0], Frame) else logs[0]}"
    recipe = documents.check(Recipe, tomllib.loads(text), source, DataError)
    inspect(logs, recipe, reading)
    hashes = sum(column.is_scalar and column.share("^[0-9a-f]{8}$") > 0.9 for column in found)
    return Drafted(text, recipe, roles.notes, chosen.other_labels, 39 <= len(found) <= 42 and hashes >= 20)


def _text(
    found: Sequence[columns.SampledColumn],
    chosen: outcomes.Outcomes,
    roles: fields.FieldRoles,
    wanted: WantedColumns,
    reading: Reading,
) -> str:
    """The recipe as TOML. `wanted` names all the logs' columns."""
    text = ""
    if flags := saved_flags.non_default(replace(reading, columns=None)):
        text += _comment(f"The logs were read with {saved_flags.command_line(flags)}. Give `prepare` the same.")
    text += "\n"
    if wanted.order:
        text += _entry("The columns in order, as the log does not name them.", "columns", list(wanted.order))
        if len(found) == 40:
            text += _comment("If this is Criteo's layout, it needs no recipe: the default one is `criteo`.")
    text += _outcomes(chosen)
    listed = "Rows that share this are one ranked list, which stays in one split. Remove it if they are not."
    text += _entry(listed, "group", roles.group)
    text += _entry("Kept as raw text beside each row, to join on and to group metrics by.", "keys", roles.keys)
    text += _entry("The event's time. The latest rows are held out for validation and testing.", "time", roles.time)
    read = {
        *chosen.names,
        *roles.keys,
        roles.group,
        *(name for name, role in roles.roles.items() if role.table != "numbers"),
    }
    missing = dict.fromkeys(each for column in found if column.name in read for each in column.missing)
    text += _entry("Other spellings of an empty cell.", "missing", tuple(missing))
    grouped = [name for name, role in roles.roles.items() if role.table in ("lists", "vectors")]
    grouped += [column.name for column in chosen.targets]
    renamed = {name: f"{name}_fields" for name in RecordFeatures().names if name in grouped}
    text += _entry(
        "Records group the single-valued fields under these names, as the usual ones are taken.", "features", renamed
    )
    text += "\n" * bool(roles.notes) + "".join(map(_comment, roles.notes))
    for role in sorted(dict.fromkeys(roles.roles.values()), key=lambda role: (_TABLES.index(role.table), role.comment)):
        names = [name for name, own in roles.roles.items() if own == role]
        text += f"\n{_comment(role.comment)}[[{role.table}]]\n{_names('fields', names)}"
        text += "".join(f"{key} = {_value(value)}\n" for key, value in role.settings)
    return text


def _outcomes(chosen: outcomes.Outcomes) -> str:
    return (
        _entry(chosen.why, "labels", [column.name for column in chosen.labels])
        + _entry("How each label spells 0, and then 1. Check the order.", "label_values", chosen.spellings)
        + _entry("Real numbers to predict.", "targets", [column.name for column in chosen.targets])
        + _entry("Many rows lack these, and do not count for them.", "optional", chosen.optional)
    )


def _entry(comment: str, key: str, value: Any) -> str:
    """A key under its comment, or nothing if it has no value. A list holds columns' names."""
    if not value:
        return ""
    return _comment(comment) + (_names(key, value) if isinstance(value, list) else f"{key} = {_value(value)}\n")


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_value(key)} = {_value(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_value, value))}]"
    return _printable(json.dumps(value, ensure_ascii=False))


def _printable(text: str) -> str:
    """Escape any character that could end a comment or steer a terminal."""
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in text)


def _comment(text: str) -> str:
    return (
        textwrap.fill(_printable(text), 100, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False) + "\n"
    )


def _names(key: str, names: Sequence[str]) -> str:
    """A TOML list of names, in which runs such as C1, C2, C3 become ranges."""
    runs: list[list[str]] = []
    for name in names:
        last = re.fullmatch(r"(.*?)(0|[1-9]\d{0,7})", runs[-1][-1]) if runs else None
        if last and name == f"{last[1]}{int(last[2]) + 1}":
            runs[-1].append(name)
        else:
            runs.append([name])
    items = [_value(item) for run in runs for item in ([f"{run[0]}..{run[-1]}"] if len(run) > 2 else run)]
    if len(line := f"{key} = [{', '.join(items)}]\n") <= 100:
        return line
    return f"{key} = [\n" + "".join(f"    {item},\n" for item in items) + "]\n"
