"""Guesses a role for each column that is not predicted: a field of some kind, a key, or none."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrmill.formats.core.columns import arrays
from ctrmill.formats.features import cells
from ctrmill.formats.logs.decoding import typed
from ctrmill.formats.logs.description import Description
from ctrmill.formats.logs.detecting.matching import name_key
from ctrmill.formats.logs.draft import cell_types, evidence, ranked_lists
from ctrmill.formats.logs.draft.columns import SampledColumn
from ctrmill.formats.logs.draft.outcomes import OUTCOME, Outcomes, could_be_label

# Words in a column's name.
_ID = "ids?|uid|uuid|guid|key"
_PEOPLE = "user|uid", "visitor", "customer"  # the first that a log has is the user. Beside one, a customer may buy ads
_REQUEST = "search|srch|request|impression"  # whose ids never come again
_GROUP = "|".join((*_PEOPLE, _REQUEST, "session|query|segment"))
_THING = f"{_GROUP}|item|ad|product|sku|movie|video|shop|brand|campaign|creative|advertiser|site|app|author|city"
_CODE = f"{_ID}|c|cat|category|categorical|code|type|zip|pos|hour|weekday|month"
_QUANTITY = "i|num|number|numeric|numerical|count|cnt|total|sum|avg|mean|price|amount|cost|age|year|score|rate"
_QUANTITY += (
    "|counts|views|clicks|impressions|likes|ratings|purchases|orders|visits|seconds|minutes|hours|days|weeks|months"
)
_QUANTITY += "|quantity|qty|duration|length|distance|revenue|income|discount|percent|pct"
_HISTORY = "hist|history|seq|sequence|seen|viewed|clicked|bought|watched|recent|past|last|prev|previous|behaviou?rs?"
# The whole name of a time that belongs to a user or an item, and not to the event.
_LIFE_DATE = r".*(signup|regist|birth|joined|release|publish|upload|launch|expir|firstseen|lastseen|lastlogin).*|dob"
_LIFE_DATE += "|(user|customer|account|item|ad|product|video|campaign)(creat|updat|join).*"

_MOST_STEPS = 200  # with more values than this, a trend may come from ids that were given out in order
_FILLERS = "0", "-1", "pad", "<pad>", "[pad]"
_AMOUNT = r"^[-+]?\d[\d.,]*( ?%| [A-Za-z]{1,3})$"  # 12%, 3 kg


@dataclass(frozen=True)
class Role:
    """A table of the recipe, with its settings and its comment. Columns of one role share a table."""

    table: str
    comment: str
    settings: tuple[tuple[str, Any], ...] = ()


STANDARD = Role("numbers", "Centred and scaled.", (("transform", "standard"),))
TAILED = Role("numbers", "Long-tailed, so the log is taken first.", (("transform", "log-standard"),))
CATEGORY = Role("categories", "Text, or numbers that are codes by their name or their leading zeros.")
INTEGER = Role(
    "categories",
    "Whole numbers, taken as codes. Move any that measure something to [[numbers]]. If a field's values are ids that "
    "will stay below N, `ids = N` keeps them as they are.",
)


@dataclass
class FieldRoles:
    """What a draft does with the columns that are not predicted. `notes` say why some are left out."""

    roles: dict[str, Role] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)
    time: str | None = None
    group: str | None = None
    notes: list[str] = field(default_factory=list)


def assign(columns: Sequence[SampledColumn], outcomes: Outcomes, told: Description) -> FieldRoles:
    """Give each column a role, or a note on why it is left out. `columns` excludes the labels and targets.

    What `enrich` has `told` of its columns is not guessed.
    """
    result, usable = FieldRoles(group=ranked_lists.find(columns, next(iter(outcomes.truths.values())))), []
    for column in (each for each in columns if each.name != result.group):
        if column.is_scalar and column.name_is(rf"({_REQUEST})(id|uuid|key)"):
            result.keys.append(column.name)
        elif reason := _why_excluded(column, outcomes, told):
            result.notes.append(f'Left out: "{column.name}", which {reason}.')
        else:
            usable.append(column)
    result.roles |= {column.name: TAILED for column in usable if column.name in told.counts}
    usable = [column for column in usable if column.name not in told.counts]
    times = {column.name: time for column in usable if (time := _time_of(column, told))}
    timed = [column for column in usable if column.name in times]
    _add_times(result, timed, times, {each.name for each in columns}, told)
    lists = {}
    for column in (each for each in usable if each.name not in times):
        if length := cell_types.vector_length(column):
            result.roles[column.name] = Role(
                "vectors", "The same number of floats in every row.", (("length", length),)
            )
        elif reason := _why_unreadable(column):
            result.notes.append(f'Left out: "{column.name}", which {reason}.')
        elif list_format := None if _has_unit(column) else cell_types.list_format_of(column):
            lists[column.name] = list_format
        else:
            _add_single(result, column, outcomes)
    owners = [column for column in usable if result.roles.get(column.name) in (CATEGORY, INTEGER)]
    for column in (each for each in usable if each.name in lists):
        result.roles[column.name] = _list_role(column, lists[column.name], owners, told.histories.get(column.name))
    users = next(filter(None, ([key for key in result.keys if _names(key, word)] for word in _PEOPLE)), [])
    others = [key for key in result.keys if key not in users and not (users and _names(key, "customer"))]
    result.keys = sorted({*users, *others}, key=[column.name for column in columns].index)
    return result


def _names(name: str, word: str) -> bool:
    """Whether a column of this name holds the ids of that thing, as `user`, `userId` and `userid` do."""
    return bool(re.fullmatch(rf"({word})({_ID})?", name_key(name)))


def _time_of(column: SampledColumn, told: Description) -> cell_types.Time | None:
    if column.name != told.time:
        return cell_types.time_of(column)
    return cell_types.Time(told.time_format, True) if told.time_format else cell_types.time_of(column)


def _why_excluded(column: SampledColumn, outcomes: Outcomes, told: Description) -> str | None:
    """Why the column should not be a field, whatever its cells are made of."""
    if not typed.is_plain(column.kind):
        return "holds nested values"
    if any(2 * typed.as_utf8(part)[1].sum() >= len(part) > 0 for part in column.parts):
        return "holds bytes that are not UTF-8 text"
    if column.name in (*told.outcomes, *told.after_outcomes):
        return "`enrich` made from the row's own outcome"
    if column.name in (told.time, *told.counts):  # counts are of earlier rows alone
        return None
    if column.name_is(OUTCOME) and could_be_label(column):
        return "seems to be another outcome, and so unknown when a row is scored"
    # The rows of one basket or page have one user and one time, and often one label. Neither of those is a leak.
    shared = _names(column.name, "|".join(_PEOPLE)) or _time_of(column, told)
    if how := outcomes.leak(column, by_values=not shared):
        return f"{how}: a LEAK, unless it is known before the outcome"
    return None


def _why_unreadable(column: SampledColumn) -> str | None:
    """Why a column that is neither a time nor a vector should not be a field."""
    if not column.is_scalar:
        floats = pa.types.is_floating(arrays.item_type(column.kind))
        return "holds lists of floats that differ in length" if floats else None
    stamps = column.name_has("time|timestamp|ts|date|datetime|hour|day") and column.numeric
    if (stamps and np.median(column.present) > 1e6) or column.share(cell_types.DATE) > 0.5:
        return (
            "is a date or a time whose format is unclear. To use its hour or weekday, list it under [[times]] with one"
        )
    return None


def _add_times(
    result: FieldRoles,
    columns: Sequence[SampledColumn],
    times: Mapping[str, cell_types.Time],
    taken: set[str],
    told: Description,
) -> None:
    """Add the columns of times. The finest one that nearly every row has, and that can be the event's, is `time`."""
    whole = [each for each in columns if len(each.filled) > 0.99 * len(each.texts) and not each.name_is(_LIFE_DATE)]
    own = "time|timestamp|ts|datetime|when|hour|(event|click|request|impression|log)(time|timestamp|ts)"
    event = min(whole, key=lambda each: (not times[each.name].has_clock, not each.name_is(own)), default=None)
    event = next((column for column in columns if column.name == told.time), event)
    result.time = event.name if event else None
    for column in columns:
        time = times[column.name]
        if event and column is not event and not time.has_clock:
            result.notes.append(f'Left out: "{column.name}", a date. To use its parts, list it under [[times]].')
            continue
        parts = [part for part in ("hour", "weekday")[not time.has_clock :] if f"{column.name}_{part}" not in taken]
        settings = (("format", time.format),) * bool(time.format) + (("zone", told.zone), ("parts", tuple(parts)))
        comment = "Each part becomes a category. Set `zone` to the one whose clock your users live by."
        result.roles[column.name] = Role("times", comment, settings)


def _has_unit(column: SampledColumn) -> bool:
    return column.is_scalar and not column.numeric and column.share(_AMOUNT) > 0.5


def _add_single(result: FieldRoles, column: SampledColumn, outcomes: Outcomes) -> None:
    lone = column.unique and (column.name_has(_ID) or not column.numeric)
    if lone or (column.name_has(_GROUP) and column.name_has(_ID)) or _names(column.name, _GROUP):
        result.keys.append(column.name)
    if not lone:
        result.roles[column.name] = _single_role(column, next(iter(outcomes.truths.values())))
    if _has_unit(column):
        result.notes.append(f'"{column.name}" looks like numbers with a unit. Remove the unit to use them.')


def _single_role(column: SampledColumn, truths: evidence.Floats) -> Role:
    """Tell a number from a category. Whole numbers go by their name, then by the `truths`, then by their spread."""
    values = column.present
    if not column.numeric or column.share(r"^0\d") or column.declared in ("token", "str", "string"):
        return CATEGORY
    tailed = np.abs(values).max() > 20 * max(float(np.median(np.abs(values))), 1)
    named = column.name_has(_QUANTITY) and not column.name_has(_ID)
    quantity = named or column.declared.startswith(("float", "double")) or column.share(cells.CURRENCY[0]) > 0.5
    if (values == np.floor(values)).all():
        if not quantity and (column.name_has(_CODE) or _names(column.name, _THING)):
            return CATEGORY
        distinct, ordered = len(np.unique(values)), evidence.has_order(column.numbers, truths)
        numbered = distinct > np.ptp(values) / 2 and values.min() > max(2200, 10 * distinct)  # and are no years
        if numbered and ordered is not True and not column.declared and not column.unique:
            return INTEGER
        measure = ordered is not False if tailed else ordered and distinct <= _MOST_STEPS
        if not (quantity or measure or column.unique):
            return INTEGER
    return TAILED if tailed else STANDARD


def _list_role(
    column: SampledColumn, list_format: cell_types.ListFormat, others: Sequence[SampledColumn], of: str | None
) -> Role:
    settings: list[tuple[str, Any]] = [
        ("separator", list_format.separator),
        *[("brackets", True)] * list_format.brackets,
    ]
    comment, items = "Several values a row.", list_format.items(column)
    if padding := _padding(items):
        settings.append(("padding", padding))
        items = items.filter(pc.not_equal(items, padding))
    scores = [float(other.name == of) if of else _sharing_score(column, items, other) for other in others]
    if max(scores, default=0):
        owner = others[scores.index(max(scores))].name
        settings.append(("shares", owner))
        comment = f'Several values a row. They are values of "{owner}", so the two share their ids and embeddings.'
    return Role("lists", comment, tuple(settings))


def _padding(items: pa.StringArray) -> str | None:
    """The item that fills the lists up: a usual filler that is the commonest item, and comes many times in a row."""
    commonest = max(pc.value_counts(items).to_pylist(), key=lambda each: each["counts"], default={"values": ""})
    same = cells.to_mask(pc.equal(items, commonest["values"]))
    repeats = np.count_nonzero(same[1:] & same[:-1]) > max(0.5, 1.1 * same.mean() if len(same) else 0) * same.sum()
    return str(commonest["values"]) if commonest["values"].lower() in _FILLERS and repeats else None


def _sharing_score(column: SampledColumn, items: pa.StringArray, other: SampledColumn) -> float:
    """Above 0 if a list's items are plainly another column's values. Whole numbers also overlap by chance."""
    if not (len(items) and len(other.filled)):
        return 0
    overlap: float = min(pc.is_in(a, b).true_count / len(a) for a, b in ((items, other.filled), (other.filled, items)))
    stems = [{word.removesuffix("s") for word in each.words} - {"id", "column"} for each in (column, other)]
    if (
        overlap >= 0.2
        and stems[1]
        and stems[1] <= stems[0]
        and not (other.name_is(f"({_GROUP})(id)?") and stems[0] - stems[1])
    ):
        return 1 + overlap
    if len(other.filled.unique()) < 10:
        return 0
    if cells.matches(items, r"^-?\d{1,6}$").mean() < 0.5:
        return overlap * (overlap >= 0.2)
    return overlap * (overlap >= 0.5 and column.name_has(_HISTORY) and not other.name_has(_GROUP))
