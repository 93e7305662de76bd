"""The settings that a search may change, and the values that each may take."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from ctrmill.formats.core.errors import UsageError
from ctrmill.formats.core.metadata import documents
from ctrmill.formats.core.metadata.documents import Document
from ctrmill.formats.core.storage import files
from ctrmill.train.models import registry
from ctrmill.train.settings import Settings

SearchSource = files.Location | Mapping[str, Any]

_FIXED = "architecture", "label", "tasks", "monitor"  # with others, trials would not be measured alike


@dataclass(frozen=True)
class Range(Document):
    """The ends of a setting's range. If both are whole numbers, so are the values drawn."""

    low: int | float
    high: int | float
    log: bool = False

    def __post_init__(self) -> None:
        if not self.low < self.high or (self.log and self.low <= 0):
            raise ValueError("low must be below high, and above 0 with log = true")


@dataclass(frozen=True)
class Space:
    values: dict[str, Range | list[Any]]  # by setting: a range, or the choices

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        """Each setting's distribution for Optuna. A choice goes as JSON text, since Optuna takes no lists."""
        found: dict[str, BaseDistribution] = {}
        for key, each in self.values.items():
            if isinstance(each, list):
                found[key] = CategoricalDistribution([json.dumps(choice) for choice in each])
            elif isinstance(each.low, int) and isinstance(each.high, int):
                found[key] = IntDistribution(each.low, each.high, each.log)
            else:
                found[key] = FloatDistribution(each.low, each.high, each.log)
        return found

    def settings(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """Turn what Optuna drew into a trial's settings."""
        return {key: json.loads(value) if isinstance(value, str) else value for key, value in drawn.items()}


def load(search: SearchSource | None, base: Settings, given: Collection[str]) -> Space:
    """Read and check the user's space; or else the default one, less the keys that are `given` or that do not apply."""
    source, own = "--search", asdict(base)
    usual = base.architecture if base.architecture in documents.presets("train.tuning") else "default"
    content = dict(search) if isinstance(search, Mapping) else documents.read_toml(search or usual, "train.tuning")
    if search is None:
        content = {key: each for key, each in content.items() if key in own and key not in given}
        if isinstance(own.get("dropout"), tuple):  # a rate for each layer, so the layers must stay
            content.pop("hidden_units", None)
    if not content:
        raise UsageError("There is nothing to search. Give --search a file with settings that --set leaves free.")
    values: dict[str, Range | list[Any]] = {}
    for key, each in content.items():
        if key in _FIXED or key in given:
            cause = "--set fixes it" if key in given else "trials must be measured alike"
            raise UsageError(f"{source}: '{key}' cannot be searched, as {cause}.")
        if not (each and isinstance(each, list | tuple | dict)):
            raise UsageError(f"{source}: '{key}' must be a list of choices, or a range such as {{low = 1, high = 4}}.")
        found = documents.check(Range, each, f"{source}: {key}") if isinstance(each, dict) else list(each)
        if isinstance(found, Range) and not _refusal(own, key, found.low + 0.5):
            found = replace(found, low=float(found.low), high=float(found.high))
        values[key], tried = found, found if isinstance(found, list) else [found.low, found.high]
        if all(refusals := [_refusal(own, key, value) for value in tried]):  # as with a misspelt key
            raise UsageError(refusals[-1])
    return Space(values)


def _refusal(base: dict[str, Any], key: str, value: object) -> str:
    """Say why a setting cannot have this value, or give "" if it can."""
    try:
        registry.check_settings(base, {key: value}, source="--search")
    except UsageError as error:
        return str(error)
    return ""
