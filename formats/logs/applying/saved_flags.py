"""Reuses the reading flags that a version was prepared with, such as --decimal, for new logs that fit them."""

import shlex
from collections.abc import Mapping
from dataclasses import fields, replace
from itertools import combinations
from typing import Any

from ctrmill.formats.core import terminal
from ctrmill.formats.core.errors import DataError
from ctrmill.formats.features.recipe import Recipe
from ctrmill.formats.logs.applying.inspection import check_logs
from ctrmill.formats.logs.opening.log import Reading
from ctrmill.formats.logs.source import Inputs, evenly_spaced

# Without these, a log may be read with no error and give other values. The other flags are taken only where needed.
_SILENT = {"decimal", "quotes", "columns"}
_TRIED_LOGS = 8


def non_default(reading: Reading) -> dict[str, Any]:
    """The flags that describe the logs' format, and are not at their defaults."""
    own = (flag for flag in fields(reading) if flag.name not in ("where", "unlabelled"))
    return {flag.name: getattr(reading, flag.name) for flag in own if getattr(reading, flag.name) != flag.default}


def from_manifest(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `non_default` flags in the `settings` of a version's manifest."""
    return non_default(Reading(**settings.get("reading", {})))


def command_line(flags: Mapping[str, Any]) -> str:
    """The flags as a user would type them."""
    values = (
        "" if value is True else " tab" if value == "\t" else f" {shlex.quote(str(value))}" for value in flags.values()
    )
    return " ".join(f"--{name.replace('_', '-')}{value}" for name, value in zip(flags, values, strict=True))


def can_read(found: Inputs, recipe: Recipe, reading: Reading) -> bool:
    """Whether the logs' first rows fit the recipe, with these flags."""
    try:
        check_logs(found, recipe, reading)
    except DataError:
        return False
    return True


def inherit(found: Inputs, recipe: Recipe, given: Reading, settings: Mapping[str, Any]) -> Reading:
    """Add to `given` the flags, from a manifest's `settings`, with which the logs in `found` can be read."""
    flags = {name: value for name, value in from_manifest(settings).items() if name not in non_default(given)}
    if not (flags and found):
        return given
    found = [found[index] for index in evenly_spaced(len(found), _TRIED_LOGS)]
    usual = _SILENT & set(flags)
    if "columns" in flags and can_read(found, replace(recipe, columns=()), given):  # the logs name their own
        usual.remove("columns")
    choices = [set(names) for count in range(len(flags) + 1) for names in combinations(flags, count)]
    choices.sort(key=lambda names: ("decimal" not in names, len(usual - names), len(names - usual)))

    def taken(names: set[str]) -> dict[str, Any]:
        return {name: value for name, value in flags.items() if name in names}

    chosen = next((names for names in choices if can_read(found, recipe, replace(given, **taken(names)))), usual)
    if chosen:
        terminal.log.info(f"Reading with {command_line(taken(chosen))}, as the earlier logs were.")
    if "decimal" in usual - chosen:
        terminal.log.warning(
            f"The earlier logs had --decimal {flags['decimal']}. These do not fit it, so it is not used."
        )
    return replace(given, **taken(chosen))
